"""A guard to and from the file: the path of each read, and a digest in place of its value."""

import contextlib
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.errors import SparsifyError
from sparsify.runtime.guard import (
    ANCHORS,
    GETTERS,
    LAST,
    PLUMBING,
    UNNAMED,
    Digest,
    Guard,
    Read,
    is_literal,
    own_attributes,
)
from sparsify.runtime.overrides import MISSING, underlying
from sparsify.storage.container import are_whole, require
from sparsify.storage.values import read_value, shared_object, write_value

_WEIGHT = "weight"  # other parts of the file vouch for its values
_ANYTHING = None
_CHANGED = "changed"
_HOST = torch.device("cpu")
_OLD_CHANGED = "changed since it was compiled"


def write_guard(guard: Guard | None) -> list[Any]:
    """Each row is [parent's row, how, key, digest, is_shared, first epoch, last epoch]."""
    if guard is None:
        return []
    changed = set(guard.changes())
    rows: list[Any] = []
    numbers: dict[Read | None, int | None] = {None: None}
    for read in guard.reads:
        key = _write_key(read)
        if key is not MISSING and read.parent in numbers:
            # A digest could not tell such a value from the one that has replaced it.
            is_lost = read in changed and (
                isinstance(read.value, Tensor) or not Digest.is_exact_for(read.value)
            )
            digest = _CHANGED if is_lost else _digest(read.how, read.owner, read.value)
            numbers[read] = len(rows)
            row = [numbers[read.parent], read.how, key, digest, read.is_shared]
            rows.append([*row, read.first, read.last])
        elif read.how == "result" or (
            # Those are namespaces, as of generated code, which nobody sets anything in.
            read.how == "object" and not isinstance(read.value, dict | types.ModuleType)
        ):
            rows.append([None, UNNAMED, None, _CHANGED, True, 0, LAST])
    return rows


def _write_key(read: Read) -> Any:
    """Missing if nothing could find the value again."""
    if read.how == "object":
        return shared_object(read.value) or MISSING
    if type(read.key) in (type(None), bool, int, str):
        return read.key
    with contextlib.suppress(SparsifyError):
        if is_literal(read.key) and not isinstance(read.key, torch.device):
            return write_value(read.key, _HOST)
    keys = list(dict.keys(read.owner)) if isinstance(read.owner, dict) else []
    return {"position": keys.index(read.key)} if read.key in keys else MISSING


def _digest(how: str, owner: Any, value: Any) -> str:
    is_weight = isinstance(value, Tensor) and how == "attribute" and isinstance(owner, nn.Module)
    return _WEIGHT if is_weight else Digest.of(value).text


def read_guard(rows: Any, model: nn.Module | None) -> Guard:
    """Where `model` or the world differs from what was traced, the guard does not hold.

    Without the model there is no code that could follow a change, and only torch's modes count.
    """
    reads: list[Read | None] = []
    for parent, how, key, digest, is_shared, first, last in rows:
        is_sound = are_whole([first, last]) and (digest is None or type(digest) is str)
        is_sound &= parent is None or (type(parent) is int and 0 <= parent < len(reads))
        require(is_sound and (how in GETTERS or how in ANCHORS or how == "object"), "a bad guard")
        above = None if parent is None else reads[parent]
        is_reachable = parent is None or (above and not isinstance(above.value, Digest))
        if not is_reachable or (model is None and how != "mode"):
            reads.append(None)
            continue
        read = Read(above, how, _read_key(key, above), None, bool(is_shared), first, last)
        reads.append(read if _find(read, digest, model) else None)
    return Guard(filter(None, reads))


def _read_key(key: Any, parent: Read | None) -> Any:
    if isinstance(key, dict) and "position" in key:
        assert parent is not None
        return next(itertools.islice(dict.keys(parent.value), key["position"], None), MISSING)
    return read_value(key, _HOST)


def _find(read: Read, digest: str | None, model: nn.Module | None) -> bool:
    """Gives the read its value. False if there is nothing to check."""
    if read.how not in GETTERS:
        is_object = read.how == "object"
        read.value = read.key if is_object else ANCHORS[read.how](model, read.key)
        read.key = None if is_object else read.key
        return read.value is not MISSING
    now = read.now()
    if digest is _ANYTHING or _digest(read.how, read.owner, now) == digest:
        is_compared = read.how == "content" and isinstance(now, Tensor)
        read.value = now.detach().clone().requires_grad_(now.requires_grad) if is_compared else now
        return True
    read.value = Digest(digest)
    # Libraries fill their namespaces in lazily, so another process may lack a name as yet.
    is_lazy = read.is_shared and read.how.endswith("attribute")
    return not (is_lazy and (now is MISSING or read.value == Digest.of(MISSING)))


def rows_before_version_3(data: Any, model: nn.Module | None) -> list[Any]:
    """Those files guard a graph only against its Python parts, and hold the values themselves."""
    if model is None:
        return []
    rows: list[Any] = []
    for path, how, name, digest in _whole_model(model) if data is None else _listed(data):
        rows.append([None, "module", path, None, False, 0, LAST])
        if how == "length":
            rows.append([len(rows) - 1, "attribute", "_modules", _ANYTHING, False, 0, LAST])
        rows.append([len(rows) - 1, how, name, digest, False, 0, LAST])
    return rows


def _listed(data: Any) -> Iterator[tuple[str, str, Any, str | None]]:
    for path in data["inlined"]:
        yield path, "hooks", None, Digest.of((0, 0, 0, 0)).text
    for path, name, *saved in data["reads"]:
        digest = Digest.of(read_value(saved[0], _HOST)).text if saved else _ANYTHING
        yield path, "attribute", name, _CHANGED if saved == [_OLD_CHANGED] else digest


def _whole_model(model: nn.Module) -> Iterator[tuple[str, str, Any, str | None]]:
    for path, module in model.named_modules():
        own = {
            name
            for name, value in own_attributes(module).items()
            if underlying(value) is not MISSING
        }
        names = {*own, *module._parameters, *module._buffers, *module._modules} - PLUMBING
        yield from ((path, "attribute", name, _ANYTHING) for name in sorted({*names, "forward"}))
        yield path, "length", None, _ANYTHING
        yield path, "hooks", None, Digest.of((0, 0, 0, 0)).text
