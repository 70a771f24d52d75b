"""Speed-up against sparsity for each pattern, on three of ResNet-50's 3x3 layers."""

import statistics
from pathlib import Path

import torch

from benchmarks.layers import patterned, reordered
from benchmarks.racing import Entry, race_all

SPARSITIES = (0.5, 0.75, 0.9, 0.95, 0.98)
SHAPES = ((128, 28), (256, 14), (512, 7))
BATCH = 32
LINES = {
    "unstructured, two_four": ("unstructured", "two_four"),
    "unstructured, csr": ("unstructured", "csr"),
    "2:4, two_four": ("2:4", "two_four"),
    "64x64 blocks, block_sparse": ("block", "block_sparse"),
    "vectors of 64, block_sparse": ("vector", "block_sparse"),
    "channels, removed": ("channel", "tiled"),
}


def main(path: Path) -> None:
    entries = {
        (line, sparsity, channels): _entry(pattern, kernel, sparsity, channels, side)
        for line, (pattern, kernel) in LINES.items()
        for sparsity in SPARSITIES
        for channels, side in SHAPES
    }
    results = dict(zip(entries, race_all(list(entries.values())), strict=True))
    lines: dict[str, dict[float, float]] = {line: {} for line in LINES}
    for line, (pattern, _) in LINES.items():
        for sparsity in SPARSITIES:
            gains = []
            for channels, _ in SHAPES:
                result, whole = (
                    results[line, sparsity, channels],
                    results["2:4, two_four", 0.5, channels],
                )
                if result and whole and pattern == "channel":
                    gains.append(whole.cudnn / min(result.cudnn, result.nhwc))
                elif result:
                    gains.append(result.cudnn / result.nhwc)
            if len(gains) == len(SHAPES):
                lines[line][sparsity] = round(statistics.geometric_mean(gains), 2)
    print(lines, end="\n\n")
    draw(lines, torch.cuda.get_device_name(), path)


def _entry(pattern: str, kernel: str, sparsity: float, channels: int, side: int) -> Entry:
    if pattern == "channel":  # what remains of the layer once its dead filters are removed
        mask = torch.ones(max(8, round(channels * (1 - sparsity) / 8) * 8), channels, 3, 3).bool()
    else:
        masks = patterned(pattern, sparsity)
        is_searched = pattern == "unstructured" and kernel == "two_four" and sparsity > 0.7
        mask = (reordered(masks) if is_searched else masks)("", channels)
    return Entry(kernel, mask, (BATCH, side, side), 1, torch.float16)


def draw(lines: dict[str, dict[float, float]], card: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for (line, points), marker in zip(lines.items(), "osD^v*", strict=True):
        axes.plot(
            [SPARSITIES.index(s) for s in points], list(points.values()), marker=marker, label=line
        )
    axes.axhline(1, color="black", linewidth=1, label="cuDNN, dense")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}x")
    axes.set_xticks(range(len(SPARSITIES)), [f"{sparsity:.0%}" for sparsity in SPARSITIES])
    axes.set(xlabel="Weights that are zero", ylabel="Speed against cuDNN")
    axes.set_title(f"3x3 layers in fp16 at batch {BATCH}, NHWC in and out, {card}", fontsize=11)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
