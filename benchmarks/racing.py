"""One layer on one of sparsify's kernels, beside the best that cuDNN does."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsify.calibration.bench import Bench
from sparsify.calibration.timer import Timer
from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry, Layer, Target
from sparsify.ir.regions import LoneLayer
from sparsify.kernels import find_kernel
from sparsify.kernels.building import build_all
from sparsify.kernels.layouts import NCHW, NHWC

# ResNet-50's 3x3 layers: name, channels, the input's side, stride.
LAYERS = [
    (f"layer{stage + 1}.{block}.conv2", 64 << stage, (56 >> stage) * stride, stride)
    for stage, blocks in enumerate((3, 4, 6, 3))
    for block in range(blocks)
    for stride in [2 if stage and not block else 1]
]


class Entry:
    """A 3x3 layer with this mask, random weights, a bias and ReLU."""

    def __init__(
        self, kernel: str, mask: Tensor, size: tuple[int, int, int], stride: int, dtype: torch.dtype
    ) -> None:
        mask = mask.cuda()
        weight = torch.randn(mask.shape, device="cuda") * mask / (mask.sum() / len(mask)).sqrt()
        weight = weight.to(dtype, memory_format=torch.channels_last)
        geometry = Geometry(mask.shape[1], len(mask), (3, 3), (stride, stride), (1, 1, 1, 1))
        target = Target.of(weight.device)
        self.layer = Layer(geometry, size, dtype, target, Activation("relu"), has_bias=True)
        self.operands = (weight, torch.randn(len(mask), device="cuda"))
        self.kernel = find_kernel(kernel, "cuda")
        try:
            self.configs = self.kernel.configs(LoneLayer.of(self.layer), [weight != 0])
        except Refusal:
            self.configs = []


@dataclass(frozen=True)
class Result:
    """Microseconds."""

    cudnn: float
    own_layout: float  # the input arrives, and the output stays, in the kernel's layout
    nhwc: float  # with the conversions from and to NHWC, if it needs any


def race_all(entries: Sequence[Entry]) -> list[Result | None]:
    """None where the kernel refuses the layer."""
    build_all(
        {
            program
            for entry in entries
            for config in entry.configs
            for program in Bench.of(entry.layer, *entry.operands).programs(entry.kernel, config)
        }
    )
    timer = Timer(torch.device("cuda", torch.cuda.current_device()), replayed=True)
    timer.warm_up()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        return [_race(entry, timer) if entry.configs else None for entry in entries]


def _race(entry: Entry, timer: Timer) -> Result:
    def fastest(works: Sequence[Callable[[], Tensor]]) -> Callable[[], Tensor]:
        times = timer.interleaved([timer.sampler(work) for work in works], rounds=3)
        return works[times.index(min(times))]

    layer, (weight, bias) = entry.layer, entry.operands
    bench = Bench.of(layer, weight, bias)
    x = NHWC.empty(layer.input_shape, weight).normal_()
    packs = [entry.kernel.pack(bench.region, config, bench.constants) for config in entry.configs]
    converted = [lambda p=p: NHWC.convert(entry.kernel.run(p, [x])[0]) for p in packs]
    # cuDNN may leave out the bias and ReLU that our kernels compute.
    vendor: list[Callable[[], Tensor]] = []
    for layout in (NHWC, NCHW) if layer.dtype == torch.float32 else (NHWC,):
        operands = layout.convert(x), layout.convert(weight)
        window = (layer.geometry.stride, (1, 1), (1, 1), 1)
        vendor.append(functools.partial(torch.conv2d, *operands, None, *window))
        vendor.append(
            functools.partial(torch.cudnn_convolution_relu, *operands, bias.to(x), *window)
        )
    sides = [vendor, [bench.checked(entry.kernel, c) for c in entry.configs], converted]
    samplers = [timer.sampler(fastest(side)) for side in sides]
    return Result(*timer.interleaved(samplers, rounds=9, seconds=1))
