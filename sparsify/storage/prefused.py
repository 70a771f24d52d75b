"""`fuse()`, by which many models fold their own norms, and which their predictors call unasked."""

from typing import Any

import torch

from sparsify.capture.copying import deep_copy, has_any_hooks
from sparsify.ir.layer import tf32_allowed
from sparsify.runtime.part import TracedPart
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.storage.saved_example import MOST_ELEMENTS
from sparsify.support.comparison import mismatch, model_tolerance
from sparsify.support.example import Example
from sparsify.support.log import logger
from sparsify.support.modes import working_on
from sparsify.support.structure import map_tensors


def is_as_good_as_fused(root: TracedPart, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tries it on a copy of the source. Fusing the source itself would retire the kernels."""
    whole, saved = root.source_model, root.recipe and root.recipe.example
    if whole is None or not saved or saved.elements > MOST_ELEMENTS:
        return False
    if has_any_hooks(whole.model):  # which must see only the user's own calls
        return False
    if changed := [read for guard in whole.guards for read in guard.changes()]:
        logger.debug("fuse goes to the source, since %s has changed", changed[0])
        return False
    try:
        with working_on(root.device):
            # In fp32, where a deep network does not magnify the rounding of the fold.
            twin, example = deep_copy(whole.expose()).float(), saved.example(root.device)
            given, named = map_tensors((example.args, example.kwargs), _widened)
            example = Example(given, named, root.device).at_batch_size(1)
            with Rehearsal(twin)():
                expected = example.run(twin)
            with Rehearsal(None)():
                is_in_place = twin.fuse(*args, **kwargs) is twin  # type: ignore[operator]
                actual = example.run(twin)
    except Exception as error:  # if that came from `fuse`, the source's own raises it again
        logger.debug("fuse could not be tried on a copy: %r", error)
        return False
    tf32 = root.device.type == "cuda" and (tf32_allowed(False) or tf32_allowed(True))
    if problem := mismatch(actual, expected, model_tolerance([torch.float32], tf32)):
        logger.debug("after fuse, the source's result %s", problem)
    return is_in_place and not problem


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
