"""`torch.ops.sparsify.group`: several nodes as one fused kernel, or else one layer at a time."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsify.errors import SparsifyWarning
from sparsify.exporting.packing import packed
from sparsify.exporting.registering import register_over_lists
from sparsify.exporting.released import layer_ops
from sparsify.exporting.released.group_description import Description, read_description, size_of
from sparsify.exporting.released.group_packing import pack_group
from sparsify.exporting.strides import OutputStrides
from sparsify.ir.layer import tf32_allowed
from sparsify.ir.ops import Conv, Pointwise, Pooling
from sparsify.ir.regions import OnTensors, ShapeMismatch
from sparsify.kernels.contract import Plan
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.max_pool import max_pool
from sparsify.runtime.layers import nearest
from sparsify.support import private
from sparsify.support.modes import working_on
from sparsify.support.spilling import spill

IMAGES, _ROWS = OutputStrides(NHWC.order), OutputStrides()
_MOST_ROUTES = 64


class _Route(NamedTuple):
    plan: Plan | None
    tf32_flags: frozenset[bool]


class _Packed:
    def __init__(
        self, description: Description, constants: list[Tensor], device: torch.device
    ) -> None:
        self.problems: list[str] = []
        self._description, self._device = description, device
        self._plans = pack_group(description, constants, device, self.problems)
        self._routes: dict[Any, _Route] = {}
        spill(constants)

    def plan_for(self, inputs: Sequence[Tensor]) -> Plan | None:
        key = tuple([(x.shape, x.dtype, x.device) for x in inputs])
        if (route := self._routes.get(key)) is None:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            route = self._routes[key] = self._route(inputs)
        return route.plan if all(map(tf32_allowed, route.tf32_flags)) else None

    def _route(self, inputs: Sequence[Tensor]) -> _Route:
        _result_shapes(self._description, inputs)
        operands = zip(inputs, self._description.region.inputs, strict=True)
        plan = None
        if all(len(x) and (x.dtype, x.device) == (o.dtype, self._device) for x, o in operands):
            plan = self._plans[nearest(self._plans, size_of(inputs[0].shape))]
        layers = plan.region.layers if plan else ()
        return _Route(plan, frozenset(layer.is_linear for layer in layers if layer.allow_tf32))


@functools.lru_cache(maxsize=1024)
def _packed_without_weights(text: str, device: torch.device) -> _Packed:
    with working_on(device):
        return _Packed(read_description(text), [], device)


def _real(inputs: list[Tensor], constants: list[Tensor], text: str) -> list[Tensor]:
    description = read_description(text)
    if not inputs:
        raise _misfit(description, inputs)
    device = inputs[0].device
    if torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):  # the weights' dtype is settled
            return _real(inputs, constants, text)
    if constants:
        ready = packed(text, constants, lambda own: _Packed(description, own, own[0].device))
    else:
        ready = _packed_without_weights(text, device)
    if problems := ready.problems:
        ready.problems = []
        message = f"a fused kernel of {layer_ops.SUBJECT} gives way to its layers: {problems[0]}"
        warnings.warn(message, SparsifyWarning, stacklevel=1)
    if plan := ready.plan_for(inputs):
        results = plan.kernel.run(plan.packed, _as_images(description, inputs))
    else:
        results = _unfused(description, inputs, constants, layer_ops.run_layer)
    if description.ranks.gives_rows:
        return [_ROWS.keep(result.flatten(1)) for result in results]
    return [IMAGES.keep(result) for result in results]


def _fake(inputs: list[Tensor], constants: list[Tensor], text: str) -> list[Tensor]:
    description = read_description(text)
    shapes = _result_shapes(description, inputs)
    like = inputs[0].new_empty(0, dtype=description.region.out_dtype)
    return [(_ROWS if len(shape) == 2 else IMAGES).empty(shape, like) for shape in shapes]


def _plain(inputs: list[Tensor], constants: list[Tensor], text: str) -> list[Tensor]:
    description = read_description(text)
    results = _unfused(description, inputs, constants, layer_ops.plain_layer)
    return [x.flatten(1) for x in results] if description.ranks.gives_rows else results


def _unfused(
    description: Description,
    inputs: list[Tensor],
    constants: list[Tensor],
    run_layer: Callable[..., Tensor],
) -> list[Tensor]:
    semantics, region = _ByLayer(description, constants, run_layer), description.region
    results = semantics.evaluate(region.outputs, _as_images(description, inputs))
    return [result.to(region.out_dtype) for result in results]


class _ByLayer(OnTensors):
    def __init__(
        self, description: Description, constants: list[Tensor], run_layer: Callable[..., Tensor]
    ) -> None:
        weights, vectors = description.split(constants)
        super().__init__(vectors)
        self._held = [(*weights[role], None, text) for role, text in description.layers.items()]
        self._run_layer = run_layer

    def conv(self, op: Conv, x: Tensor, residual: Tensor | None) -> Tensor:
        if not op.layer.is_linear:
            return self._run_layer(x, residual, *self._held[op.number])
        rows = None if residual is None else residual.flatten(1)
        return self._run_layer(x.flatten(1), rows, *self._held[op.number])[:, :, None, None]

    def pointwise(self, op: Pointwise, x: Tensor, addend: Tensor | None) -> Tensor:
        if op.epilogue.steps:  # a folded norm's vectors may not fit a narrow dtype
            x = x.to(torch.promote_types(op.epilogue.dtype, torch.float32))
        return super().pointwise(op, x, addend).to(op.epilogue.dtype)

    def pooling(self, op: Pooling, x: Tensor) -> Tensor:
        return op.pool(x) if op.pool.is_average or not len(x) else max_pool(x, op.pool.window)


def _as_images(description: Description, inputs: list[Tensor]) -> list[Tensor]:
    return [x[:, :, None, None] for x in inputs] if description.ranks.takes_rows else inputs


def _result_shapes(description: Description, inputs: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    try:
        shapes = description.result_shapes([x.shape for x in inputs])
    except ShapeMismatch:
        raise _misfit(description, inputs) from None
    for x in inputs[1:]:
        is_equal = x.shape[0] == inputs[0].shape[0]
        if is_equal is False:
            raise _misfit(description, inputs)
        if is_equal is not True:
            private.check(is_equal)
    return shapes


def _misfit(description: Description, inputs: Sequence[Tensor]) -> RuntimeError:
    rank = 2 if description.ranks.takes_rows else 4
    wanted = [operand.shape[:rank] for operand in description.region.inputs]
    found = [tuple(x.shape) for x in inputs]
    return RuntimeError(f"this sparsify::group takes shapes like {wanted}, got {found}")


group = register_over_lists("group", _real, _fake, _plain)
