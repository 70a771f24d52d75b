"""The calls that a model is traced and checked with."""

from collections.abc import Collection
from math import prod
from typing import Any

import torch
from torch import Tensor

from sparsify.capture.copying import has_any_hooks
from sparsify.errors import SparsifyError
from sparsify.runtime.convention import Convention
from sparsify.runtime.part import TracedPart
from sparsify.support.example import Example
from sparsify.support.structure import build, map_tensors

_MOST_ELEMENTS = 2**31  # of an example that a file asks for


def compiled_example(root: TracedPart) -> Example:
    """The call that was compiled, or one like it."""
    kept = getattr(root.recipe, "example", None)
    is_made_up = kept is None or kept.is_made_up
    if is_made_up and root.python_model is not None and has_any_hooks(root.python_model):
        raise SparsifyError(
            "the file keeps no example's values, and the model's hooks must not see made-up ones; "
            "pass an example, as sparsify.export(fast, path, example_input)"
        )
    if kept is not None and kept.elements <= _MOST_ELEMENTS:
        args, kwargs = kept.example(root.device).fresh()
        return Example(args, kwargs, root.device)
    # Files of version 1 keep only the shapes, and not which arguments came by keyword.
    convention = root.convention
    examples = [node.meta.get("example") for node in root.graph.find_nodes(op="placeholder")]
    inputs = root.tuned_inputs[0] if root.tuned_inputs else None
    if inputs is None and all(example is not None for example in examples):
        inputs = [(example.shape, example.dim_order()) for example in examples]
    if convention is None or inputs is None or sum(prod(s) for s, _ in inputs) > _MOST_ELEMENTS:
        raise SparsifyError(
            "this model does not remember how it is called; pass an example, as "
            "sparsify.export(fast, path, example_input)"
        )
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for (shape, order), (_, dtype, device) in zip(inputs, convention.tensors, strict=True):
        tensor = torch.empty_permuted(shape, order, dtype=dtype, device=device)
        if dtype.is_floating_point or dtype.is_complex:
            tensors.append(tensor.copy_(torch.rand(shape, generator=generator, device="cpu")))
        else:  # a mask that keeps everything, or an index that exists
            tensors.append(tensor.fill_(dtype == torch.bool))
    return Example(*_unbound(convention, tensors), root.device)


def _unbound(convention: Convention, tensors: list[Tensor]) -> tuple[Any, dict[str, Any]]:
    """The arguments, by position as far as possible."""
    named = build(convention.arguments, tensors)
    parameters, rest, args = convention.parameters, named.pop("*", ()), []
    for name in parameters.positional:
        if name not in named and not rest:
            break
        args.append(named.pop(name) if name in named else parameters.defaults[name])
    return (*args, *rest), named


def batched(example: Example) -> list[int]:
    """The positions of the tensors that `batch_sizes` would resize."""
    sizes = [len(tensor) if tensor.dim() else None for tensor in example.tensors]
    first = next((size for size in sizes if size is not None), 0)
    return [position for position, size in enumerate(sizes) if size == first]


def resized(example: Example, positions: Collection[int], batch: int) -> Example:
    chosen = {id(example.tensors[position]) for position in positions}

    def resize(tensor: Tensor) -> Tensor:
        if id(tensor) not in chosen:
            return tensor.clone()
        return Example((tensor,), {}, example.device).at_batch_size(batch).tensors[0].clone()

    args, kwargs = map_tensors((example.args, example.kwargs), resize)
    return Example(args, kwargs, example.device)
