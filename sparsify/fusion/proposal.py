"""Some nodes of a graph, and how to describe them to a fused kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.ir.layer import Layer, Target
from sparsify.ir.quantisation import Quantisation
from sparsify.ir.regions import Constants, Region, Shape, ShapeMismatch, TensorType
from sparsify.kernels.contract import Choice, Plan
from sparsify.passes.nodes import layer_of
from sparsify.runtime.groups import Ranks
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import operation
from sparsify.runtime.part import TracedPart
from sparsify.runtime.partition import extract
from sparsify.runtime.program import FlowStep, FusedStep

Operands = tuple[TensorType, ...]


@dataclass(frozen=True, eq=False)
class Proposal:
    part: TracedPart
    nodes: frozenset[fx.Node]
    inputs: tuple[fx.Node, ...]  # as the region takes them
    outputs: tuple[fx.Node, ...]
    layers: tuple[FusedLayer, ...]  # as the region lists them
    # From the inputs and the results' dtype: the region and its vectors. May raise `ShapeMismatch`.
    # A `Flow` has none, since it is described from a run of its nodes.
    build: Callable[[Operands, torch.dtype], tuple[Region, Tensor | None]] | None
    ranks: Ranks = field(default_factory=Ranks)
    free: tuple[int, ...] = ()  # of a `Flow`'s outputs, those that may have any strides

    @property
    def is_closed(self) -> bool:
        """Nothing outside reads a value that the kernel would not make, or feeds on its own."""
        inner = self.nodes - set(self.outputs)
        is_hidden = all(user in self.nodes for node in inner for user in node.users)
        return is_hidden and self.nodes.isdisjoint(self.inputs)

    @property
    def arguments(self) -> list[fx.Node]:
        """The inputs, and then all else that the nodes read."""
        read = dict.fromkeys(value for node in sorted(self.nodes) for value in node.all_input_nodes)
        known = self.nodes | set(self.inputs)
        return [*self.inputs, *(n for n in read if n not in known and n.op != "get_attr")]

    def body(self) -> fx.GraphModule:
        return extract(self.part, sorted(self.nodes), self.arguments, self.outputs)

    def autocasting(self) -> torch.autocast:
        dtype = self.part.convention.autocast if self.part.convention else None
        return torch.autocast(self.part.device.type, dtype, dtype is not None, cache_enabled=False)

    def as_step(self, plan: Plan) -> FusedStep:
        return FusedStep(self.nodes, tuple(self.arguments), self.outputs, self.ranks, plan)

    def as_flow(self, choice: Choice) -> FlowStep:
        return FlowStep(self.nodes, self.inputs, self.outputs, choice, self.free)

    def describe(self, operands: Operands, dtype: torch.dtype) -> tuple[Region, Constants]:
        """Or raises `ShapeMismatch`."""
        if len(operands) != len(self.inputs) or any(len(o.shape) != 4 for o in operands):
            raise ShapeMismatch
        assert self.build is not None
        region, vectors = self.build(operands, dtype)
        region.output_shapes(*(operand.shape for operand in operands))
        if region.out_dtype != dtype:
            raise ShapeMismatch
        weights = [(layer.weight, layer.bias) for layer in self.layers]
        scales = [torch.empty(0) if k.scales is None else k.scales for k in self.layers]
        has_scales = any(layer.formats for layer in self.layers)
        return region, Constants(weights, vectors, scales=scales if has_scales else ())


def layer_at(part: TracedPart, node: Any, form: str | None = None) -> FusedLayer | None:
    """The layer that `node` calls, if a fused kernel could take it."""
    layer = layer_of(part, node)
    forms = ("conv2d", "linear") if form is None else (form,)
    if isinstance(layer, FusedLayer) and layer.form in forms and layer.border is None:
        return layer
    return None


def sole_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def rounding_of(node: fx.Node) -> fx.Node | None:
    """Its one reader, if that rounds it to 8 bits."""
    reader = sole_user(node)
    return reader if reader and operation(reader) == "quantise" else None


def read_rounding(node: fx.Node) -> Quantisation:
    fields: Any = node.args[1:]
    return Quantisation(*fields)


def operands_of(node: fx.Node) -> tuple[fx.Node, ...]:
    """A layer's input and residual."""
    return tuple(value for value in node.args if isinstance(value, fx.Node))


def described(layer: FusedLayer, shape: Shape) -> Layer:
    digest = next((plan.layer.mask_digest for plan in layer.plans.values()), "")
    return layer.describe((shape[0], shape[2], shape[3]), digest)


def target_of(part: TracedPart) -> Target:
    return Target.of(part.device)


def require_one_dtype(operands: Sequence[TensorType], layers: Sequence[FusedLayer]) -> None:
    """And a floating one."""
    dtypes = {operand.dtype for operand in operands} | {layer.dtype for layer in layers}
    if len(dtypes) > 1 or not all(dtype.is_floating_point for dtype in dtypes):
        raise ShapeMismatch


def require_dtypes(operands: Sequence[TensorType], dtypes: Sequence[torch.dtype]) -> None:
    if [operand.dtype for operand in operands] != list(dtypes):
        raise ShapeMismatch
