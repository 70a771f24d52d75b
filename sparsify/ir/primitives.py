"""What lies between the layers, as a few primitives at known shapes.

Calling one gives its meaning. None depends on strides, and none writes to an operand.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Pool, Window
from sparsify.ir.layer import Geometry
from sparsify.ir.quantisation import Quantisation
from sparsify.ir.reference import convolve

Shape = tuple[int, ...]

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "cast": lambda x: x,  # rounds to its step's dtype
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "select": lambda x, if_positive, otherwise: torch.where(x > 0, if_positive, otherwise),
    "abs": torch.abs,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": torch.log,
    "log1p": torch.log1p,
    "sqrt": torch.sqrt,
}


@dataclass(frozen=True)
class Input:
    position: int


@dataclass(frozen=True)
class Constant:
    position: int


@dataclass(frozen=True)
class Number:
    """A tensor without axes."""

    value: float


@dataclass(frozen=True)
class Elementwise:
    """Its operands broadcast. An `Activation` is a primitive of the same kind."""

    function: str

    def __call__(self, *operands: Tensor) -> Tensor:
        return FUNCTIONS[self.function](*operands)


@dataclass(frozen=True)
class Quantise:
    """Its step's dtype has 8 bits. Calling it gives the same whole numbers in `x`'s dtype."""

    quantisation: Quantisation

    def __call__(self, x: Tensor) -> Tensor:
        return self.quantisation.quantise(x).to(x.dtype)


@dataclass(frozen=True)
class Dequantise:
    quantisation: Quantisation

    def __call__(self, q: Tensor) -> Tensor:
        return self.quantisation.dequantise(q, torch.promote_types(q.dtype, torch.float32))


@dataclass(frozen=True)
class View:
    """Any permutation, slice, selection or expansion.

    Element `i` is the operand's element `j`, where `j[k] = starts[k] + sum(steps[k] * i)`. An axis
    of one element has no steps.
    """

    shape: Shape
    starts: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]

    @staticmethod
    def permuting(shape: Shape, order: tuple[int, ...]) -> "View":
        steps = (tuple(int(a == k and n > 1) for a in order) for k, n in enumerate(shape))
        return View(tuple(shape[axis] for axis in order), (0,) * len(shape), tuple(steps))

    @staticmethod
    def narrowing(shape: Shape, axis: int, start: int, length: int) -> "View":
        narrow = (*shape[:axis], length, *shape[axis + 1 :])
        starts = tuple(start if k == axis else 0 for k in range(len(shape)))
        return View(narrow, starts, View.permuting(narrow, tuple(range(len(shape)))).steps)

    @staticmethod
    def expanding(shape: Shape, wide: Shape) -> "View":
        same = View.permuting(shape, tuple(range(len(shape))))
        return View(wide, same.starts, same.steps)

    def __call__(self, x: Tensor) -> Tensor:
        own = x.stride()
        strides = [
            sum(steps[axis] * stride for steps, stride in zip(self.steps, own, strict=True))
            for axis in range(len(self.shape))
        ]
        offset = sum(start * stride for start, stride in zip(self.starts, own, strict=True))
        return x.as_strided(self.shape, strides, x.storage_offset() + offset)


@dataclass(frozen=True)
class Reshape:
    shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape)


@dataclass(frozen=True)
class Concat:
    axis: int

    def __call__(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.axis)


@dataclass(frozen=True)
class Pad:
    amounts: tuple[tuple[int, int], ...]  # before and after, for every axis; none is negative
    mode: str = "constant"  # or "reflect", "replicate" or "circular"
    value: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        amounts = self.amounts if self.mode == "constant" else self.amounts[2:]
        flat = [amount for pair in reversed(amounts) for amount in pair]
        return F.pad(x, flat, self.mode, self.value if self.mode == "constant" else None)


@dataclass(frozen=True)
class Resize:
    """Of images. Positions are computed in fp32, as torch does for every narrower dtype."""

    size: tuple[int, int]
    mode: str  # "nearest", "nearest-exact" or "bilinear"
    align_corners: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        if self.mode == "bilinear":
            return F.interpolate(x, self.size, mode=self.mode, align_corners=self.align_corners)
        for axis, size in enumerate(self.size, 2):
            positions = torch.arange(x.shape[axis], dtype=torch.float32, device=x.device)
            taken = F.interpolate(positions[None, None], size, mode=self.mode)
            x = x.index_select(axis, taken[0, 0].long())
        return x


@dataclass(frozen=True)
class AveragePool:
    """Of images. A maximum's primitive is a `Pool`."""

    window: Window
    counts_padding: bool

    def __call__(self, x: Tensor) -> Tensor:
        w = self.window
        return F.avg_pool2d(x, w.kernel_size, w.stride, w.padding, w.ceil_mode, self.counts_padding)


@dataclass(frozen=True)
class Reduce:
    """Leaves one element on each of its axes."""

    function: str  # "sum", "mean" or "amax"
    axes: tuple[int, ...]

    def __call__(self, x: Tensor) -> Tensor:
        return getattr(torch, self.function)(x, self.axes, keepdim=True)


@dataclass(frozen=True)
class Normalize:
    """Layer, group, instance and RMS norm, without the scale and shift that follow."""

    axes: tuple[int, ...]
    eps: float
    is_centred: bool = True

    def __call__(self, x: Tensor) -> Tensor:
        x = x - x.mean(self.axes, keepdim=True) if self.is_centred else x
        return x * (x.square().mean(self.axes, keepdim=True) + self.eps).rsqrt()


@dataclass(frozen=True)
class Softmax:
    axis: int
    is_log: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return x.log_softmax(self.axis) if self.is_log else x.softmax(self.axis)


@dataclass(frozen=True)
class Convolve:
    """Of images with a weight. Only a GPU's descriptions open a layer up like this."""

    geometry: Geometry
    fill: int = 0  # what padding reads as

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        if not self.fill:
            return convolve(x, weight, None, self.geometry)
        return convolve(x - self.fill, weight, self.fill * weight.sum((1, 2, 3)), self.geometry)


@dataclass(frozen=True)
class Opaque:
    """A layer, or any other call that gives one tensor in new memory, whatever the strides."""

    name: str
    call: Callable[..., Tensor] = field(repr=False)
    module: nn.Module | None = field(default=None, repr=False)
    # A function's `args` and `kwargs`, with an `Input` for each operand.
    arguments: Any = field(default=None, repr=False, compare=False)

    def __call__(self, *operands: Tensor) -> Tensor:
        return self.call(*operands)


Source = Input | Constant | Number
Primitive = (
    Elementwise
    | Activation
    | Quantise
    | Dequantise
    | View
    | Reshape
    | Concat
    | Pad
    | Resize
    | Pool
    | AveragePool
    | Reduce
    | Normalize
    | Softmax
    | Convolve
    | Opaque
)


@dataclass(frozen=True)
class Step:
    """One assignment. Only a cast has to round: any other step may keep more bits than `dtype`."""

    op: Primitive | Source
    operands: tuple[int, ...]  # earlier steps
    shape: Shape
    dtype: torch.dtype
    node: str = field(default="", compare=False, repr=False)  # where it came from, for profiles


@dataclass(frozen=True)
class Result:
    step: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Dataflow:
    """Pure steps in order. Each result is wanted in new memory of its own."""

    steps: tuple[Step, ...]
    results: tuple[Result, ...]

    def evaluate(self, source: Callable[[Source], Any], apply: Callable[..., Any]) -> list[Any]:
        """The results, where `apply(step, *operands)` gives each value that has no `source`."""
        last_use = {index: n for n, step in enumerate(self.steps) for index in step.operands}
        kept, values = {result.step for result in self.results}, dict[int, Any]()
        for n, step in enumerate(self.steps):
            if isinstance(step.op, Source):
                values[n] = source(step.op)
            else:
                values[n] = apply(step, *(values[index] for index in step.operands))
            for index in {index for index in step.operands if last_use[index] == n} - kept:
                del values[index]
        return [values[result.step] for result in self.results]
