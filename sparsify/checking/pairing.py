"""Runs a model and its compiled form side by side, and pairs each layer with its source."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsify import options as checks
from sparsify.capture.copying import baked_copy
from sparsify.capture.quantisers import freeze_quantisers
from sparsify.checking.following import Value, following, stage_of
from sparsify.checking.ranges import layers_of
from sparsify.errors import SparsifyError
from sparsify.ir.quantisation import Quantisation, decoded, encoded
from sparsify.runtime.layers import CompiledLayer, FusedLayer, nearest
from sparsify.runtime.part import Observer, TracedPart
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.runtime.stand_in import StandIn, compiled
from sparsify.support.comparison import errors
from sparsify.support.example import Example
from sparsify.support.modes import autocast_dtype
from sparsify.support.storages import laid_over
from sparsify.support.structure import map_tensors

WARM_CALLS = 2  # the second records the CUDA graphs, and the next replays them
_NO_LAYERS = "No compiled layer ran: the source model answers this call, or it has no layers."
_APART = "Layers are listed as each runs alone. Fused groups run only in the whole model."
_VALUES_MATCHED = 2048  # of each channel


@dataclass(frozen=True)
class Counterpart:
    value: Value
    expected: Tensor  # in the layer's own channels
    rms_error: float


@dataclass(frozen=True)
class LayerCall:
    layer: CompiledLayer
    call_index: int
    args: tuple[Tensor, ...]
    result: Tensor
    counterpart: Counterpart | None
    autocast: torch.dtype | None

    @property
    def kernel(self) -> str:
        layer, x = self.layer, self.args[0]
        if not isinstance(layer, FusedLayer) or not layer.plans or not x.numel():
            return "dense"
        batch, _, height, width = layer.as_images(x).shape
        return layer.plans[nearest(layer.plans, (batch, height, width))].kernel.name


class Side:
    """A model that can be run any number of times from the state that it is in now."""

    def __init__(self, model: nn.Module, stateful: nn.Module | None, example: Example) -> None:
        self.model = model
        self._example = example
        self.rehearsing = Rehearsal(stateful)

    def outcome(self) -> Any:
        """The result, and the arguments as the call leaves them."""
        args, kwargs = self._example.fresh()
        with self.rehearsing():
            # The result may be part of the state, which is about to be put back.
            return map_tensors((self.model(*args, **kwargs), args, kwargs), _copy_with_strides)


@dataclass(frozen=True)
class Pair:
    root: TracedPart
    example: Example
    fast: Side
    source: Side | None

    @staticmethod
    def of(
        model: nn.Module | None,
        fast: nn.Module,
        example_input: Any,
        example_kwargs: Mapping[str, Any] | None,
    ) -> "Pair":
        root = compiled(fast, "verify")
        example = checks.check_example(example_input, example_kwargs, root.device)
        source = None
        if model is not None:
            twin = baked_copy(model)
            if root.quantisation:
                freeze_quantisers(twin)
            source = Side(twin, twin, example)
            with source.rehearsing():
                example.try_on(twin)
        whole = root.source_model
        stateful = whole.model if whole is not None and whole.is_exposed else None
        return Pair(root, example, Side(fast, stateful, example), source)

    def note_on(self, layers: Sequence[object]) -> list[str]:
        """What a reader of the layers' table has to know."""
        if not layers:
            return [_NO_LAYERS]
        programs = (program for part in self.root.parts for program in part.programs.values())
        return [_APART] * any(getattr(program, "groups", ()) for program in programs)

    def visit_layers(self, visit: Callable[[LayerCall], None], close_enough: float) -> None:
        """Shows `visit` each call of a module, which was given the source's values to work on."""
        layers = layers_of(self.root)
        calls: dict[str, list[list[Value]]] = collections.defaultdict(list)
        if self.source is not None:
            with self.source.rehearsing(), following(self.source.model, layers) as calls:
                self.example.run(self.source.model)
        report = self.root.report
        is_reordered = report is not None and any(layer.is_reordered for layer in report.layers)
        counts: collections.Counter[str] = collections.Counter()

        def on_region(module: CompiledLayer, args: tuple[Tensor, ...], result: Tensor) -> None:
            formats = module.formats if isinstance(module, FusedLayer) else None
            form = formats.output if formats else result.dtype
            values = decoded(result, form, torch.float32) if formats else result
            found = _take(calls[module.name], module, values, is_reordered, close_enough)
            if found is not None and isinstance(form, Quantisation):
                # What saturates here counts against the layers that read it.
                ends = (form.scale * (limit - form.zero_point) for limit in form.limits)
                found = replace(found, expected=found.expected.clamp(*ends))
            autocast = autocast_dtype(self.root.device)
            visit(LayerCall(module, counts[module.name], args, values, found, autocast))
            counts[module.name] += 1
            if found is not None:  # so that no layer inherits another's error
                result.copy_(encoded(found.expected, form))

        with contextlib.ExitStack() as stack, self.fast.rehearsing():
            for module in layers:
                stack.enter_context(module.register_forward_hook(Observer(on_region)))
            self.example.run(self.root)


def check_models(model: nn.Module, fast: nn.Module, function: str) -> TracedPart:
    if isinstance(model, StandIn) and not isinstance(fast, StandIn):
        raise SparsifyError(f"the source model comes first: sparsify.{function}(model, fast, x)")
    root, device = compiled(fast, function), checks.check_model(model)
    if device not in (None, root.device):
        raise SparsifyError(
            f"the model is on {device} and the compiled one on {root.device}; "
            f"pass model.to('{root.device}')"
        )
    return root


def _take(
    calls: list[list[Value]],
    layer: CompiledLayer,
    result: Tensor,
    is_reordered: bool,
    close: float,
) -> Counterpart | None:
    """Removes the first call that agrees, or else the nearest: region may reorder calls."""
    best: tuple[int, Counterpart] | None = None
    for index, values in enumerate(calls):
        for value in (value for value in values if value.stage == stage_of(layer)):
            expected = _as_result_of(layer, result, value.tensor, is_reordered)
            if expected is not None:
                error = errors(result, expected)[1] if result.numel() else 0.0
                if best is None or error < best[1].rms_error:
                    best = index, Counterpart(value, expected, error)
        if best is not None and best[1].rms_error <= close:
            break
    if best is None:
        return None
    if layer.phases is None or layer.phases.is_last:
        del calls[best[0]]
    return best[1]


def _as_result_of(
    layer: CompiledLayer, result: Tensor, source: Tensor, is_reordered: bool
) -> Tensor | None:
    """What `interleave` crops has no counterpart, and stays as it is."""
    if layer.phases is None or not isinstance(layer, FusedLayer) or result.dim() != source.dim():
        return _in_channels_of(result, source, is_reordered)
    expected = result.clone()
    try:
        places = list(layer.phases.places(layer.as_images(expected), layer.as_images(source)))
    except (RuntimeError, IndexError):  # the source's call is larger
        return None
    for ours, theirs in places:
        if (found := _in_channels_of(ours, theirs, is_reordered)) is None:
            return None
        ours.copy_(found)
    return expected


def _in_channels_of(result: Tensor, source: Tensor, is_reordered: bool) -> Tensor | None:
    """Channels are told apart by their values, since a saved file keeps no list of them."""
    if result.shape == source.shape and not (is_reordered and result.dim() > 1 and result.numel()):
        return source
    if result.dim() < 2 or result.dim() != source.dim() or result.shape[1] > source.shape[1]:
        return None
    if result[:, :1].shape != source[:, :1].shape:
        return None
    if not result.numel():
        return source[:, : result.shape[1]]
    distances = torch.cdist(_features(result), _features(source)).square()
    from scipy.optimize import linear_sum_assignment  # slow to import, and large

    order = torch.from_numpy(linear_sum_assignment(distances.cpu().numpy())[1])
    return source[:, order.to(source.device)]


def _features(tensor: Tensor) -> Tensor:
    """A row for each channel. Sums of runs, unlike a sample, miss no lone non-zero."""
    rows = tensor.movedim(1, 0).reshape(1, tensor.shape[1], -1).float().nan_to_num(0.0, 0.0, 0.0)
    run = -(-rows.shape[2] // _VALUES_MATCHED)
    return nn.functional.avg_pool1d(rows, run, ceil_mode=True)[0].cpu().double()


def _copy_with_strides(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_quantized:
        return tensor
    return laid_over(tensor.untyped_storage().clone(), tensor)
