"""Where the source model leaves channels-last because a tensor has one channel or one pixel.

Such a tensor is contiguous in both layouts. Only its strides tell torch which is meant, and some
operations do not hand them on. Which ones depends on the device and the version, so they are tried.
"""

import bisect
import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.passes.context import Context
from sparsify.passes.nodes import constant, evaluate, example, layer_of, run_node
from sparsify.runtime.functions import is_channels_last, strided_as
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import ELEMENTWISE, JOINS, POOLING, operation
from sparsify.runtime.part import TracedPart

# Keys in a node's meta. A layer inherits them from what it absorbs.
NEVER_LAST = "never_last"
NEEDS_PIXELS = "needs_pixels"  # it is channels-last only if it has more than one
TRIED = "tried"  # its layout is known only from trying it, and that worked
_POINTWISE = ELEMENTWISE | {"batch_norm", "prelu", "max", "min"}
_RESIZING = POOLING | {"interpolate", "pad", "mean"}
_CONVOLUTIONS = frozenset(("conv2d", "conv_transpose2d"))
_SHUFFLES = frozenset(("pixel_shuffle", "pixel_unshuffle"))
# Whether these keep channels-last at all depends on the device.
_ALWAYS_TRIED = _SHUFFLES | {"group_norm", "instance_norm", "channel_shuffle"}
_LARGEST_SIDE = 1024  # what has one pixel even then is taken for a global pool's


def mark_ambiguous_layouts(part: TracedPart, context: Context) -> None:
    for node in part.graph.nodes:
        name, out = operation(node), example(node)
        if out is None or out.dim() != 4 or not out.numel():
            continue
        operands = (x for x in map(example, node.all_input_nodes[:1]) if x is not None)
        is_thin = node.meta[NEEDS_PIXELS] = out.shape[1] == 1
        if name in _ALWAYS_TRIED:
            stays = _stays_last(part, node, context, None if name in _SHUFFLES else (2, 2))
            node.meta |= {} if stays is None else {NEVER_LAST: not stays, TRIED: True}
            if name not in _SHUFFLES and _stays_last(part, node, context, (1, 1)) is False:
                node.meta[NEEDS_PIXELS] = True
        elif name in _POINTWISE:
            if _stays_last(part, node, context, (2, 2) if is_thin else (1, 1)) is False:
                node.meta[NEVER_LAST if is_thin else NEEDS_PIXELS] = True
        elif name in _RESIZING | JOINS | _CONVOLUTIONS and any(
            map(_is_ambiguous, (out, *operands))
        ):
            node.meta[NEVER_LAST] = _stays_last(part, node, context, None) is False


def _is_ambiguous(x: Tensor) -> bool:
    return x.dim() == 4 and (x.shape[1] == 1 or x.shape[2:] == (1, 1))


def _is_point(x: Tensor) -> bool:
    """One pixel of one channel, which has the same strides in both layouts."""
    return x.shape[1:].numel() == 1


def _stays_last(
    part: TracedPart, node: fx.Node, context: Context, size: tuple[int, int] | None
) -> bool | None:
    """None if it cannot be tried by itself."""

    def operand(value: fx.Node) -> Tensor:
        held, like = constant(part, value), example(value)
        if held is not None and (size is None or held.shape[-2:].numel() == 1 or held.dim() == 1):
            return held.clone()
        if like is None or like.dim() != 4 or not like.numel():
            raise LookupError
        shape = (2, like.shape[1], *(size or ((2, 2) if _is_point(like) else like.shape[2:])))
        return strided_as(torch.ones(shape, dtype=like.dtype, device=context.device), True)

    with contextlib.suppress(LookupError, RuntimeError, ValueError):
        result = run_node(node, operand)
        return is_channels_last(result) or _is_point(result)
    return None


def changes_size(part: TracedPart, node: fx.Node) -> bool:
    if isinstance(layer := layer_of(part, node), FusedLayer):
        return layer.geometry.output_size(_LARGEST_SIDE, _LARGEST_SIDE) != (_LARGEST_SIDE,) * 2
    return operation(node) in _RESIZING | _SHUFFLES | {"interleave", "pad_beyond"}


def least_size(part: TracedPart, path: tuple[fx.Node, ...]) -> tuple[int, int] | None:
    """The height, and the width, from which an image keeps more than one pixel along `path`.

    None if it never does.
    """

    @functools.cache
    def size_after(side: int) -> tuple[int, ...]:
        size: tuple[int, ...] = (side, side)
        for node in path:
            size = _size_after(part, node, size)
        return size

    def least(axis: int) -> int | None:
        sides = (2**power for power in range(_LARGEST_SIDE.bit_length()))
        enough = next((side for side in sides if size_after(side)[axis] > 1), None)
        return enough and bisect.bisect(range(enough), 1, 1, key=lambda s: size_after(s)[axis])

    height, width = least(0), least(1)
    return (height or 2**31, width or 2**31) if height or width else None


def _size_after(part: TracedPart, node: fx.Node, size: tuple[int, ...]) -> tuple[int, ...]:
    if isinstance(layer := layer_of(part, node), FusedLayer):
        return layer.geometry.output_size(*size)
    name, given = operation(node), list[Any]((*node.args[1:], *node.kwargs.values()))
    if name in _SHUFFLES:
        return tuple(s * given[-1] if name == "pixel_shuffle" else s // given[-1] for s in size)
    if name == "interleave" and len(node.all_input_nodes) == 1:
        stride, crop = given
        stride, crop = (1, *stride)[-2:], (0, 0, *crop)[-4:]
        return tuple(s * stride[i] - sum(crop[2 * i : 2 * i + 2]) for i, s in enumerate(size))
    if name == "pad_beyond":
        x = torch.empty((1, 1, *size), device="meta")
        return evaluate(node, {node.all_input_nodes[0]: x}, [node]).shape[2:] if min(size) else size
    if len(node.all_input_nodes) > 1:  # resized to another tensor's size
        return (_LARGEST_SIDE, _LARGEST_SIDE)
    try:
        return run_node(node, lambda _: torch.zeros(1, 1, *size, device="cpu")).shape[2:]
    except (RuntimeError, ValueError):  # too small for the window
        return (0, 0)
