"""Watches this thread read and write modules' attributes."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.capture.patching import patched

_PLUMBING = frozenset(vars(nn.Module()))


@contextlib.contextmanager
def watching_writes() -> Iterator[set[nn.Module]]:
    """Sees even a write of the value that is already there, which no snapshot can."""
    written: set[nn.Module] = set()
    thread, write = threading.get_ident(), nn.Module.__setattr__

    def spy(module: nn.Module, name: str, value: Any) -> None:
        if threading.get_ident() == thread and name not in _PLUMBING:
            written.add(module)
        write(module, name, value)

    with patched([(nn.Module, "__setattr__", spy)]):
        yield written


@contextlib.contextmanager
def watching_reads(on_read: Callable[[nn.Module, str, Any], None]) -> Iterator[None]:
    """Reports data only: not children, methods or what every module has."""
    thread = threading.get_ident()

    def spy(module: nn.Module, name: str) -> Any:
        if threading.get_ident() == thread and name not in _PLUMBING:
            own = object.__getattribute__(module, "__dict__")
            for table in (own, own.get("_parameters", ()), own.get("_buffers", ())):
                if name in table and _is_data(table[name]):
                    on_read(module, name, table[name])
        return object.__getattribute__(module, name)

    with patched([(nn.Module, "__getattribute__", spy)]):
        yield


def _is_data(value: Any) -> bool:
    return value.layout == torch.strided if isinstance(value, Tensor) else not callable(value)
