"""The module that stands in a program for nodes between the layers, which run as generated code."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from sparsify.errors import Fault, Refusal, is_out_of_memory, why_failed
from sparsify.ir.layer import Target
from sparsify.ir.primitives import Convolve, Dataflow, Quantise, Result
from sparsify.ir.quantisation import EIGHT_BITS
from sparsify.ir.regions import Constants, Flow, LayerFlow, TensorType
from sparsify.kernels.contract import Choice, Plan
from sparsify.runtime.describing import Description, describe, signature
from sparsify.runtime.joins import Slot
from sparsify.runtime.layers import FusedLayer
from sparsify.support.comparison import (
    FLIPS,
    ROUNDINGS_ALLOWED,
    rounding,
    steps_mismatch,
    tensor_mismatch,
)
from sparsify.support.log import logger, warn_of_fault
from sparsify.support.storages import same_tensor

_MOST_SIGNATURES = 64
_STEPS_OF_A_VALUE = 128


class Described(NamedTuple):
    description: Description
    region: Flow
    constants: Constants
    free: dict[int, int]  # for each output that may lie anywhere, its result


def made_up(arguments: Sequence[Any], device: torch.device) -> list[Any]:
    """With random numbers for each `TensorType`, and the same ones every time."""
    generator = torch.Generator(device).manual_seed(0)

    def tensor(kind: TensorType) -> Tensor:
        if not (kind.dtype.is_floating_point or kind.dtype in EIGHT_BITS):
            raise Refusal(f"generated kernels take floating or 8-bit values, got {kind.dtype}")
        strides = kind.strides or ()
        extent = 1 + sum((n - 1) * s for n, s in zip(kind.shape, strides, strict=True))
        memory = torch.empty(max(extent, 1), dtype=kind.dtype, device=device)
        if kind.dtype in EIGHT_BITS:
            memory.view(torch.uint8).random_(generator=generator)
        else:
            memory.normal_(generator=generator)
        return memory.as_strided(kind.shape, strides)

    return [tensor(x) if isinstance(x, TensorType) else x for x in arguments]


def flow_mismatch(flow: Dataflow, is_fused: bool, actual: Tensor, expected: Tensor) -> str | None:
    """For one result, on `made_up` inputs. Unfused, the nodes round after each step."""
    roundings = ROUNDINGS_ALLOWED * (1 if is_fused else math.isqrt(len(flow.steps)))
    tolerance = roundings * max(rounding(step.dtype) for step in flow.steps)
    scales = [s.op.quantisation.scale for s in flow.steps if isinstance(s.op, Quantise)]
    if computes_on_its_own_bytes(flow):  # of which some were rounded the other way
        tolerance += max(FLIPS, max(scales) / 4)
    if expected.dtype not in EIGHT_BITS:
        return tensor_mismatch(actual, expected, tolerance)
    steps = tolerance * max([_STEPS_OF_A_VALUE, *(1 / scale for scale in scales)])
    return steps_mismatch(actual, expected, int(10 * steps) + bool(scales), 0.3 + steps)


def computes_on_its_own_bytes(flow: Dataflow) -> bool:
    rounded: set[int] = set()
    for number, step in enumerate(flow.steps):
        if isinstance(step.op, Quantise) or not rounded.isdisjoint(step.operands):
            if step.dtype not in EIGHT_BITS:
                return True
            rounded.add(number)
    return False


def describe_flow(
    body: fx.GraphModule, arguments: Sequence[Any], free: Sequence[int], device: torch.device
) -> tuple[Described, list[Tensor]]:
    """Also the results that the nodes give for `made_up` arguments. Or raises `Refusal`.

    The outputs at `free` come in NHWC, if they are images that nothing else views.
    """
    values = made_up(arguments, device)
    returned, description = describe(body, values, may_skip_writes=True, opens_layers=True)
    if isinstance(description, Refusal):
        raise Refusal(str(description))
    flow, results = description.flow, list(description.flow.results)
    if any(constant.device != device for constant in description.constants):
        raise Refusal("a constant is on another device")
    placed = {}
    for position in free:
        if (k := description.sole_result(position)) is None:
            continue
        if len(shape := flow.steps[results[k].step].shape) == 4:
            _, channels, height, width = shape
            strides = (height * width * channels, 1, width * channels, channels)
            placed[position], results[k] = k, Result(results[k].step, strides)
    inputs = tuple(x for x in arguments if isinstance(x, TensorType))
    region = Flow(inputs, Target.of(device), replace(flow, results=tuple(results)))
    constants = Constants((), None, description.constants)
    if products := [step for step in flow.steps if isinstance(step.op, Convolve)]:
        (module,) = (child for child in body.children() if isinstance(child, FusedLayer))
        batch, _, height, width = flow.steps[products[0].operands[0]].shape
        layer = module.describe((batch, height, width))
        region = LayerFlow(inputs, region.target, region.flow, layer)
        constants = module.constants._replace(tensors=constants.tensors)
    return Described(description, region, constants, placed), description.results_in(returned)


class FlowGroup(nn.Module):
    """For each signature, describes `body`, generates its kernels, and checks them against it.

    `body` itself answers every call for which that cannot be done.
    """

    def __init__(
        self, choice: Choice, body: fx.GraphModule, free: Sequence[int], device: torch.device
    ) -> None:
        super().__init__()
        self.choice = choice
        self.unfused = body.forward
        self._body, self._free, self._device = [body], free, device
        self._known: dict[Any, tuple[Described, Plan] | None] = {}
        self._constants: list[Tensor] = []  # CUDA graphs read them, and outlive `_known`'s entries

    def forward(self, *values: Any, into: Sequence[Slot | None] = ()) -> Sequence[Any]:
        key = signature(values)
        if (entry := self._known.get(key)) is None and key is not None and key not in self._known:
            entry = self._learn(key, values)
        if entry is None:
            return self.unfused(*values)
        found, plan = entry
        inputs, flow = [x for x in values if isinstance(x, Tensor)], found.region.flow
        places: list[Tensor | None] = [None] * len(flow.results)
        for position, slot in enumerate(into):
            if slot is not None and (k := found.free.get(position)) is not None:
                step = flow.steps[flow.results[k].step]
                places[k] = slot(step.shape, step.dtype, inputs[0])
        return found.description.assemble(plan.kernel.run(plan.packed, inputs, places), inputs)

    def _learn(self, key: Any, values: Sequence[Any]) -> tuple[Described, Plan] | None:
        is_capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if is_capturing or {x.device for x in values if isinstance(x, Tensor)} != {self._device}:
            return None
        arguments = [
            TensorType(tuple(x.shape), x.dtype, None, x.stride()) if isinstance(x, Tensor) else x
            for x in values
        ]
        entry, found = None, None
        try:
            found, expected = describe_flow(self._body[0], arguments, self._free, self._device)
            entry = found, self._checked_plan(found, expected)
        except Exception as error:
            logger.debug("%s", sentence := why_failed(self.choice.kernel.name, error))
            if is_out_of_memory(error):
                return None
            # Without a description, the error is the nodes' own, and they will raise it again.
            if found is not None and not isinstance(error, Refusal):
                warn_of_fault(sentence)
        if len(self._known) >= _MOST_SIGNATURES:
            self._known.clear()
        self._known[key] = entry
        return entry

    def _checked_plan(self, found: Described, expected: list[Tensor]) -> Plan:
        (kernel, config), region = self.choice, found.region
        constants = Constants((), None, tuple(map(self._kept, found.constants.tensors)))
        plan = Plan.of(kernel, kernel.validate(region, config.to_dict()), region, constants)
        results = kernel.run(plan.packed, inputs := made_up(region.inputs, self._device))
        for k, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            if problem := flow_mismatch(region.flow, False, result, wanted):
                exact = region.reference(constants, *inputs)[k].to(result.dtype)
                if flow_mismatch(region.flow, False, exact, wanted):
                    raise Refusal("the nodes round too much for their results to be compared")
                raise Fault(f"{kernel.name} gave a wrong result: it {problem}")
        return plan

    def _kept(self, constant: Tensor) -> Tensor:
        if (known := next((c for c in self._constants if same_tensor(c, constant)), None)) is None:
            self._constants.append(known := constant)
        return known

    def extra_repr(self) -> str:
        return f"{self.choice.kernel.name} {self.choice.config}"
