"""Times `two_four` and `block_sparse` beside the best cuDNN, on ResNet-50's 3x3 layers in fp16.

    python benchmarks/sparse_layers.py [--batch-sizes 32 256] [--masks magnitude_0.9.npz ...]

The sparse kernels apply a bias and ReLU. cuDNN's time is the better of its fused call and a bare
convolution, in benchmark mode. Each kernel's best config is checked, then timed in turn with
cuDNN under CUDA-graph replay. Inputs are already in the layout that the config writes. The
sparse kernels use programmatic dependent launch, which saves about 1 us a call.
"""

import argparse
import json
import multiprocessing
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.kernels import block_sparse, building, two_four
from sparsify.kernels.activations import Activation
from sparsify.kernels.contract import Config, Kernel
from sparsify.kernels.layer import Geometry, Layer, Target
from sparsify.kernels.layouts import CHWN, NHWC, Layout, poisoned_allocations

# Each layer's name, channels, input size and stride.
LAYERS = [
    (f"layer{stage + 1}.{block}.conv2", 64 << stage, (56 >> stage) * stride, stride)
    for stage, blocks in enumerate((3, 4, 6, 3))
    for block in range(blocks)
    for stride in [2 if stage and not block else 1]
]
TARGETS = {"2:4": 1.5, "75% in 64x64 blocks": 1.7, "75% in vectors of 64, CHWN": 1.3}
CALLS_PER_GRAPH = 20


@dataclass
class Case:
    pattern: str
    name: str
    repeats: int  # how many of the network's layers it stands for
    kernel: Kernel
    layer: Layer
    weight: Tensor
    bias: Tensor
    configs: Sequence[Config]


@dataclass
class Row:
    pattern: str
    name: str
    repeats: int
    batch_size: int
    microseconds: float
    cudnn_microseconds: float
    speed_up: float
    config: str


def two_four_mask(channels: int) -> Tensor:
    ranks = torch.rand(channels, 3, 3, channels // 4, 4).argsort(-1)
    return (ranks < 2).flatten(3).permute(0, 3, 1, 2)


def block_mask(channels: int, depth: int) -> Tensor:
    """Keeps a quarter of the blocks of 64 filters by `depth` channels, rounded up."""
    shape = (channels // 64, channels // depth, 3, 3)
    blocks = int(np.prod(shape))
    kept = (torch.randperm(blocks) < blocks / 4).view(shape)
    return kept.repeat_interleave(64, 0).repeat_interleave(depth, 1)


def make_case(
    pattern: str,
    name: str,
    repeats: int,
    kernel: Kernel,
    mask: Tensor,
    size: tuple[int, int, int],
    stride: int,
    layout: Layout = NHWC,
) -> Case:
    filters, channels, taps, _ = mask.shape
    geometry = Geometry(channels, filters, (taps, taps), (stride, stride), (taps // 2,) * 4)
    target = Target.of(torch.device("cuda"))
    layer = Layer(geometry, size, torch.float16, target, Activation("relu"), has_bias=True)
    mask = mask.cuda()
    weight = torch.randn(mask.shape, device="cuda") * mask / (mask.sum() / filters).sqrt()
    weight = weight.half().contiguous(memory_format=torch.channels_last)
    configs = [config for config in kernel.configs(layer, weight != 0) if config.layout == layout]
    bias = torch.randn(filters, device="cuda")
    return Case(pattern, name, repeats, kernel, layer, weight, bias, configs)


def list_cases(batch_size: int, mask_files: Sequence[Path]) -> Iterator[Case]:
    patterns: list[tuple[str, Kernel, Callable[[int], Tensor], Layout]] = [
        ("2:4", two_four.KERNEL, two_four_mask, NHWC),
        ("75% in 64x64 blocks", block_sparse.KERNEL, partial(block_mask, depth=64), NHWC),
        ("75% in 64x64 blocks, on two_four", two_four.KERNEL, partial(block_mask, depth=64), NHWC),
        ("75% in vectors of 64, CHWN", block_sparse.KERNEL, partial(block_mask, depth=1), CHWN),
        ("75% in vectors of 64, NHWC", block_sparse.KERNEL, partial(block_mask, depth=1), NHWC),
        ("75% in vectors of 64, on two_four", two_four.KERNEL, partial(block_mask, depth=1), NHWC),
    ]
    shapes = Counter(layer[1:] for layer in LAYERS)
    for pattern, kernel, draw_mask, layout in patterns:
        for (channels, side, stride), repeats in shapes.items():
            name = f"{channels} at {side}x{side}" + (" stride 2" if stride > 1 else "")
            mask, size = draw_mask(channels), (batch_size, side, side)
            if "vectors" in pattern and kernel is two_four.KERNEL:
                mask = mask[:, two_four.channel_order(mask)]
            try:
                yield make_case(pattern, name, repeats, kernel, mask, size, stride, layout)
            except Refusal as refusal:
                print(f"{pattern}, {name}: {refusal}")
    for path in mask_files:
        masks = np.load(path)
        for name, channels, side, stride in LAYERS:
            bits = np.unpackbits(masks[f"{name}.bits"], count=9 * channels**2)
            mask = torch.from_numpy(bits).view(channels, channels, 3, 3).bool()
            mask, size = mask[:, two_four.channel_order(mask)], (batch_size, side, side)
            try:
                yield make_case(
                    f"{path.stem}, reordered", name, 1, two_four.KERNEL, mask, size, stride
                )
            except Refusal as refusal:
                print(f"{path.stem}, {name}: {refusal}")


def sparse_calls(case: Case, x: Tensor) -> list[Callable[[], Tensor]]:
    packs = [
        case.kernel.pack(case.layer, config, case.weight, case.bias) for config in case.configs
    ]
    x = case.configs[0].layout.empty(x.shape, x).copy_(x)
    return [partial(case.kernel.run, packed, x, None) for packed in packs]


def cudnn_calls(case: Case, x: Tensor) -> list[Callable[[], Tensor]]:
    geometry = case.layer.geometry
    rest = (geometry.stride, geometry.padding[::2], (1, 1), 1)
    return [
        partial(torch.cudnn_convolution_relu, x, case.weight, case.bias.half(), *rest),
        partial(F.conv2d, x, case.weight, None, *rest),
    ]


def draw_input(case: Case) -> Tensor:
    return NHWC.empty(case.layer.input_shape, case.weight).normal_()


def build_programs(cases: Iterable[Case]) -> None:
    with building.dry_run() as programs:
        for case in cases:
            for call in sparse_calls(case, draw_input(case)):
                call()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_build, set(programs)))


def _build(program: building.Buildable) -> None:
    program.build()


def capture(call: Callable[[], Tensor]) -> torch.cuda.CUDAGraph:
    call()
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would collect garbage and empty the allocator for each capture.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(CALLS_PER_GRAPH):
            call()
        graph.capture_end()
    return graph


def time_in_turn(graphs: Sequence[torch.cuda.CUDAGraph], rounds: int) -> list[float]:
    """The median microseconds of one call in each graph."""
    events = [
        [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
        for _ in range(rounds + 1)
    ]
    for marks in events:
        marks[0].record()
        for graph, mark in zip(graphs, marks[1:], strict=True):
            graph.replay()
            mark.record()
    torch.cuda.synchronize()
    return [
        statistics.median(marks[i].elapsed_time(marks[i + 1]) for marks in events[1:])
        * (1000 / CALLS_PER_GRAPH)
        for i in range(len(graphs))
    ]


def measure(case: Case) -> Row:
    torch.cuda.empty_cache()  # the pools of earlier graphs
    x = draw_input(case)
    library, calls = cudnn_calls(case, x), sparse_calls(case, x)
    expected = library[0]()
    for call in calls:
        with poisoned_allocations():
            torch.testing.assert_close(call(), expected, atol=1e-2, rtol=1e-2)
    graphs = [capture(call) for call in calls]
    best = int(np.argmin(time_in_turn(graphs, 3)))
    ours, *theirs = time_in_turn([graphs[best], *map(capture, library)], 9)
    label = (case.pattern, case.name, case.repeats, len(x))
    return Row(*label, ours, min(theirs), min(theirs) / ours, str(case.configs[best]))


def print_summary(rows: Sequence[Row]) -> None:
    print("\nSpeed-up over cuDNN: geometric mean of the layers (how many ran, of 16)")
    for pattern in dict.fromkeys(row.pattern for row in rows):
        speed_ups: dict[int, list[float]] = {}
        for row in rows:
            if row.pattern == pattern:
                speed_ups.setdefault(row.batch_size, []).extend([row.speed_up] * row.repeats)
        means = [
            f"batch {batch_size}: {statistics.geometric_mean(values):.2f}x ({len(values)})"
            for batch_size, values in speed_ups.items()
        ]
        overall = statistics.geometric_mean([v for values in speed_ups.values() for v in values])
        target = f", target {TARGETS[pattern]}x" if pattern in TARGETS else ""
        print(f"{pattern:36}{'  '.join(means)}  all: {overall:.2f}x{target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 256])
    parser.add_argument(
        "--masks",
        type=Path,
        nargs="*",
        default=[],
        help=".npz files of '<layer>.bits', packed OIHW",
    )
    parser.add_argument("--json", type=Path, help="also write every row here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{torch.cuda.get_device_name()}, {versions}")

    cases = [case for size in options.batch_sizes for case in list_cases(size, options.masks)]
    build_programs(cases)
    rows = []
    for case in cases:
        rows.append(row := measure(case))
        print(
            f"{row.pattern:36}{row.name:22}{row.batch_size:4}{row.microseconds:8.1f} us"
            f"{row.cudnn_microseconds:8.1f} us{row.speed_up:6.2f}x  {row.config}"
        )
    print_summary(rows)
    if options.json:
        options.json.write_text(json.dumps([asdict(row) for row in rows], indent=1))


if __name__ == "__main__":
    main()
