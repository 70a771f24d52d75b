"""What may follow a layer: a chain of elementwise steps, and then pooling."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.ir.activations import Activation
from sparsify.ir.quantisation import EIGHT_BITS, Quantisation


@dataclass(frozen=True)
class Step:
    """One elementwise operation. Each has a vector over the channels, which an activation ignores.

    "scale", "shift", "maximum" and "minimum" combine the value with the vector. "slope" scales
    negative values by it. "add" adds the epilogue's addend, scaled by it.
    """

    operation: str
    activation: Activation = Activation()  # noqa: RUF009

    def __call__(self, x: Tensor, vector: Tensor, addend: Tensor | None) -> Tensor:
        match self.operation:
            case "scale":
                return x * vector
            case "shift":
                return x + vector
            case "maximum":
                return torch.maximum(x, vector)
            case "minimum":
                return torch.minimum(x, vector)
            case "slope":
                return torch.where(x > 0, x, x * vector)
            case "add":
                assert addend is not None
                return x + addend * vector
        return self.activation(x)


@dataclass(frozen=True)
class Window:
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    ceil_mode: bool

    def output_length(self, length: int, axis: int) -> int:
        stride, padding = self.stride[axis], self.padding[axis]
        room = length + 2 * padding - self.dilation[axis] * (self.kernel_size[axis] - 1) - 1
        count = (-(-room // stride) if self.ceil_mode else room // stride) + 1
        starts_in_padding = self.ceil_mode and (count - 1) * stride >= length + padding
        return count - starts_in_padding


@dataclass(frozen=True)
class Pool:
    window: Window
    is_average: bool = False  # then the window has no padding, dilation or ceil_mode

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        return self.window.output_length(height, 0), self.window.output_length(width, 1)

    def __call__(self, x: Tensor) -> Tensor:
        w = self.window
        if self.is_average:
            return F.avg_pool2d(x, w.kernel_size, w.stride)
        if x.dtype in EIGHT_BITS:  # torch has no kernel on a GPU, or for channels-last on a CPU
            return self(x.float()).to(x.dtype)
        return F.max_pool2d(x, w.kernel_size, w.stride, w.padding, w.dilation, w.ceil_mode)


@dataclass(frozen=True)
class Epilogue:
    """Its results are the value after the steps, or that value pooled, or both in that order.

    With `output`, the value is quantised after the steps, and any pool is a maximum. A value that
    comes in 8 bits takes no steps.
    """

    dtype: torch.dtype  # of the results: a wider operand promotes them
    steps: tuple[Step, ...] = ()
    pool: Pool | None = None
    keeps_unpooled: bool = True
    addend: Quantisation | None = None
    output: Quantisation | None = None  # then `dtype` is its

    @property
    def step_count(self) -> int:
        return len(self.steps)

    @property
    def has_addend(self) -> bool:
        return any(step.operation == "add" for step in self.steps)

    def output_shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        pooled = [(*shape[:2], *self.pool.output_size(*shape[2:]))] if self.pool else []
        return [shape] * self.keeps_unpooled + pooled
