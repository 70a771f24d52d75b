"""Carries named tuples and dataclasses out of an exported program.

torch saves only containers that both processes have registered with it. `Result` is registered by
importing sparsify, and turns into the model's own container when the program returns.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch

from sparsify.exporting.registering import SUBJECT
from sparsify.storage import container
from sparsify.storage.values import read_structure, write_structure
from sparsify.support import private
from sparsify.support.structure import Container, Structure, build, flatten

_VERSION = 1
_CPU = torch.device("cpu")


class Result:
    def __init__(self, value: Any) -> None:
        structure, self.leaves = flatten(value, (torch.Tensor, torch.SymInt, torch.SymFloat))
        self.text = container.to_text([_VERSION, write_structure(structure, _CPU)])


def portable(value: Any) -> Any:
    """`value` itself if torch knows all its containers."""
    return value if _is_plain(flatten(value, strict=False)[0]) else Result(value)


def _is_plain(structure: Structure) -> bool:
    if not isinstance(structure, Container):
        return True
    is_known = structure.kind in (tuple, list, dict, OrderedDict) and not structure.attributes
    has_plain_keys = all(type(key) in (str, int) for key in structure.keys)
    return is_known and has_plain_keys and all(map(_is_plain, structure.items))


@functools.lru_cache(maxsize=256)
def _structure(text: str) -> Structure:
    with container.reading(SUBJECT):
        version, data = container.from_text(text)
        container.check_version(version, _VERSION, SUBJECT)
        return read_structure(data, _CPU)


def _unflatten(leaves: Iterable[Any], text: str) -> Any:
    return build(_structure(text), list(leaves))


with contextlib.suppress(private.Missing):  # then `export` says so
    private.pytree.register_pytree_node(
        Result,
        lambda result: (result.leaves, result.text),
        _unflatten,
        serialized_type_name="sparsify.Result",
        flatten_with_keys_fn=lambda result: (
            [(private.pytree.SequenceKey(i), leaf) for i, leaf in enumerate(result.leaves)],
            result.text,
        ),
    )
