"""What sparsity itself gains in whole models: each against the same compiler without it."""

import collections
from pathlib import Path

import torch
from torch import nn

import sparsify
from benchmarks.models import (
    half_dead_resnet50,
    narrow_resnet50,
    pruned_resnet50,
    random_model,
    settle_norms,
)
from benchmarks.racing import HELD_DENSE
from benchmarks.timing import print_header, print_row, wall_times
from sparsify.ir.layer import Target


@torch.no_grad()
def main(masks: dict[int, Path], device: str) -> None:
    dtype = torch.float16 if device == "cuda" else torch.float32
    header = ["Model", "Batch", "Against", "Its us", "Our us", "Speed-up", "Layers by kernel"]
    print_header(header)
    is_held = Target.of(torch.device(device)).chip > 0
    all_kernels = [*HELD_DENSE, "two_four"] if is_held else None
    dense_kernels = list(HELD_DENSE) if is_held else "no_sparse"

    def race(title: str, model: nn.Module, narrow: nn.Module | None, batches: list[int]) -> None:
        inputs = [torch.randn(batch, 3, 224, 224).to(device, dtype) for batch in batches]
        model = model.to(device, dtype)
        ours = sparsify.compile(model, inputs[0], batch_sizes=batches, kernels=all_kernels)
        if narrow is None:
            other = sparsify.compile(model, inputs[0], batch_sizes=batches, kernels=dense_kernels)
        else:
            other = sparsify.compile(narrow.to(device, dtype), inputs[0], batch_sizes=batches)
        for x in inputs:
            calls = max(1, (256 if device == "cuda" else 2) // len(x))
            before, after = wall_times([lambda x=x: other(x), lambda x=x: ours(x)], calls)
            layers = [layer for layer in sparsify.report(ours).layers if layer.batch_size == len(x)]
            counts = collections.Counter(layer.kernel for layer in layers).most_common()
            against = "no sparse kernel" if narrow is None else "built narrow"
            times = (f"{before:,.0f}", f"{after:,.0f}", f"{before / after:.2f}x")
            print_row(
                [title, str(len(x)), against, *times, ", ".join(f"{n} {k}" for k, n in counts)]
            )

    if is_held:
        race("ResNet-50, 90% unstructured", pruned_resnet50(masks.get(90)), None, [32])
    elif device == "cuda":
        for percent in (95, 90):
            model = pruned_resnet50(masks.get(percent), percent / 100)
            race(f"ResNet-50, {percent}% unstructured", model, None, [32, 256])
        vgg = sparsify.prune(random_model("vgg16_bn", device), 0.5, pattern="2:4")
        race("VGG16-BN, 2:4", settle_norms(vgg), None, [32])
    if not is_held:
        models = half_dead_resnet50(), narrow_resnet50()
        batches = [32] if device == "cuda" else [1, 16]
        race("ResNet-50, half the inner filters zeroed", *models, batches)
    print(flush=True)
