"""What has been set in the Python parts since compiling, to and from the file."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsify.errors import SparsifyError
from sparsify.runtime.guard import PLUMBING, own_attributes, table_of
from sparsify.runtime.overrides import MISSING
from sparsify.runtime.settings import MadeByForward, Name, has_settings, owners
from sparsify.runtime.source import SourceModel
from sparsify.storage.container import require
from sparsify.storage.python_parts import describe, holds
from sparsify.storage.tensors import TensorWriter
from sparsify.storage.values import read_structure, write_structure
from sparsify.support.structure import build, flatten

_COLLECTIONS = {"set": set, "frozenset": frozenset, "deque": collections.deque}
_TABLES = (collections.defaultdict, collections.Counter)  # `model=` supplies the table itself
_LEAVES = (Tensor, np.ndarray, *_COLLECTIONS.values())


def write_settings(
    whole: SourceModel, paths: list[str], tensors: TensorWriter, device: torch.device
) -> list[Any]:
    """Whoever set it. Only what `forward` will build again may be left out."""
    changed = {
        name: setting
        for name, setting in whole.changed_settings().items()
        if any(outer == name[0] or holds(outer, name[0]) for outer in paths)
    }
    written = {name: _try_to_write(s.value, tensors, device) for name, s in changed.items()}
    made = whole.made_by_forward
    lost = [name for name, data in written.items() if data is None and not _is_passing(name, made)]
    # Whatever `forward` set beside a helper may say that the helper is there.
    modules = {path for path, _ in lost}
    beside = (name for name in changed if name[0] in modules and made.get(name))
    for name in (*lost, *beside):
        if made.get(name) != changed[name].digest:
            raise SparsifyError(
                f"{'.'.join(name).lstrip('.')} has changed since compiling, in a way that a file "
                "cannot hold; undo that, use torch.save, or save what sparsify.refit(fast) returns "
                "and load it with a model that has the change"
            )
        written[name] = None
    return [[*name, data] for name, data in written.items() if data is not None]


def _is_passing(name: Name, made: MadeByForward) -> bool:
    return any(made.get(outer, MISSING) is None for outer in (name, *owners(name)))


def _try_to_write(value: Any, tensors: TensorWriter, device: torch.device) -> Any:
    try:
        if type(value) in _TABLES:
            return {"entries": _write(dict(value), tensors, device)}
        return _write(value, tensors, device)
    except (SparsifyError, TypeError, RecursionError):
        return None


def _write(value: Any, tensors: TensorWriter, device: torch.device) -> dict[str, Any]:
    def write_leaf(leaf: Any) -> list[Any]:
        if isinstance(leaf, Tensor):
            return ["tensor", tensors.add(leaf)]
        if type(leaf) is np.ndarray:
            return ["array", tensors.add(torch.from_numpy(leaf.copy()))]
        if type(leaf) not in _COLLECTIONS.values():
            raise TypeError
        limit = [leaf.maxlen] if type(leaf) is collections.deque else []
        return [type(leaf).__name__, _write([list(leaf), *limit], tensors, device)]

    structure, leaves = flatten(value, _LEAVES, strict=False)
    return {"form": write_structure(structure, device), "leaves": list(map(write_leaf, leaves))}


def _read(data: dict[str, Any], tensor: Callable[[Any], Tensor], device: torch.device) -> Any:
    def read_leaf(kind: str, content: Any) -> Any:
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](*_read(content, tensor, device))
        return tensor(content) if kind == "tensor" else tensor(content).cpu().numpy()

    leaves = [read_leaf(*leaf) for leaf in data["leaves"]]
    return build(read_structure(data["form"], device), leaves)


def restore_settings(
    rows: Sequence[Any], whole: SourceModel, tensor: Callable[[Any], Tensor], device: torch.device
) -> None:
    """`tensor` gives the one of that number, which a module may hold too."""
    for path, name, data in rows:
        owner: Any = whole.model.get_submodule(path)
        *steps, last = name.split(".")
        for step in steps:
            owner = own_attributes(owner).get(step)
        held, is_a_table = getattr(owner, last, None), "entries" in data
        if (steps and not has_settings(owner)) or (is_a_table and type(held) not in _TABLES):
            if _is_passing((path, name), whole.made_by_forward):
                continue
            raise SparsifyError(
                f"{describe(path)} in model= lacks {name!r}; pass a model built like the "
                "compiled one"
            )
        value = _read(data["entries"] if is_a_table else data, tensor, device)
        is_own = last not in PLUMBING and not last.startswith("__")
        is_setting = not callable(held) or (value is None and last in table_of(owner, last))
        require(is_setting and is_own, f"{name!r} is no setting of a module")
        if is_a_table or (type(held) is type(value) and type(held) in (list, dict, set)):
            _refill(held, value)  # other modules may share it
        else:
            table_of(owner, last)[last] = value


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(contents)
