"""A compiled graph as one that `torch.export` can follow: each kernel becomes its op."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsify.exporting import ops
from sparsify.exporting.group_op import IMAGES
from sparsify.exporting.groups import ExportedGroup, described_groups
from sparsify.exporting.strides import OutputStrides
from sparsify.fusion.proposal import Proposal
from sparsify.fusion.schedule import in_order
from sparsify.kernels.cpu.layout import ChannelMajor, padded_strides
from sparsify.kernels.layouts import NCHW, NHWC
from sparsify.runtime import functions
from sparsify.runtime.layers import FusedLayer, PlainConvolution
from sparsify.runtime.operations import is_shape_query
from sparsify.runtime.part import TracedPart
from sparsify.runtime.python_part import PythonPart
from sparsify.support import private

_CACHE_LINE = padded_strides((1, 1, 1, 1))[1]


class ExportedLayer(nn.Module):
    """Holds the logical weights, so that they are the program's state."""

    def __init__(self, layer: FusedLayer, promise: OutputStrides) -> None:
        super().__init__()
        self.description, self.form, self.promise = (
            ops.write_description(layer),
            layer.form,
            promise,
        )
        for name in ("weight", "bias", "border"):
            self.register_buffer(name, _own(getattr(layer, name)))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        order, alignment = self.promise
        if self.form == "linear" or (residual is not None and residual.dim() > x.dim()):
            order, alignment = (), 0
        elif self.form == "conv1d" or x.dim() != 4:
            axes = ((0, 1, 2, 3) if self.form == "conv2d" else (0, 1, 3))[-x.dim() :]
            order, alignment = [axes.index(axis) for axis in order if axis in axes], 0
        weights = self.weight, self.bias, self.border
        return ops.layer(x, residual, *weights, self.description, order, alignment)  # type: ignore[no-any-return]


def lower(
    part: TracedPart, python_model: nn.Module | None, size: tuple[int, int]
) -> fx.GraphModule:
    """Shares no tensor with `part`. Its Python parts are those of `python_model`.

    Its groups are those of the schedule for inputs of `size`.
    """
    graph = fx.Graph()
    held: dict[str, Any] = {}
    values: dict[fx.Node, fx.Node] = {}
    promises: dict[fx.Node, OutputStrides] = {}

    def copied(node: fx.Node, graph: fx.Graph, find: Callable[[fx.Node], fx.Node]) -> fx.Node:
        new = graph.node_copy(node, find)
        new.meta = {}
        if node.op in ("get_attr", "call_module"):
            name = str(node.target)
            original = getattr(part, name)
            if isinstance(original, FusedLayer):
                promises[node] = _promise(part, node, _natural_promise(original))
                held[name] = ExportedLayer(original, promises[node])
            elif name not in held:
                held[name] = _stand_in(original, python_model)
        elif node.target is functions.max_pool and node.args[0] in promises:
            kept = promises[node.all_input_nodes[0]]  # it keeps the layout
            promises[node] = _promise(part, node, kept)
            new.target, new.kwargs = _max_pool, {**new.kwargs, "promise": tuple(promises[node])}
        elif node.op == "call_function":
            new.target = _TRACEABLE.get(node.target, node.target)
        return new

    def apart(proposal: Proposal) -> Callable[..., Any]:
        inner = fx.Graph()
        own = {node: inner.placeholder(f"input_{i}") for i, node in enumerate(proposal.arguments)}

        def find(node: fx.Node) -> fx.Node:
            return copied(node, inner, find) if node.op == "get_attr" else own[node]

        for node in sorted(proposal.nodes):
            own[node] = copied(node, inner, find)
        inner.output(tuple(own[node] for node in proposal.outputs))
        return fx.GraphModule(held, inner).forward

    groups, fused_layers = described_groups(part, size), dict[str, nn.Module]()
    names = {module: str(node.target) for node, module in part.layers()}
    members = {node for proposal in groups for node in proposal.nodes}
    inputs = {node for proposal in groups for node in proposal.inputs}
    for unit in in_order(part.graph, groups):
        if isinstance(unit, fx.Node):
            # A constant that only groups read lives on in their vectors.
            is_absorbed = unit.op == "get_attr" and unit.users.keys() <= members
            if unit in inputs or not (is_absorbed and unit.users):
                values[unit] = copied(unit, graph, values.__getitem__)
            continue
        unfused, name = apart(unit), f"_group_{min(unit.nodes).name}"
        layers = {names[layer]: held[names[layer]] for layer in unit.layers}
        held[name] = ExportedGroup(*groups[unit], list(layers.values()), unfused)
        fused_layers |= layers
        call = graph.call_module(name, tuple(values[node] for node in unit.arguments))
        for position, node in enumerate(unit.outputs):
            values[node] = graph.call_function(operator.getitem, (call, position))
            promises[node] = IMAGES
    lowered = fx.GraphModule(held, graph)
    for name, layer in fused_layers.items():
        lowered.add_submodule(name, layer)
    return lowered


def _stand_in(original: Any, python_model: nn.Module | None) -> Any:
    if isinstance(original, PythonPart):
        assert python_model is not None
        module = python_model.get_submodule(original.path)
        return PythonPart(original.path, module, original.arguments, original.result)
    if isinstance(original, PlainConvolution):
        plain = PlainConvolution(original.name, original.form, original.dtype, original.options)
        plain.set_weights(original.weight.clone(), _own(original.bias))
        return plain
    return original.detach().clone() if isinstance(original, Tensor) else copy.deepcopy(original)


def _own(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone(memory_format=torch.contiguous_format)


def _natural_promise(layer: FusedLayer) -> OutputStrides:
    """What the plan for the largest batch writes, since there a copy would cost most."""
    if not layer.plans:
        return OutputStrides(NHWC.order)
    layout = layer.plans[max(layer.plans)].config.layout
    is_padded = isinstance(layout, ChannelMajor) and layer.dtype == torch.float32
    return OutputStrides(layout.order, _CACHE_LINE if is_padded else 0)


def _promise(part: TracedPart, node: fx.Node, natural: OutputStrides) -> OutputStrides:
    """torch's operations would constrain the batch to reason about strides that hold it."""

    def takes_any_strides(user: fx.Node) -> bool:
        is_layer = isinstance(part._modules.get(str(user.target)), FusedLayer)
        is_layer &= user.op == "call_module"
        return is_layer or user.target is functions.max_pool or is_shape_query(user)

    if natural.order[0] == 0 or all(map(takes_any_strides, node.users)):
        return natural
    return OutputStrides(NCHW.order)


def _max_pool(x: Tensor, *window: Any, promise: Any = None) -> Tensor:
    if x.dim() != 4:
        return nn.functional.max_pool2d(x, *window)
    if promise is None:
        promise = OutputStrides((NHWC if _is_channels_last(x) else NCHW).order)
    return ops.max_pool(x, *window, *promise)  # type: ignore[no-any-return]


def _is_channels_last(x: Tensor) -> bool:
    """Settled by the example, as torch.export settles every question about strides."""
    shape, strides = ([_hint(n) for n in numbers] for numbers in (x.shape, x.stride()))
    with private.without_dispatch_modes():
        return functions.is_channels_last(torch.empty_strided(shape, strides, device="meta"))


def _reaches(x: Tensor, height: int, width: int) -> bool:
    return _hint(x.shape[-2]) >= height or _hint(x.shape[-1]) >= width


def _hint(size: Any) -> int:
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return 2 if hint is None else int(hint)


def _restore(x: Tensor, channels_last: list[bool], dtype: torch.dtype | None) -> Tensor:
    if x.dim() == 3 and all(channels_last):
        return _restore(x.unsqueeze(0), channels_last, dtype).squeeze(0)
    is_last = x.dim() == 4 and all(channels_last)
    layout = torch.channels_last if is_last else torch.contiguous_format
    # As an op, it stays in the program even where the example needs no copy.
    x = x if dtype is None else x.to(dtype)
    return torch.ops.aten.contiguous.default(x, memory_format=layout)  # type: ignore[no-any-return]


def _assume(condition: Any, expected: bool, place: str) -> None:
    """Asserted in the program itself: tracing takes for granted that no batch is 0 or 1."""
    if isinstance(condition, torch.SymInt | torch.SymFloat):
        condition = condition != 0
    if isinstance(condition, Tensor):
        private.assert_async(condition.bool() == expected, _FAILED.format(place))
    elif isinstance(condition, torch.SymBool):
        holds: Any = condition if expected else torch.sym_not(condition)
        if not holds.node.hint and holds.node.hint is not None:
            functions.assume(not expected, expected, place)
        private.assert_scalar(holds, _FAILED.format(place))
    else:
        functions.assume(condition, expected, place)


def _length(value: Any) -> Any:
    """`len` must return a plain int, which would fix the batch."""
    return value.shape[0] if isinstance(value, Tensor) else len(value)


_FAILED = "the model checks or branches on a shape {}, and was exported for the other path"
_TRACEABLE: dict[Any, Any] = {
    functions.assume: _assume,
    functions.is_channels_last: _is_channels_last,
    functions.reaches: _reaches,
    functions.max_pool: _max_pool,
    functions.restore: _restore,
    len: _length,
}
