"""`refit`: compiles again with new weights, and with the measurements that still hold."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx, nn

from sparsify.calibration.identity import Architecture, architecture_of
from sparsify.capture.copying import baked_copy, has_any_hooks
from sparsify.capture.quantisers import is_fake_quantised
from sparsify.errors import Fault, Refusal, SparsifyError, SparsifyWarning, one_line
from sparsify.options import check_data, check_example, check_model
from sparsify.pipeline import build
from sparsify.quantising import WORRYING_ERROR
from sparsify.runtime.part import TracedPart
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.runtime.stand_in import StandIn, compiled
from sparsify.storage.recipe import SIGNS_OF_DAMAGE, Recipe
from sparsify.storage.saved_example import MOST_ELEMENTS
from sparsify.support.example import Example
from sparsify.support.modes import working_on

_PASS_AN_EXAMPLE = "pass one, as in sparsify.refit(fast, model, example_input)"


def refit(
    fast: nn.Module,
    model: nn.Module | None = None,
    example_input: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    data: Any = None,
) -> fx.GraphModule:
    """Returns a module like `fast` with the weights of `model`, and changes neither.

    Only layers whose mask has changed are calibrated again.

    Args:
        fast: What `compile`, `load` or `refit` returned.
        model: The same architecture, in eval mode, on the same device. By default, the copy of
            the source inside `fast`, with whatever has been changed in it.
        example_input: By default, the one that `fast` was compiled with. A file keeps only its
            shapes and range, so pass it if a loaded model needs meaningful values.
        example_kwargs: The example's keyword arguments.
        data: For an 8-bit model, samples to find its ranges again. By default it keeps them.
    """
    old = compiled(fast, "refit")
    recipe, device = old.recipe, old.device
    if not isinstance(recipe, Recipe):
        raise SparsifyError(
            "this model was saved without a record of how it was compiled; call sparsify.compile "
            "on the source model, and refit what that returns"
        )
    architecture = None if model is None else recipe.architecture
    if model is None:
        if old.source is None and not (old.convention is None and old.source_model):
            raise SparsifyError(
                "this model has no source of its own; pass one, as sparsify.refit(fast, model)"
            )
        assert old.source_model is not None
        model = old.source_model.expose()
    if (found := check_model(model) or device) != device:
        raise SparsifyError(
            f"the model is on {found}, and was compiled for {device}; call model.to('{device}'), "
            f"or sparsify.compile to run on {found}"
        )
    autocast = torch.autocast(device.type, recipe.autocast, enabled=recipe.autocast is not None)
    with working_on(device), autocast:
        twin = baked_copy(model)
        if architecture is not None:
            _require_same(architecture, architecture_of(twin))
        example = _check_example(recipe, twin, example_input, example_kwargs, device)
        del twin
        keeps_ranges = data is None and recipe.options.is_int8 and not is_fake_quantised(model)
        if not keeps_ranges:
            check_data(data, model, recipe.options)
        new = _built(recipe, model, example, data, old if keeps_ranges else None)
    if keeps_ranges and (cost := new._root.quantisation) and cost.relative_error > WORRYING_ERROR:
        warnings.warn(
            f"with its old ranges the model's results differ from the source's by "
            f"{cost.relative_error:.0%} on the example; pass data= to find them again",
            SparsifyWarning,
            stacklevel=2,
        )
    return new


def _built(
    recipe: Recipe, model: nn.Module, example: Example, data: Any, earlier: TracedPart | None
) -> StandIn:
    options, known = recipe.options, recipe.measurements
    if not recipe.is_from_a_file:
        return build(model, example, options, known, data=data, earlier=earlier)
    data = list(data) if isinstance(data, Iterator) else data  # it may be read twice
    with contextlib.suppress(Refusal, Fault, AssertionError, *SIGNS_OF_DAMAGE):
        return build(model, example, options, known, is_trusted=False, data=data, earlier=earlier)
    # Whatever the file's measurements did not cause happens again, and is raised.
    return build(model, example, options, data=data, earlier=earlier)


def _check_example(
    recipe: Recipe, twin: nn.Module, example_input: Any, kwargs: Any, device: torch.device
) -> Example:
    is_given = example_input is not None or kwargs is not None
    example = check_example(example_input, kwargs, device) if is_given else _kept(recipe, device)
    if not is_given and recipe.example and recipe.example.is_made_up and has_any_hooks(twin):
        raise SparsifyError(
            "the file keeps no example's values, and the model's hooks must not see made-up ones; "
            f"{_PASS_AN_EXAMPLE}"
        )
    if recipe.is_from_a_file:
        growth = max(recipe.options.batch_sizes) // max(1, example.batch_size)
        if growth * sum(math.prod(t.shape) for t in example.tensors) > MOST_ELEMENTS:
            raise SparsifyError(
                f"the file asks for batch sizes {list(recipe.options.batch_sizes)}, which are too "
                "large to take on trust; call sparsify.compile on the source model instead"
            )
        with Rehearsal(twin)():
            example.try_on(twin, None if is_given else f"it was made up, so {_PASS_AN_EXAMPLE}")
    return example


def _require_same(then: Architecture, now: Architecture) -> None:
    for path in {**then, **now}:
        if then.get(path) != now.get(path):
            place = repr(path) if path else "the model itself"
            raise SparsifyError(
                f"the model is not the one that was compiled: {place} was "
                f"{then.get(path, 'absent')}, and is {now.get(path, 'absent')}; refit takes only "
                "new weights, so call sparsify.compile"
            )


def _kept(recipe: Recipe, device: torch.device) -> Example:
    if recipe.example is None or (
        recipe.is_from_a_file and recipe.example.elements > MOST_ELEMENTS
    ):
        raise SparsifyError(f"the file has no usable example; {_PASS_AN_EXAMPLE}")
    try:
        example = recipe.example.example(device)
    except SIGNS_OF_DAMAGE as error:
        raise SparsifyError(
            f"the example cannot be made again ({one_line(error)}); {_PASS_AN_EXAMPLE}"
        ) from error
    return check_example(example.args, example.kwargs, device)
