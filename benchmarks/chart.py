"""Speed-up against sparsity for each pattern, on three of ResNet-50's 3x3 layers."""

import statistics
from pathlib import Path

import torch

from benchmarks.layers import patterned, reordered
from benchmarks.racing import Entry, race_all
from sparsify.ir.hardware import held_to
from sparsify.ir.layer import Target

SPARSITIES = (0.5, 0.75, 0.9, 0.95, 0.98)
SHAPES = ((128, 28), (256, 14), (512, 7))
BATCH = 32
HELD = ", sm_80*"
LINES = {
    "unstructured, two_four": ("unstructured", "two_four"),
    "unstructured, csr": ("unstructured", "csr"),
    "2:4, two_four": ("2:4", "two_four"),
    "64x64 blocks, block_sparse": ("block", "block_sparse"),
    "vectors of 64, block_sparse": ("vector", "block_sparse"),
    "channels, removed": ("channel", "tiled"),
}


def main(path: Path) -> None:
    lines = measure(LINES)
    if Target.of(torch.device("cuda")).features.has_wgmma:
        with held_to(80):
            held = measure({line: own for line, own in LINES.items() if "two_four" in own})
        lines |= {line + HELD: points for line, points in held.items()}
    print(lines, end="\n\n")
    draw(lines, Target.of(torch.device("cuda")).name, path)


def measure(wanted: dict[str, tuple[str, str]]) -> dict[str, dict[float, float]]:
    entries = {
        (line, sparsity, channels): _entry(pattern, kernel, sparsity, channels, side)
        for line, (pattern, kernel) in wanted.items()
        for sparsity in SPARSITIES
        for channels, side in SHAPES
    }
    results = dict(zip(entries, race_all(list(entries.values())), strict=True))
    lines: dict[str, dict[float, float]] = {line: {} for line in wanted}
    for line, (pattern, _) in wanted.items():
        for sparsity in SPARSITIES:
            gains = []
            for channels, _ in SHAPES:
                result, whole = (
                    results[line, sparsity, channels],
                    results["2:4, two_four", 0.5, channels],
                )
                if result and whole and pattern == "channel":
                    gains.append(whole.dense / min(result.dense, result.nhwc))
                elif result:
                    gains.append(result.dense / result.nhwc)
            if len(gains) == len(SHAPES):
                lines[line][sparsity] = round(statistics.geometric_mean(gains), 2)
    return lines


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
    for line, points in lines.items():
        number = list(LINES).index(line.removesuffix(HELD))
        style = f"C{number}{'osD^v*'[number]}{'--' if line.endswith(HELD) else '-'}"
        axes.plot([SPARSITIES.index(s) for s in points], list(points.values()), style, label=line)
    if any(line.endswith(HELD) for line in lines):
        note = "* Held to sm_80's instructions, against the fastest dense kernel that is held too."
        figure.supxlabel(note, fontsize=9)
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
