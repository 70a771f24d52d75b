"""On a CPU, plays each run of the engine's layers from a tape, with no Python between them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Window
from sparsify.kernels.cpu.convolution import Convolution
from sparsify.kernels.cpu.layout import is_readable
from sparsify.kernels.cpu.tape import Draft, Tape, Value
from sparsify.runtime.functions import max_pool
from sparsify.runtime.layers import FusedLayer, nearest
from sparsify.runtime.partition import with_runs

_MOST_TAPES = 32  # for each run


class Taped(nn.Module):
    """Plans a tape for shapes and strides that come a second time. `body` answers all else."""

    def __init__(self, body: fx.GraphModule) -> None:
        super().__init__()
        self.body = body
        self._runners: dict[Any, Callable[[Sequence[Tensor]], Any] | None] = {}

    def forward(self, *values: Any) -> Any:
        if not all(map(is_readable, values)):
            return self.body.forward(*values)
        key = tuple([(value.shape, value.stride()) for value in values])
        runner = self._runners.get(key) or self._consider(key, values)
        return runner(values)

    # Nobody can hook this module, and the host's time counts at small batches.
    __call__ = forward

    def _consider(self, key: Any, values: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Any]:
        if key not in self._runners:
            if len(self._runners) >= _MOST_TAPES:
                self._runners.clear()
            self._runners[key] = None
            return self._directly
        try:
            runner: Callable[[Sequence[Tensor]], Any] = _record(self.body, values)
        except (Refusal, RuntimeError):  # if it is an error, `body` raises it
            runner = self._directly
        self._runners[key] = runner
        return runner

    def _directly(self, values: Sequence[Tensor]) -> Any:
        return self.body.forward(*values)


def with_tapes(part: fx.GraphModule, batch: int) -> fx.GraphModule:
    """Shares the layers. Those that the engine runs at this batch size are played from tapes."""
    members: set[fx.Node] = set()
    for node in part.graph.nodes:
        is_pool = node.target is max_pool and node.args[0] in members
        is_layer = node.op == "call_module" and _is_engines(getattr(part, node.target), batch)
        if is_pool or (is_layer and all(value.op != "get_attr" for value in node.all_input_nodes)):
            members.add(node)
    return with_runs(part, members.__contains__, lambda run: len(run) > 1, Taped)


def _is_engines(layer: nn.Module, batch: int) -> bool:
    if not isinstance(layer, FusedLayer) or not layer.plans:
        return False
    if layer.border is not None and layer.has_residual:  # torch adds the two
        return False
    plan = layer.plans[nearest(layer.plans, (batch, 1, 1))]
    is_fp32 = layer.dtype is torch.float32 and layer.autocast is None
    return is_fp32 and isinstance(plan.packed, Convolution)


def _record(body: fx.GraphModule, inputs: Sequence[Tensor]) -> Tape:
    draft, given = Draft(), iter(inputs)
    values: dict[fx.Node, Any] = {}
    for node in body.graph.nodes:
        arguments: Any = fx.map_arg(node.args, values.__getitem__)
        if node.op == "placeholder":
            values[node] = draft.take(next(given))
        elif node.op == "call_module":
            values[node] = _record_layer(draft, getattr(body, node.target), *arguments)
        elif node.op == "call_function":
            values[node] = draft.max_pool(arguments[0], Window(*node.args[1:]))
    return Tape(draft, [values[node] for node in body.graph.output_node().all_input_nodes])


def _record_layer(
    draft: Draft, layer: FusedLayer, x: Value, residual: Value | None = None
) -> Value:
    route = layer.route(x.like)
    if route is None or not isinstance(route.plan.packed, Convolution):
        raise Refusal(f"another kernel runs {layer.name} at this size")
    if residual is not None and residual.like.shape != route.out_shape:
        raise Refusal(f"the residual of {layer.name} broadcasts")
    if layer.form == "linear" and x.like.dim() != 2:
        raise Refusal(f"the rows of {layer.name} may need a copy")

    def as_images(value: Value) -> Value:
        return value._replace(like=layer.as_images(value.like))

    plan, images, addend = route.plan, as_images(x), residual and as_images(residual)
    if (border_map := layer.border_maps.get(plan.layer.input_size)) is not None:
        is_whole = border_map.shape == plan.layer.output_shape
        if not is_whole or images.like.shape != plan.layer.input_shape:
            raise Refusal(f"{layer.name} has no border map of this size")
        addend = draft.keep(border_map)
    out = draft.convolve(plan.packed, images, addend)
    return out._replace(like=layer.from_images(out.like, x.like))
