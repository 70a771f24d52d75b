"""Functions that Python gives no hook for, made to treat a `Value` as what it stands for.

For anything else, and so for other threads, they behave as always.
"""

import builtins
import contextlib
import math
import sys
import threading
from builtins import isinstance, len  # noqa: UP029 (the real ones, even while replaced)
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.capture.patching import patched
from sparsify.capture.proxy import Untraceable, Value

# torch's argument parser asks the first of several sizes for an int, and never dispatches.
_TAKE_SIZES = ("zeros", "ones", "empty", "rand", "randn")
_METHODS_THAT_TAKE_SIZES = ("expand", "view", "reshape", "repeat", "new_zeros", "new_ones")


def value_aware_functions(
    is_tracing: Callable[[], bool],
) -> contextlib.AbstractContextManager[None]:
    thread = threading.get_ident()

    def refusing(function: Callable[..., Any], reason: str) -> Callable[..., Any]:
        def traced(*args: Any, **kwargs: Any) -> Any:
            is_model = not _caller().startswith(("torch.", "sparsify."))
            if is_model and threading.get_ident() == thread and is_tracing():
                raise Untraceable(reason)
            return function(*args, **kwargs)

        return traced

    return patched(
        [
            (builtins, "isinstance", _isinstance),
            (builtins, "len", _len),
            (builtins, "print", refusing(print, "prints")),
            (torch, "is_grad_enabled", refusing(torch.is_grad_enabled, "reads the grad mode")),
            *((builtins, f.__name__, _over_sizes(f, "call_function", f)) for f in (max, min)),
            (math, "sqrt", _over_sizes(math.sqrt, "call_function", math.sqrt)),
            *(
                (
                    torch,
                    name,
                    _over_sizes(getattr(torch, name), "call_function", getattr(torch, name)),
                )
                for name in _TAKE_SIZES
            ),
            *(
                (Tensor, name, _over_sizes(getattr(Tensor, name), "call_method", name))
                for name in _METHODS_THAT_TAKE_SIZES
            ),
        ]
    )


def _caller() -> str:
    return str(sys._getframe(2).f_globals.get("__name__", ""))


def _isinstance(value: Any, kinds: Any) -> bool:
    if type(value) is not Value or kinds in (Value, fx.Proxy):
        return isinstance(value, kinds)
    if _caller().startswith(("torch.fx", "sparsify.")):
        return isinstance(value, kinds)
    if not value.has_fixed_type:
        raise Untraceable("tests the type of what a Python part returned")
    return isinstance(value.example, kinds)


def _len(value: Any) -> Any:
    if type(value) is Value and not (type(value.example) is torch.Size and value.has_fixed_rank):
        return value.call(len, value)
    return len(value)


def _over_sizes(function: Callable[..., Any], kind: str, target: Any) -> Callable[..., Any]:
    def traced(*args: Any, **kwargs: Any) -> Any:
        sizes = [arg for arg in args if type(arg) is Value]
        if sizes and all(size.node.meta["from_shapes"] for size in sizes):
            return sizes[0].tracer.create_proxy(kind, target, args, kwargs)
        return function(*args, **kwargs)

    return traced
