"""Prunes a ResNet-18, compiles it for the best device present, and prints the report."""

import torch
import torchvision

import sparsify

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.manual_seed(0)
model = sparsify.prune(torchvision.models.resnet18(), 0.9).to(device, dtype).eval()
images = torch.randn(32 if device == "cuda" else 1, 3, 224, 224).to(device, dtype)

fast = sparsify.compile(model, images)
print(sparsify.report(fast))

with torch.no_grad():
    expected = model(images).float()
    error = (fast(images).float() - expected).norm() / expected.norm()
print(f"\nRelative difference from the source model: {error:.1e}")
