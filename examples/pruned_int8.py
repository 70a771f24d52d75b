"""From a trained timm model and a folder of its kind of images to a pruned INT8 model.

    pip install timm
    python examples/pruned_int8.py images/ --speedup 1.2

It needs no labels and no training, and prints what each step gains and costs.
"""

import argparse
import copy

import timm
import torch
from torch.utils.data import DataLoader, Subset

import sparsify

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", help="a folder of a few hundred")
parser.add_argument("--model", default="resnet18.a1_in1k", help="timm's name for it")
parser.add_argument("--speedup", type=float, default=1.2, help="over the dense INT8 model")
parser.add_argument("--batch-size", type=int, default=1, help="that the model will run at")
parser.add_argument("--output", default="pruned_int8.sparsify")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
dense = timm.create_model(arguments.model, pretrained=True).to(device).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(dense))
images = timm.data.ImageDataset(arguments.images, transform=transform)

# A pruned model always looks better on the images that it was fitted to, so hold some out.
order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:640].tolist()
count = len(order) // 5
held_out, data = (DataLoader(Subset(images, own), 16) for own in (order[:count], order[count:]))
example = images[0][0].repeat(arguments.batch_size, 1, 1, 1).to(device)

# Prune first and quantise last, so that the ranges are those of the pruned model.
pruned = sparsify.prune(
    copy.deepcopy(dense),
    speedup=arguments.speedup,
    dtype=torch.int8,
    data=data,
    example_input=example,
    skip=[dense.pretrained_cfg["first_conv"], dense.pretrained_cfg["classifier"]],
)
models = {
    "compiled": sparsify.compile(dense, example),
    "INT8": sparsify.compile(dense, example, dtype=torch.int8, data=data),
    "pruned INT8": sparsify.compile(pruned, example, dtype=torch.int8, data=data),
}
sparsify.save(models["pruned INT8"], arguments.output)
print(sparsify.report(models["pruned INT8"]))


@torch.no_grad()
def predictions(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([model(x.to(device)).log_softmax(1) for x, _ in held_out])


expected, results = predictions(dense), {}
print(f"\nAgainst the dense model, on {count} held-out images:")
for name, fast in models.items():
    ours = predictions(fast)
    divergence = (expected.exp() * (expected - ours)).sum(1).mean().item()
    same = (ours.argmax(1) == expected.argmax(1)).float().mean().item()
    time = sparsify.report(fast).model_times[0].compiled_microseconds
    results[name] = divergence
    print(f"{name:>12}  {time:9,.0f} us  KL {abs(divergence):.3f}  same class {same:.0%}")
