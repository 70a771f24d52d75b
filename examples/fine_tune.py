"""Trains a small network on handwritten digits, prunes it from data, fine-tunes it and refits it.

The digits ship with scikit-learn: `pip install scikit-learn`.
"""

import copy
import time

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import sparsify

device = "cuda" if torch.cuda.is_available() else "cpu"
is_mixed = device == "cuda"
torch.manual_seed(0)

digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32, device=device).unsqueeze(1)
labels = torch.tensor(digits.target, device=device)
held_out, training = torch.randperm(len(images), device=device).tensor_split([400])


def block(channels: int, filters: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(channels, filters, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), nn.ReLU())


def train(model: nn.Module, epochs: int) -> None:
    """An ordinary loop. The masks hold by themselves, and the arithmetic is dense."""
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    scaler = torch.amp.GradScaler(device, enabled=is_mixed)
    model.train()
    for _ in range(epochs):
        for batch in training[torch.randperm(len(training), device=device)].split(64):
            with torch.autocast(device, enabled=is_mixed):
                loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
    model.eval()


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    guesses: Tensor = model(images[held_out]).argmax(1)
    return (guesses == labels[held_out]).float().mean().item()


model = nn.Sequential(
    block(1, 16, 1), block(16, 32, 2), block(32, 64, 2), nn.Flatten(), nn.Linear(256, 10)
).to(device)
train(model, epochs=3)
accuracies = {"dense": accuracy(model)}

# The first layer has too few weights to spare any.
accuracies["pruned by magnitude"] = accuracy(sparsify.prune(copy.deepcopy(model), 0.9, skip="0"))
sparsify.prune(model, 0.9, skip="0", data=images[training[:512]].split(128))
fast = sparsify.compile(model, images[held_out])
accuracies |= {"pruned from data": accuracy(model), "pruned, compiled": accuracy(fast)}

train(model, epochs=5)
start = time.perf_counter()
fast = sparsify.refit(fast, model)
seconds = time.perf_counter() - start
accuracies |= {"fine-tuned": accuracy(model), "fine-tuned, refitted": accuracy(fast)}

print(sparsify.report(fast))
print(f"\nrefit took {seconds:.1f} s. Accuracy on {len(held_out)} held-out digits:")
for stage, share in accuracies.items():
    print(f"{stage:>22}  {share:.1%}")
