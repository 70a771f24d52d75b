"""torch's modes: sparsify's own, and those of others under which a kernel must not run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sparsify.errors import SparsifyError
from sparsify.support import private

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Dispatched:
    """Inside, each of this thread's operators goes to `handler`.

    torch's own base class would also set flags that every thread sees, and import its compiler.
    """

    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})

    def __enter__(self) -> None:
        private.push_dispatch_mode(self)

    def __exit__(self, *_: object) -> None:
        private.pop_dispatch_mode(None)

    @classmethod
    def is_infra_mode(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return False


class Intercepted(TorchFunctionMode):
    """The same for the torch functions that Python calls. Native code runs as without it."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


def is_being_transformed() -> bool:
    """These follow torch's operations, and cannot see into a kernel."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or private.is_in_forward_mode()
        or private.are_transforms_active()
        or private.is_jit_tracing()
        or ((private.dispatch_mode_count() or private.function_mode_count()) and foreign_mode())
    )


def foreign_mode() -> object | None:
    """One that expects to see every operation, unlike a default device."""
    modes = [
        *map(private.dispatch_mode_at, range(private.dispatch_mode_count())),
        *map(private.function_mode_at, range(private.function_mode_count())),
    ]
    harmless = (Dispatched, Intercepted, private.DeviceMode)
    return next((mode for mode in modes if not isinstance(mode, harmless)), None)


def refuse_torch_export() -> None:
    """The flag is the whole process's, and the mode this thread's."""
    if torch.compiler.is_exporting() and is_being_transformed():
        raise SparsifyError("torch.export cannot see into the kernels; use sparsify.export")


def has_global_hooks() -> bool:
    return bool(private.global_hooks or private.global_pre_hooks)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """On any device, and without asking whether it is there, which would start its driver."""
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextlib.contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """The modes that compiling and loading need, whichever the caller is in."""
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with torch.inference_mode(False), torch.no_grad(), current:
        yield
