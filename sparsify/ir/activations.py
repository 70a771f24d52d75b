"""The activations that a kernel can fuse, and what each means in torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_Apply = Callable[[Tensor, float, float, bool], Tensor]

ACTIVATIONS: dict[str, _Apply] = {
    "identity": lambda x, a, b, inplace: x,
    "relu": lambda x, a, b, inplace: F.relu(x, inplace),
    "hardtanh": lambda x, a, b, inplace: F.hardtanh(x, a, b, inplace),
    "leaky_relu": lambda x, a, b, inplace: F.leaky_relu(x, a, inplace),
    "silu": lambda x, a, b, inplace: F.silu(x, inplace),
    "hardswish": lambda x, a, b, inplace: F.hardswish(x, inplace),
    "hardsigmoid": lambda x, a, b, inplace: F.hardsigmoid(x, inplace),
    "sigmoid": lambda x, a, b, inplace: x.sigmoid_() if inplace else torch.sigmoid(x),
    "tanh": lambda x, a, b, inplace: x.tanh_() if inplace else torch.tanh(x),
    "gelu": lambda x, a, b, inplace: F.gelu(x),
    "gelu_tanh": lambda x, a, b, inplace: F.gelu(x, approximate="tanh"),
}


@dataclass(frozen=True)
class Activation:
    name: str = "identity"
    alpha: float = 0.0  # hardtanh's lower bound, leaky_relu's slope
    beta: float = 0.0  # hardtanh's upper bound

    def __call__(self, x: Tensor, *, inplace: bool = False) -> Tensor:
        return ACTIVATIONS[self.name](x, self.alpha, self.beta, inplace)

    def __bool__(self) -> bool:
        return self.name != "identity"
