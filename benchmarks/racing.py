"""One layer on one of sparsify's kernels, beside the best that cuDNN does.

cuDNN cannot be held to an older card's instructions, so there the rivals are our own dense kernels.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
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
from sparsify.kernels.contract import Choice
from sparsify.kernels.layouts import NCHW, NHWC

# ResNet-50's 3x3 layers: name, channels, the input's side, stride.
LAYERS = [
    (f"layer{stage + 1}.{block}.conv2", 64 << stage, (56 >> stage) * stride, stride)
    for stage, blocks in enumerate((3, 4, 6, 3))
    for block in range(blocks)
    for stride in [2 if stage and not block else 1]
]
HELD_DENSE = ("patch", "tiled")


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
        self.kernel = kernel
        self.rivals = HELD_DENSE if target.chip else ()
        self.choices = {name: self._choices(name) for name in (kernel, *self.rivals)}

    def _choices(self, name: str) -> list[Choice]:
        kernel, mask = find_kernel(name, "cuda"), self.operands[0] != 0
        try:
            return [Choice(kernel, own) for own in kernel.configs(LoneLayer.of(self.layer), [mask])]
        except Refusal:
            return []


@dataclass(frozen=True)
class Result:
    """Microseconds."""

    rivals: dict[str, float]
    own_layout: float  # the input arrives, and the output stays, in the kernel's layout
    nhwc: float  # with the conversions from and to NHWC, if it needs any

    @property
    def dense(self) -> float:
        return min(self.rivals.values())


def race_all(entries: Sequence[Entry]) -> list[Result | None]:
    """None where the kernel refuses the layer."""
    build_all(
        {
            program
            for entry in entries
            for choice in itertools.chain(*entry.choices.values())
            for program in Bench.of(entry.layer, *entry.operands).programs(*choice)
        }
    )
    timer = Timer(torch.device("cuda", torch.cuda.current_device()), replayed=True)
    timer.warm_up()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        return [_race(entry, timer) if entry.choices[entry.kernel] else None for entry in entries]


def _race(entry: Entry, timer: Timer) -> Result:
    def fastest(works: Sequence[Callable[[], Tensor]]) -> Callable[[], Tensor]:
        times = timer.interleaved([timer.sampler(work) for work in works], rounds=3)
        return works[times.index(min(times))]

    layer, (weight, bias) = entry.layer, entry.operands
    bench = Bench.of(layer, weight, bias)
    x = NHWC.empty(layer.input_shape, weight).normal_()
    own = entry.choices[entry.kernel]
    packs = [(kernel, kernel.pack(bench.region, config, bench.constants)) for kernel, config in own]
    converted = [lambda k=k, p=p: NHWC.convert(k.run(p, [x])[0]) for k, p in packs]
    checked = {name: list(_runnable(bench, choices)) for name, choices in entry.choices.items()}
    rivals = {name: checked[name] for name in entry.rivals} or {
        "cuDNN": _cudnn(layer, x, weight, bias)
    }
    sides = [checked[entry.kernel], converted, *rivals.values()]
    samplers = [timer.sampler(fastest(side)) for side in sides]
    own_layout, nhwc, *others = timer.interleaved(samplers, rounds=9, seconds=1)
    return Result(dict(zip(rivals, others, strict=True)), own_layout, nhwc)


def _runnable(bench: Bench, choices: Sequence[Choice]) -> Iterator[Callable[[], Tensor]]:
    """Only once it is built does a Triton tile know its shared memory."""
    for choice in choices:
        with contextlib.suppress(Refusal):
            yield bench.checked(*choice)


def _cudnn(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor) -> list[Callable[[], Tensor]]:
    """It may leave out the bias and ReLU that our kernels compute."""
    vendor: list[Callable[[], Tensor]] = []
    for layout in (NHWC, NCHW) if layer.dtype == torch.float32 else (NHWC,):
        operands = layout.convert(x), layout.convert(weight)
        window = (layer.geometry.stride, (1, 1), (1, 1), 1)
        vendor.append(functools.partial(torch.conv2d, *operands, None, *window))
        vendor.append(
            functools.partial(torch.cudnn_convolution_relu, *operands, bias.to(x), *window)
        )
    return vendor
