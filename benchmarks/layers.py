"""The sparse kernels on ResNet-50's sixteen 3x3 layers, against the dense ones."""

import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import sparsify
from benchmarks.models import pruned_resnet50
from benchmarks.racing import HELD_DENSE, LAYERS, Entry, race_all
from benchmarks.timing import print_table
from sparsify.ir.layer import Target
from sparsify.kernels.cuda.ordering import channel_order

Masks = Callable[[str, int], Tensor]  # from a layer's name and channels


def patterned(pattern: str, amount: float) -> Masks:
    def mask(name: str, channels: int) -> Tensor:
        layer = nn.Conv2d(channels, channels, 3, device="cuda")
        return sparsify.prune(layer, amount, pattern=pattern).weight.detach() != 0

    return mask


def reordered(masks: Masks) -> Masks:
    return lambda *layer: (mask := masks(*layer))[:, channel_order(mask).to(mask.device)]


def _from_model(path: Path | None, sparsity: float) -> Masks:
    model = pruned_resnet50(path, sparsity)
    return lambda name, channels: model.get_submodule(name).weight.detach() != 0


def main(masks: dict[int, Path]) -> None:
    real = _from_model(masks.get(90), 0.9)
    rows = [
        ("90% unstructured, strict fp32", "csr", real, torch.float32, [32]),
        ("99% unstructured", "csr", patterned("unstructured", 0.99), torch.float16, [32]),
        ("2:4", "two_four", patterned("2:4", 0.5), torch.float16, [32, 256]),
        ("75% in 64x64 blocks", "block_sparse", patterned("block", 0.75), torch.float16, [32, 256]),
        ("75% in 64x64 blocks", "two_four", patterned("block", 0.75), torch.float16, [32, 256]),
        (
            "75% in vectors of 64",
            "block_sparse",
            patterned("vector", 0.75),
            torch.float16,
            [32, 256],
        ),
    ]
    if Target.of(torch.device("cuda")).chip:  # the others' rows say nothing new
        rows = [rows[2], ("90% unstructured", "two_four", reordered(real), torch.float16, [32])]
    # Layers of one shape are timed once, and counted as often as they occur.
    shapes = {shape[1:]: shape[0] for shape in LAYERS}
    entries = {
        (row, batch, channels, side, stride): Entry(
            kernel, mask_of(name, channels), (batch, side, side), stride, dtype
        )
        for row, (_, kernel, mask_of, dtype, batches) in enumerate(rows)
        for batch in batches
        for (channels, side, stride), name in shapes.items()
    }
    results = dict(zip(entries, race_all(list(entries.values())), strict=True))
    table = []
    for row, (title, kernel, _, _, batches) in enumerate(rows):
        for batch in batches:
            own = [result for _, *shape in LAYERS if (result := results[row, batch, *shape])]
            gains = [result.dense / result.own_layout for result in own]
            in_nhwc = statistics.geometric_mean(result.dense / result.nhwc for result in own)
            cells = [statistics.geometric_mean(gains), min(gains), in_nhwc]
            table.append(
                [title, f"`{kernel}`", str(batch), str(len(own)), *(f"{c:.2f}x" for c in cells)]
            )
            if len(own[0].rivals) > 1:
                table[-1] += [
                    f"{statistics.geometric_mean(r.rivals[name] / r.own_layout for r in own):.2f}x"
                    for name in HELD_DENSE
                ]
    header = [
        "Mask",
        "Kernel",
        "Batch",
        "Layers",
        "Geometric mean",
        "Worst",
        "Mean, from and to NHWC",
    ]
    header += [f"Against `{name}`" for name in HELD_DENSE]
    print_table(header[: len(table[0])], table)
