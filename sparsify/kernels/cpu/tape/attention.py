"""Adds attention and products of two values to a draft. None leaves a call to torch."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparsify.ir.primitives import Input, Opaque, Shape
from sparsify.kernels.cpu import abi, host
from sparsify.kernels.cpu.tape.draft import Draft
from sparsify.kernels.cpu.tape.expressions import Lazy, order_of
from sparsify.kernels.cpu.tape.nests import Dimension, Nest, dimensions
from sparsify.kernels.cpu.tape.steps import Encoder, Looped
from sparsify.kernels.cpu.tape.values import Order, Value

_FEWEST_COLUMNS = 8  # with fewer, most lanes are idle
_MOST_TERMS = 1024  # a product is not blocked along its sums, so a strip must stay in cache
_LARGEST_MASK = 2**22  # elements of a mask that the tape makes for itself


def try_product(draft: Draft, op: Opaque, operands: Sequence[Lazy], shape: Shape) -> Value | None:
    if op.arguments is None or (lower := _LOWERINGS.get(op.name)) is None:
        return None
    args, kwargs = op.arguments

    def given(argument: Any) -> Any:
        return operands[argument.position] if isinstance(argument, Input) else argument

    args, kwargs = [draft, shape, *map(given, args)], {k: given(v) for k, v in kwargs.items()}
    try:
        inspect.signature(lower).bind(*args, **kwargs)
    except TypeError:
        return None
    return lower(*args, **kwargs)


def _attention(
    draft: Draft,
    shape: Shape,
    query: Lazy,
    key: Lazy,
    value: Lazy,
    attn_mask: Lazy | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value | None:
    (queries, depth), keys = query.shape[-2:], key.shape[-2]
    if dropout_p or enable_gqa or queries < _FEWEST_COLUMNS or not _are_floats(query, key, value):
        return None
    mask = attn_mask
    if is_causal or (mask and not _are_floats(mask)):
        if is_causal and (mask or queries * keys > _LARGEST_MASK):
            return None
        allowed = (
            mask.tensor()
            if isinstance(mask, Value)
            else torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril()
        )
        if allowed is None or allowed.dtype is not torch.bool or allowed.numel() > _LARGEST_MASK:
            return None
        mask = Value.of(torch.where(allowed, 0.0, -math.inf).float())
    scale = depth**-0.5 if scale is None else scale
    query = _by_columns(draft, query)
    others = [draft.simple(key), _flipped(draft.simple(value))]
    if mask:
        scores = draft.simple(mask).expanded((*[1] * (2 - len(mask.shape)), *mask.shape))
        others.append(_flipped(_by_columns(draft, scores).expanded((*shape[:-1], keys))))
    out = Value.new(shape, _order_like(query, len(shape)))
    _attend(draft, _flipped(out), _flipped(query), others, scale)
    return out


def _product(draft: Draft, shape: Shape, input: Lazy, other: Lazy) -> Value | None:
    """Vectors run along the rows of the one factor or the columns of the other."""
    if min(len(input.shape), len(other.shape)) < 2 or not _are_floats(input, other):
        return None
    if input.shape[-1] > _MOST_TERMS or max(shape[-2:]) < _FEWEST_COLUMNS:
        return None
    first, second = draft.simple(input), draft.simple(other)
    merits = [
        (size >= _FEWEST_COLUMNS, stride == 1, size)
        for size, stride in ((shape[-2], first.strides[-2]), (shape[-1], second.strides[-1]))
    ]
    if is_flipped := merits[1] > merits[0]:
        first, second, shape = _flipped(second), _flipped(first), (*shape[:-2], *shape[:-3:-1])
    first = _by_columns(draft, first)
    out = Value.new(shape, _order_like(first, len(shape)))
    _attend(draft, _flipped(out), _flipped(first), [_flipped(second)], 1)
    return _flipped(out) if is_flipped else out


_LOWERINGS: dict[str, Callable[..., Value | None]] = {
    "scaled_dot_product_attention": _attention,
    "matmul": _product,
    "bmm": _product,
    "mm": _product,
}


def _are_floats(*operands: Lazy) -> bool:
    return all(not isinstance(x, Value) or x.buffer.dtype is torch.float32 for x in operands)


def _flipped(x: Value) -> Value:
    rank = len(x.shape)
    return x.permuted((*range(rank - 2), rank - 1, rank - 2))


def _by_columns(draft: Draft, x: Lazy) -> Value:
    """Matrices whose columns lie side by side in memory."""
    if isinstance(x, Value) and x.is_simple and x.strides[-2] <= 1:
        return x
    if isinstance(x, Value) and (constant := x.tensor()) is not None:
        return Value.of(constant.mT.contiguous().mT)
    return draft.copy(x, _order_like(x, len(x.shape)))


def _order_like(x: Lazy, rank: int) -> Order:
    """With the matrices' columns contiguous, and else as `x` lies."""
    batch = range(rank - 2)
    within = [a for a in order_of(x).pixels if a in batch] if len(x.shape) == rank else []
    if not order_of(x).rows:
        within = []
    return Order((*(a for a in batch if a not in within), rank - 1), (*within, rank - 2))


def _attend(draft: Draft, out: Value, query: Value, others: list[Value], scale: float) -> None:
    """`out`, `query` and any mask have a column for each query. `others` are keys, values, mask."""
    batch = out.shape[:-2]
    values = [v.expanded((*batch, *v.shape[-2:])) for v in (out, query, *others)]
    outer = dimensions(values, range(len(batch)))
    assert outer is not None
    is_factor = [position in (2, 3) for position in range(len(values))]
    rows, columns = (
        Dimension(
            size, tuple(0 if f else v.strides[axis] for v, f in zip(values, is_factor, strict=True))
        )
        for size, axis in ((1, -2), (out.shape[-1], -1))
    )
    factors = values[2:4]

    def plan(loop: abi.Loop, encoder: Encoder) -> abi.Attention:
        keys, *rest = (abi.Factor(*v.shape[-2:], *encoder.strides(v)[-2:]) for v in factors)
        return abi.Attention(loop, keys, *rest or [abi.Factor()], len(values) > 4, scale)

    step = Looped(
        function="attend",
        out=values[0],
        operands=tuple(values[1:]),
        nest=Nest(outer, rows, columns, abi.QUERY_VECTORS * host.instruction_set().lanes, 1),
        plan=plan,
        work=max(1, sum(math.prod(v.shape[-2:]) for v in factors) // abi.LINE),
    )
    draft.add(step)
