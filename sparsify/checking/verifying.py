"""`verify`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.checking.pairing import WARM_CALLS, LayerCall, Pair, check_models
from sparsify.checking.ranges import layers_of
from sparsify.checking.results import LayerError, Verification, VerificationError
from sparsify.errors import SparsifyError, one_line
from sparsify.ir.layer import tf32_allowed
from sparsify.reporting.text import call_name
from sparsify.runtime.part import TracedPart
from sparsify.storage.python_parts import source_digest
from sparsify.support.comparison import errors, mismatch, model_tolerance, tensor_mismatch
from sparsify.support.modes import autocast_dtype, working_on
from sparsify.support.structure import tensors_in

_LAYER_SHARE = 1 / 4  # of the tolerance: a layer inherits no error from those before it
_DRIFT = 1e-5  # a computed weight, as under weight norm, may round otherwise on another device
_LEAST_INT8_TOLERANCE = 0.1  # of a layer, whose input has just been rounded too
_IN_RANGE = "; an 8-bit model is right only for inputs like its data, so pass a real sample"
_FIX = "if the weights have changed since compiling, refit or compile again"


def verify(
    model: nn.Module,
    fast: nn.Module,
    example_input: Any,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Verification:
    """Compares `fast` with `model`, as a whole and layer by layer, and raises if they differ.

    Args:
        model: The source model, in eval mode. It is never modified.
        fast: What `compile` or `load` returned. Its state is left as it was.
        example_input: A tensor, or a tuple of positional arguments.
        example_kwargs: The example's keyword arguments.
        tolerance: The relative RMS error allowed, in the result and in each layer. One element
            may be off by ten times as much, and by more in 8 bits. By default it follows from
            the dtype, and in 8 bits from the errors in the report.
    """
    root = check_models(model, fast, "verify")
    is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
        raise SparsifyError(f"tolerance must be a number from 0, such as 1e-3, got {tolerance!r}")
    with working_on(root.device):
        result = _compare(Pair.of(model, fast, example_input, example_kwargs), tolerance)
    if result.problem:
        error = VerificationError(result.problem)
        error.verification = result
        raise error
    return result


def _compare(pair: Pair, tolerance: float | None) -> Verification:
    assert pair.source is not None
    model, expected = pair.source.model, pair.source.outcome()
    whole = _usual_tolerance(pair.root, model) if tolerance is None else float(tolerance)
    each = whole * _LAYER_SHARE if tolerance is None else whole
    if tolerance is None and pair.root.quantisation and pair.root.report:
        own = [k.int8_error or 0.0 for k in pair.root.report.layers if k.precision == "int8"]
        whole = max(whole, pair.root.quantisation.tolerance)
        each = max(each, _LEAST_INT8_TOLERANCE, 3 * max(own, default=0.0))
    # A NaN in the input may spread less far in the compiled model. One from a weight may not.
    is_clean = all(_is_finite(tensor) for tensor in pair.example.tensors)
    saturates = pair.root.quantisation is not None

    layers: list[LayerError] = []
    figures: list[tuple[float, float]] = []
    results = _floats(expected[0])
    is_void = results and all(tensor.isnan().all() for tensor in results)
    difference = "cannot be checked, because the source's is all NaN" if is_void else None

    def check(call: LayerCall) -> None:
        layers.append(_layer_error(call, each, is_clean, saturates))

    try:
        for _ in range(WARM_CALLS + 1):
            actual = pair.fast.outcome()
            tensors = list(zip(_floats(actual[0]), _floats(expected[0]), strict=False))
            figures += [errors(a, e) for a, e in tensors if a.shape == e.shape]
            difference = difference or mismatch(actual, expected, whole, saturates)
            for ours, theirs in tensors:
                difference = difference or _hidden_by_nan(ours, theirs, is_clean)
        pair.visit_layers(check, each)
    except (SparsifyError, Warning, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        difference = f"could not be computed ({one_line(error)})"

    notes = pair.note_on(layers)
    if _differs_from_saved_weights(pair.root, model):
        notes.append("The model's weights and buffers are not exactly those that were compiled.")
    notes += [str(pair.root.quantisation)] if pair.root.quantisation else []
    changed = _changed_weights(pair.root, model)
    problem = _problem(pair.root, layers, changed, difference)
    return Verification(
        max((largest for largest, _ in figures), default=None),
        max((rms for _, rms in figures), default=None),
        whole,
        each,
        layers,
        problem + _IN_RANGE if problem and pair.root.quantisation and not changed else problem,
        notes,
    )


def _problem(
    root: TracedPart, layers: list[LayerError], changed: list[str], difference: str | None
) -> str | None:
    assert root.report is not None
    absorbed = {(entry.name, entry.call_index): entry.fused_with for entry in root.report.layers}
    for layer in layers:
        modules = (layer.name, *absorbed.get((layer.name, layer.call_index), ()))
        name = call_name(layer.name, layer.call_index)
        if layer.problem:
            return f"{name!r} is the first layer that differs: it {layer.problem}; {_FIX}"
        if own := [weight for weight in changed if weight.rpartition(".")[0] in modules]:
            return (
                f"{name!r} is the first layer that differs: {own[0]!r} has changed since "
                "compiling; refit or compile again"
            )
    if changed:
        return f"{changed[0]!r} has changed since compiling; refit or compile again"
    if difference is None:
        return None
    agreement = ", although each layer agrees" if layers else ""
    return (
        f"the compiled model's result {difference}{agreement}; check that both models have the "
        "same weights and state, or pass a larger tolerance if the model magnifies rounding"
    )


def _layer_error(call: LayerCall, tolerance: float, is_clean: bool, saturates: bool) -> LayerError:
    result = call.result
    known = (call.layer.name, call.call_index, call.kernel, tuple(result.shape))
    if call.counterpart is None:
        return LayerError(*known, None, None, "has no call of that name and form in the model")
    expected = call.counterpart.expected
    problem = tensor_mismatch(result, expected, tolerance, saturates)
    largest, rms = errors(result, expected) if result.numel() else (0.0, 0.0)
    return LayerError(*known, largest, rms, problem or _hidden_by_nan(result, expected, is_clean))


def _hidden_by_nan(actual: Tensor, expected: Tensor, is_clean: bool) -> str | None:
    """The usual comparison looks only where the source is finite."""
    if is_clean and (actual.isfinite() & ~expected.isfinite()).any():
        return "is finite where the source gives NaN or Inf"
    return None


def _usual_tolerance(root: TracedPart, model: nn.Module) -> float:
    dtypes = {layer.dtype for layer in layers_of(root)}
    dtypes |= {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    dtypes.add(autocast_dtype(root.device) or torch.float64)
    tf32 = root.device.type == "cuda" and any(
        tf32_allowed(layer.form == "linear") for layer in layers_of(root)
    )
    return model_tolerance(dtypes, tf32)


def _changed_weights(root: TracedPart, model: nn.Module) -> list[str]:
    """Catches a change too small to measure, if the compiled model has kept the source's copy."""
    kept = root.python_model if root.source is None else root.source.module
    if kept is None:
        return []
    then = dict(kept.named_parameters())
    return [
        name
        for name, now in model.named_parameters()
        if name in then and now.layout == torch.strided and not _same(now.cpu(), then[name].cpu())
    ]


def _same(now: Tensor, then: Tensor) -> bool:
    is_alike = now.shape == then.shape
    return is_alike and torch.allclose(now, then.to(now.dtype), _DRIFT, 0, equal_nan=True)


def _differs_from_saved_weights(root: TracedPart, model: nn.Module) -> bool:
    has_only_digest = root.source is None and root.python_model is None
    return has_only_digest and root.source_digest not in (None, source_digest(model, []))


def _floats(value: Any) -> list[Tensor]:
    dense = (tensor for tensor in tensors_in(value) if tensor.layout == torch.strided)
    return [tensor for tensor in dense if tensor.is_floating_point() and tensor.numel()]


def _is_finite(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided or bool(tensor.isfinite().all())
