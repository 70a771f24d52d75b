"""On a CPU, plays each run of nodes around the engine's layers from a tape, without Python."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from sparsify.errors import Refusal, is_out_of_memory, why_failed
from sparsify.ir.primitives import Dataflow, Opaque
from sparsify.kernels.cpu.convolution import Convolution
from sparsify.kernels.cpu.tape.lowering import EngineLayer, lower
from sparsify.kernels.cpu.tape.player import Tape
from sparsify.runtime.describing import Description, describe, is_describable, signature
from sparsify.runtime.layers import FusedLayer, nearest
from sparsify.runtime.operations import FRESH, is_in_place, operation
from sparsify.runtime.partition import with_runs
from sparsify.runtime.spellings import is_spelt
from sparsify.support.log import logger, warn_of_fault
from sparsify.support.modes import is_being_transformed

_MOST_TAPES = 32  # for each run
_TAPES_AT_ONCE = 8  # after these, a signature must come `_CALLS_FOR_A_TAPE` times to get one
_CALLS_FOR_A_TAPE = 8
_MOST_COUNTED = 256


class _Recording(NamedTuple):
    description: Description
    tape: Tape

    def __call__(self, *values: Any) -> Any:
        inputs = [value for value in values if type(value) is Tensor]
        return self.description.assemble(self.tape(inputs), inputs)


class Taped(nn.Module):
    """Has a tape for each common signature of its inputs. `body` answers all other calls."""

    def __init__(self, body: fx.GraphModule, may_split: bool = True) -> None:
        super().__init__()
        self.body = body
        self._may_split = may_split
        self._runners: dict[Any, Callable[..., Any]] = {}
        self._calls: dict[Any, int] = {}  # of signatures that have no runner yet

    def forward(self, *values: Any) -> Any:
        if (key := _key(values)) is None:
            return self.body.forward(*values)
        runner = self._runners.get(key)
        return runner(*values) if runner else self._consider(key, values)

    # Nobody can hook this module, and the host's time counts at small batches.
    __call__ = forward

    def profile(self, *values: Any) -> tuple[Any, list[tuple[list[fx.Node], float]]] | None:
        """The result, with each step's nodes and microseconds; None unless one tape plays."""
        if not isinstance(found := self._runners.get(_key(values)), _Recording):
            return None
        inputs = [value for value in values if type(value) is Tensor]
        results, times = found.tape.profile(inputs)
        nodes = {node.name: node for node in self.body.graph.nodes}
        steps = [([nodes[name] for name in names], time) for names, time in times]
        return found.description.assemble(results, inputs), steps

    @functools.cached_property
    def _in_pieces(self) -> Callable[..., Any]:
        """Leaves out the nodes that are likeliest to have kept the whole from being described."""
        if not self._may_split:
            return self.body.forward
        piece = functools.partial(Taped, may_split=False)
        is_worth_it = functools.partial(_has_engines_layer, batch=None)
        return with_runs(self.body, _is_surely_describable, is_worth_it, piece).forward

    def _consider(self, key: Any, values: Sequence[Any]) -> Any:
        calls = self._calls.pop(key, 0) + 1
        if len(self._runners) >= _TAPES_AT_ONCE and calls < _CALLS_FOR_A_TAPE:
            self._calls = {key: calls} | (self._calls if len(self._calls) < _MOST_COUNTED else {})
            return self.body.forward(*values)
        result, description = describe(self.body, values)
        if isinstance(description, Refusal):
            logger.debug("a run of nodes is not one tape, because %s", description)
            runner = self._in_pieces
        else:
            runner = _record(description, values) or self.body.forward  # type: ignore[assignment]
        self._runners = dict([*self._runners.items(), (key, runner)][-_MOST_TAPES:])
        if not isinstance(runner, _Recording):
            return result
        del result  # a tape rounds differently, and the first call should give what later ones do
        return runner(*values)


def with_tapes(part: fx.GraphModule, batch: int) -> fx.GraphModule:
    """Shares the layers. A run gets tapes if the engine runs one of them at this batch size."""
    is_worth_it = functools.partial(_has_engines_layer, batch=batch)
    return with_runs(part, is_describable, is_worth_it, Taped)


def _key(values: Sequence[Any]) -> Any:
    if torch.is_autocast_enabled("cpu") or is_being_transformed():
        return None
    found = signature(values)
    return None if found is None else (found, torch.get_num_threads())


def _is_surely_describable(node: fx.Node) -> bool:
    name = operation(node)
    is_plain = is_spelt(name) or name not in FRESH
    return is_describable(node) and is_plain and not is_in_place(node)


def _has_engines_layer(run: list[fx.Node], batch: int | None) -> bool:
    calls = (node for node in run if node.op == "call_module")
    layers = (getattr(node.graph.owning_module, str(node.target)) for node in calls)
    return len(run) > 1 and any(_is_engines(layer, batch) for layer in layers)


def _is_engines(layer: nn.Module | None, batch: int | None) -> bool:
    """At any size, if there is no `batch`."""
    if not isinstance(layer, FusedLayer) or not layer.plans:
        return False
    sizes = layer.plans if batch is None else [nearest(layer.plans, (batch, 1, 1))]
    is_native = layer.dtype in (torch.float32, torch.int8) and layer.autocast is None
    return is_native and any(isinstance(layer.plans[size].packed, Convolution) for size in sizes)


def _record(description: Description, values: Sequence[Any]) -> _Recording | None:
    inputs = [value for value in values if type(value) is Tensor]
    if not all(x.is_cpu for x in (*inputs, *description.constants)):
        return None
    try:
        with torch.no_grad():
            layers = dict(_engines_layers(description.flow))
            tape = lower(description.flow, description.constants, inputs, layers)
    except Refusal as refusal:
        logger.debug("a run of nodes has no tape, because %s", refusal)
        return None
    except Exception as error:
        if not is_out_of_memory(error):
            warn_of_fault(why_failed("planning a tape", error))
        return None
    return _Recording(description, tape)


def _engines_layers(flow: Dataflow) -> Iterator[tuple[int, EngineLayer]]:
    for index, step in enumerate(flow.steps):
        layer = step.op.module if isinstance(step.op, Opaque) else None
        if not (isinstance(layer, FusedLayer) and _is_engines(layer, None)):
            continue
        x, *residual = (torch.empty(flow.steps[i].shape, device="meta") for i in step.operands)
        route = layer.route(x)
        if route is None or not isinstance(route.plan.packed, Convolution):
            continue
        if all(addend.shape == route.out_shape for addend in residual):
            images = layer.as_images(x)
            shape = route.plan.packed.plan(images).out_shape
            border = layer.with_border(route.plan, images, None) if layer.border_maps else None
            yield index, EngineLayer(route.plan.packed, tuple(images.shape), shape, border)
