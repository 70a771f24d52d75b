"""Tensors that announce a write before it happens, so that no call has to look for one.

Version counters would not do: they miss writes through `.data`, NumPy and fused optimisers.
"""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sparsify.errors import SparsifyError
from sparsify.support import private
from sparsify.support.modes import foreign_mode
from sparsify.support.storages import is_plain, memory_of, same_tensor

_WRITERS = frozenset(
    f"__{name}__"
    for name in "set setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor "  # noqa: SIM905
    "ilshift irshift".split()
)
_LENDERS = frozenset(("numpy", "__array__", "__dlpack__"))
_HARMLESS = frozenset(("share_memory_", "grad", "_backward_hooks"))
_UPDATE_STATISTICS = {"batch_norm": "training", "instance_norm": "use_input_stats"}


class Watcher(Protocol):
    def before_write(self) -> None: ...

    def lend(self, tensor: Tensor) -> Tensor:
        """What another library may be given in place of `tensor`."""


class Watched(Tensor):
    """Its views are watched too. Its copies are plain."""

    _watcher: Watcher

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        for tensor in _written_by(func, name, args, kwargs):
            if isinstance(tensor, Watched):
                tensor._watcher.before_write()
        if not all(issubclass(kind, Watched) or kind is Tensor for kind in types):
            args, kwargs = private.pytree.tree_map_only(Watched, _plain, (args, kwargs))
            return func(*args, **kwargs)  # the other subclass has its say
        with private.without_subclasses():
            first = args[0] if args else None
            if isinstance(first, Watched) and name in _LENDERS:
                lent = func(loan := first._watcher.lend(first), *args[1:], **kwargs)
                if loan is not first and hasattr(lent, "setflags"):
                    lent.setflags(write=False)
                return lent
            if not (private.dispatch_mode_count() and foreign_mode()):
                result = func(*args, **kwargs)
            elif name in ("__get__", "__set__"):
                with private.without_dispatch_modes():
                    result = func(*args, **kwargs)
            else:  # tracers refuse a subclass that they do not know
                args, kwargs = private.pytree.tree_map_only(Watched, _plain, (args, kwargs))
                result = func(*args, **kwargs)
            if not isinstance(first, Watched):
                return result
            for view in result if isinstance(result, tuple) else (result,):
                if type(view) is Tensor and is_plain(view) and memory_of(view) == memory_of(first):
                    watch(view, first._watcher)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unwatched().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._unwatched(), memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._unwatched())

    def _unwatched(self) -> Tensor:
        plain = _plain(self).detach()
        if isinstance(self, nn.Parameter):
            return nn.Parameter(plain, self.requires_grad)
        return plain.requires_grad_(self.requires_grad)


class _WatchedParameter(Watched, nn.Parameter):  # type: ignore[misc]
    pass


def watch(tensor: Tensor, watcher: Watcher) -> bool:
    """In place. False for a subclass of someone else's, which cannot be."""
    if type(tensor) in (Tensor, nn.Parameter):
        tensor.__class__ = Watched if type(tensor) is Tensor else _WatchedParameter
    if isinstance(tensor, Watched):
        tensor._watcher = watcher
    return isinstance(tensor, Watched)


def unwatch(tensor: Tensor) -> None:
    if isinstance(tensor, Watched):
        del tensor._watcher
        tensor.__class__ = nn.Parameter if type(tensor) is _WatchedParameter else Tensor  # type: ignore[assignment]


def _plain(tensor: Tensor) -> Tensor:
    modes = private.without_dispatch_modes if private.dispatch_mode_count() else nullcontext
    with private.without_subclasses(), modes():
        return tensor.as_subclass(Tensor)


def _written_by(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    name = name.partition(".")[0]  # an operator's overload follows the dot
    written = [kwargs.get("out")]
    is_in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
    if is_in_place or kwargs.get("inplace"):
        target = args[0] if args else next(iter(kwargs.values()), None)
        field = getattr(func.__self__, "__name__", "") if name == "__set__" else name
        if field.startswith("requires_grad"):
            wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            written += [target] if wanted != getattr(target, "requires_grad", None) else []
        elif field not in _HARMLESS:
            written.append(target)
    elif name in _UPDATE_STATISTICS and kwargs.get(_UPDATE_STATISTICS[name], any(args[5:6])):
        written += [*args[1:5], kwargs.get("running_mean"), kwargs.get("running_var")]
    elif name == "embedding" and kwargs.get("max_norm") is not None:
        written += args[1:2]
    for value in written:
        yield from value if isinstance(value, list | tuple) else (value,)


class ReadOnly:
    """For weights that kernels have packed, and would not see change."""

    def __init__(self, name: str) -> None:
        self._name = name

    def before_write(self) -> None:
        raise SparsifyError(
            f"{self._name} is folded and packed, so a write to it could not take effect; change "
            "the source model's weights instead, and call sparsify.refit"
        )

    def lend(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def view_of(self, tensor: Tensor) -> Tensor:
        watch(view := _plain(tensor).detach(), self)
        return view


class Memory:
    """Tells whether one of the source's tensors, or any that shares its memory, has changed."""

    def __init__(self, tensors: list[Tensor], suspects: set["Memory"]) -> None:
        self.tensors = tensors
        self._suspects = suspects
        self._before: list[Tensor] = []
        self._users = 0
        if all([watch(tensor, self) for tensor in tensors]):  # noqa: C419 (each must be watched)
            self._users = self._count_users()
        else:
            self.before_write()  # for good

    def before_write(self) -> None:
        if not self._before:
            with torch.inference_mode(False), private.without_torch_function():
                self._before = [
                    t.detach().clone().requires_grad_(t.requires_grad) for t in self.tensors
                ]
        self._suspects.add(self)

    def lend(self, tensor: Tensor) -> Tensor:
        self.before_write()
        return tensor

    def has_changed(self) -> bool:
        with private.without_torch_function():
            if not all(map(same_tensor, self.tensors, self._before)):
                return True
            # While a view or an array lives, it may be written to unannounced.
            if self._count_users() <= self._users:
                self._suspects.discard(self)
        return False

    def _count_users(self) -> int:
        return int(private.storage_use_count(self.tensors[0].untyped_storage()._cdata))
