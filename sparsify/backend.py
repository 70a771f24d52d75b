"""The entry point behind `torch.compile(model, backend="sparsify")`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from sparsify.dynamo.data import DATA, check_data
from sparsify.dynamo.roles import is_training, roles_of
from sparsify.dynamo.segments import COMPARE_WEIGHTS, MaskedWeights, Segment
from sparsify.dynamo.splitting import is_layer, split
from sparsify.errors import SparsifyError
from sparsify.options import check_options
from sparsify.support.example import Example


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Calibration waits for the first call, which brings real values and the instance's weights."""
    named = _checked(options or {}, mode)
    roles = roles_of(module.graph)
    if any(map(is_training, roles)) or not any(is_layer(node, roles) for node in roles):
        return module.forward
    return split(
        module,
        roles,
        lambda piece: Segment(piece, roles, named),
        lambda piece: MaskedWeights(piece, named),
    )


def _checked(options: Mapping[str, Any], mode: str | None) -> Mapping[str, Any]:
    names = list(inspect.signature(check_options).parameters)[1:]
    if mode is not None:
        raise SparsifyError(
            f"mode={mode!r} is Inductor's, and sparsify always tunes; leave it out, or pass "
            'options={"cuda_graphs": False} to do without CUDA graphs'
        )
    known = [*names, DATA, COMPARE_WEIGHTS]
    if unknown := [name for name in options if name not in known]:
        raise SparsifyError(f"there is no option {unknown[0]!r}; choose from {', '.join(known)}")
    given = {name: options[name] for name in names if name in options}
    is_int8 = check_options(Example((), {}, torch.device("cpu")), **given).is_int8
    check_data(options.get(DATA), is_int8)
    return dict(options)
