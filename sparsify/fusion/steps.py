"""Reads the elementwise nodes that follow a value as the steps of an epilogue."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.fusion.proposal import sole_user
from sparsify.ir.epilogues import Pool, Step, Window
from sparsify.ir.quantisation import Quantisation
from sparsify.passes.fold_norms import batch_norm_affine
from sparsify.passes.fuse_epilogues import as_activation
from sparsify.passes.nodes import arguments, constant, integers
from sparsify.runtime.operations import is_in_place, operation
from sparsify.runtime.part import TracedPart

_MOST_LINKS = 8
_ONE = torch.ones(1, dtype=torch.float64, device="cpu")

Steps = tuple[tuple[Step, Tensor], ...]  # each with its vector, or one number for all channels


@dataclass(frozen=True)
class Addend:
    """A value, and the `nodes` that only dequantise or scale it for one sum."""

    value: fx.Node
    factors: Tensor = _ONE
    nodes: tuple[fx.Node, ...] = ()

    def quantisation(self, dtype: torch.dtype) -> Quantisation | None:
        """Given the value's dtype."""
        args: Any = self.nodes[0].args if self.nodes else ()
        is_bytes = bool(self.nodes) and operation(self.nodes[0]) == "dequantise"
        return Quantisation(args[1], args[2], dtype) if is_bytes else None


@dataclass(frozen=True)
class Link:
    """A node of the chain."""

    node: fx.Node
    steps: Steps
    addend: Addend | None = None


def follow(part: TracedPart, value: fx.Node, rank: int, may_add: bool = True) -> list[Link]:
    links: list[Link] = []
    while len(links) < _MOST_LINKS and (reader := sole_user(value)):
        link = read_link(part, value, reader, rank)
        if link is None or (link.addend and not may_add):
            break
        links.append(link)
        value, may_add = reader, may_add and link.addend is None
    return links


def read_link(part: TracedPart, value: fx.Node, node: fx.Node, rank: int) -> Link | None:
    name, is_first = operation(node), node.args[:1] == (value,)
    if name in ("add", "sub") and (is_first or not is_in_place(node)):
        return _sum(part, value, node, rank)
    steps = _steps(part, value, node, rank) if is_first or not is_in_place(node) else None
    return None if not steps else Link(node, steps)


def _steps(part: TracedPart, value: fx.Node, node: fx.Node, rank: int) -> Steps | None:
    name, is_first = operation(node), node.args[:1] == (value,)
    if activation := as_activation(node):
        return ((Step("activation", activation), _ONE),)
    if name == "neg":
        return ((Step("scale"), -_ONE),)
    is_norm = name == "batch_norm" and is_first
    if is_norm and (affine := batch_norm_affine(part, node)):
        return (Step("scale"), affine[0]), (Step("shift"), affine[1])
    if name in ("clamp", "clip", "clamp_min", "clamp_max") and is_first:
        bounds = ("max",) if name == "clamp_max" else ("min", "max")
        call = arguments(node, input=None, **dict.fromkeys(bounds))
        given = [bound for bound in bounds if call and call[bound] is not None]
        vectors: list[Any] = [per_channel(part, call[bound], rank) for bound in given if call]
        kinds = [Step("maximum" if bound == "min" else "minimum") for bound in given]
        return None if any(v is None for v in vectors) else tuple(zip(kinds, vectors, strict=True))
    if len(node.args) != 2 or node.kwargs:
        return None
    other = node.args[1 if is_first else 0]
    if name == "prelu" and is_first and (slopes := constant(part, other)) is not None:
        return ((Step("slope"), _as_vector(slopes)),)
    if (vector := per_channel(part, other, rank)) is None:
        return None
    if name in ("div", "truediv", "true_divide") and is_first:
        return ((Step("scale"), 1 / vector),)
    # With a number, `max` and `min` would reduce that axis.
    is_bound = name in ("maximum", "minimum") or isinstance(other, fx.Node)
    kind = {"max": "maximum", "min": "minimum", "mul": "scale"}.get(name, name)
    if kind == "scale" or (is_bound and kind in ("maximum", "minimum")):
        return ((Step(kind), vector),)
    return None


def _sum(part: TracedPart, value: fx.Node, node: fx.Node, rank: int) -> Link | None:
    call = arguments(node, input=None, other=None, alpha=1)
    if call is None or len(node.args) > 2 or type(call["alpha"]) not in (int, float):
        return None
    weights = [1.0, call["alpha"] * (-1.0 if operation(node) == "sub" else 1.0)]
    is_first = call["input"] is value
    other = call["other" if is_first else "input"]
    own, theirs = weights if is_first else weights[::-1]
    scale: Steps = () if own == 1 else ((Step("scale"), own * _ONE),)
    if (vector := per_channel(part, other, rank)) is not None:
        return Link(node, (*scale, (Step("shift"), theirs * vector)))
    if not isinstance(other, fx.Node) or other is value or other.op == "get_attr":
        return None
    addend = read_addend(part, other, rank)
    return Link(node, (*scale, (Step("add"), theirs * addend.factors)), addend)


def read_addend(part: TracedPart, node: fx.Node, rank: int) -> Addend:
    addend = Addend(node)
    if operation(node) == "mul" and not is_in_place(node) and sole_user(node):
        for value in node.all_input_nodes:
            if value.op != "get_attr" and (steps := _steps(part, value, node, rank)):
                addend = Addend(value, steps[0][1], (node,))
                break
    if operation(last := addend.value) == "dequantise" and sole_user(last):
        return Addend(last.all_input_nodes[0], addend.factors, (last, *addend.nodes))
    return addend


def per_channel(part: TracedPart, value: Any, rank: int) -> Tensor | None:
    """A number, or a constant that varies only along the channels, as a float64 vector."""
    if type(value) in (int, float):
        return value * _ONE
    tensor = constant(part, value)
    if tensor is None or tensor.dim() > rank or tensor.is_complex():
        return None
    channels = ((1,) * (rank - tensor.dim()) + tensor.shape)[1]
    return _as_vector(tensor) if tensor.numel() == channels else None


def _as_vector(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double().flatten()


def read_pool(node: fx.Node) -> Pool | None:
    if operation(node) == "max_pool":
        fields: Any = node.args[1:]
        return Pool(Window(*fields))
    options = {"padding": 0, "ceil_mode": False, "count_include_pad": True}
    call = arguments(node, input=None, kernel_size=0, stride=0, **options, divisor_override=None)
    if operation(node) != "avg_pool2d" or call is None:
        return None
    size, stride = (
        integers(call[name] or call["kernel_size"], 2) for name in ("kernel_size", "stride")
    )
    is_plain = integers(call["padding"], 2) == (0, 0) and call["ceil_mode"] is False
    if size is None or stride is None or not is_plain or call["divisor_override"] is not None:
        return None
    return Pool(Window(size, stride, (0, 0), (1, 1), False), is_average=True)
