"""Values while a call is being spelt in primitives."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sparsify.ir.primitives import (
    Elementwise,
    Number,
    Primitive,
    Reshape,
    Shape,
    Source,
    View,
)


@dataclass(eq=False)
class Term:
    op: Primitive | Source | None  # None for a constant
    operands: tuple["Term", ...]
    shape: Shape
    dtype: torch.dtype | None = None  # None until it gets that of its call's result
    constant: Tensor | None = None
    node: str = ""
    order: int = field(default_factory=itertools.count().__next__)  # operands come first

    @staticmethod
    def of(constant: Tensor) -> "Term":
        return Term(None, (), tuple(constant.shape), constant.dtype, constant)

    def through(self, op: Primitive, shape: Sequence[int] | None = None) -> "Term":
        return Term(op, (self,), self.shape if shape is None else tuple(shape))

    def viewed(self, view: View | Reshape) -> "Term":
        return Term(view, (self,), view.shape, self.dtype)

    def reshaped(self, *shape: int) -> "Term":
        return self if shape == self.shape else self.viewed(Reshape(shape))

    def permuted(self, *order: int) -> "Term":
        return self.viewed(View.permuting(self.shape, order))

    def narrowed(self, axis: int, start: int, length: int) -> "Term":
        is_whole = length == self.shape[axis]
        return self if is_whole else self.viewed(View.narrowing(self.shape, axis, start, length))


Operand = Term | float


def mapped(function: str, *operands: Operand) -> Term:
    terms = [x if isinstance(x, Term) else Term(Number(float(x)), (), ()) for x in operands]
    rank = max(len(term.shape) for term in terms)
    padded = [(1,) * (rank - len(term.shape)) + term.shape for term in terms]
    return Term(Elementwise(function), tuple(terms), tuple(map(max, zip(*padded, strict=True))))


def affine(x: Term, weight: Term | None, bias: Term | None) -> Term:
    x = x if weight is None else mapped("mul", x, weight)
    return x if bias is None else mapped("add", x, bias)


def by_channel(vector: Term | None, x: Term) -> Term | None:
    return vector and vector.reshaped(math.prod(vector.shape), *[1] * (len(x.shape) - 2))
