"""Notices when Python code has changed something that a graph took as constant."""

import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

Read = tuple[nn.Module, str, Any]  # a module, the name of its attribute, and the value

_version = operator.attrgetter("_version")


def table_of(module: nn.Module, name: str) -> dict[str, Any]:
    """The dict in which a module keeps, or would keep, an attribute."""
    own = vars(module)
    return next((own[kind] for kind in ("_parameters", "_buffers") if name in own[kind]), own)


def is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(is_literal(item) for item in value)
    return value is None or type(value) in (bool, int, float, str)


class Guard:
    """Holds while `reads` give what they gave, and the `inlined` modules have no hooks."""

    def __init__(self, reads: Iterable[Read], inlined: Iterable[nn.Module]) -> None:
        self.reads = list(reads)
        self.inlined = list(inlined)
        self._tables = [table_of(module, name) for module, name, _ in self.reads]
        self._names = [name for _, name, _ in self.reads]
        self._values = [value for _, _, value in self.reads]
        self._tensors = [v for v in self._values if isinstance(v, Tensor) and not v.is_inference()]
        self._stamps = self._stamp()
        self._hooks = [h for m in self.inlined for h in (m._forward_hooks, m._forward_pre_hooks)]

    def holds(self) -> bool:
        now: list[Any] = list(map(dict.get, self._tables, self._names))
        is_same = all(map(operator.is_, now, self._values)) or all(map(_equal, now, self._values))
        return is_same and not any(self._hooks) and self._stamp() == self._stamps

    def _stamp(self) -> list[int]:
        return [*map(_version, self._tensors), *map(Tensor.data_ptr, self._tensors)]


def _equal(now: Any, then: Any) -> bool:
    return now is then or (is_literal(then) and is_literal(now) and now == then)
