"""What lies outside a model: libraries whose code is not followed, and what no graph can hold."""

import builtins
import datetime
import functools
import io
import os
import queue
import random
import socket
import sys
import time
import types
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sparsify.runtime.guard import GETTERS, Read, is_literal

# Their state is their own bookkeeping. Of torch, only the modules' code counts as the model's.
_LIBRARIES = frozenset(
    """torch numpy triton logging warnings _py_warnings importlib typing inspect annotationlib abc
    enum re threading os posixpath random traceback linecache weakref _weakrefset packaging dis
    contextlib _frozen_importlib _frozen_importlib_external""".split()  # noqa: SIM905
)
_TORCHS_MODULES = ("torch.nn.modules.", "torch.nn.utils.", "torch.ao.")
_RANDOM = "draws random numbers that do not depend on its input"
_EFFECTS = {
    id(function): reason
    for reason, functions in {
        "prints": (builtins.print,),
        "reads or writes a file": (builtins.open, builtins.input, os.write, os.read),
        "runs code that it builds": (builtins.eval, builtins.exec, builtins.globals),
        "reads the clock": (
            *(time.time, time.time_ns, time.monotonic, time.monotonic_ns),
            *(time.perf_counter, time.perf_counter_ns, time.process_time, datetime.datetime),
        ),
        _RANDOM: (os.urandom, uuid.uuid4, np.random.default_rng, np.random.seed),
        "seeds torch's generators": (torch.manual_seed, torch.seed, torch.set_rng_state),
    }.items()
    for function in functions
}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_CHANNELS = (io.IOBase, queue.Queue, queue.SimpleQueue, socket.socket)
_GRAD_MODES = (torch.is_grad_enabled, torch.is_inference_mode_enabled)
_MODE_READERS = {
    id(torch.get_default_dtype): "default dtype",
    id(torch.get_default_device): "default device",
    id(torch.are_deterministic_algorithms_enabled): "deterministic algorithms",
    id(torch.get_float32_matmul_precision): "matmul precision",
    id(torch.get_num_threads): "number of threads",
    id(torch.is_anomaly_enabled): "anomaly detection",
    id(getattr(torch.distributed, "is_initialized", _RANDOM)): "process group",
    **{id(value): "autocast" for name, value in vars(torch).items() if "_autocast_" in name},
}


@functools.lru_cache(maxsize=4096)
def kind_of_code(module: str) -> str:
    """Whose it is: the "model"'s, a "library"'s, our "own", or its "caller"'s."""
    package = module.partition(".")[0]
    if package == "sparsify":
        return "own"
    is_layer = module.startswith(_TORCHS_MODULES) and module != "torch.nn.modules.module"
    if package in _LIBRARIES and not is_layer:
        return "library"
    is_pythons = package in sys.stdlib_module_names or package.startswith("namedtuple_")
    return "caller" if is_pythons else "model"


def is_for_the_model(frame: types.FrameType) -> bool:
    """Whether Python's own library is running this on the model's behalf."""
    while frame.f_back and _package_of(frame) in sys.stdlib_module_names:
        frame = frame.f_back
    return kind_of_code(str(frame.f_globals.get("__name__"))) == "model"


def _package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_library(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    name = str(vars(value).get("__name__") if is_module else "").partition(".")[0]
    return name in _LIBRARIES or name in sys.stdlib_module_names


def effect_of(value: Any, is_read_by_torch: bool) -> str | None:
    """Why code that uses `value` must run on every call, if it must."""
    owner = (
        value.__self__ if isinstance(value, types.MethodType | types.BuiltinMethodType) else None
    )
    if isinstance(value, _GENERATORS) or isinstance(owner, _GENERATORS):
        return _RANDOM
    if isinstance(value, _CHANNELS) or isinstance(owner, _CHANNELS):
        return "writes to a file or a queue"
    if isinstance(value, Iterator):
        return "takes values from an iterator"
    if any(value is reader for reader in _GRAD_MODES) and not is_read_by_torch:
        return "reads the grad mode"
    return _EFFECTS.get(id(value))


def mode_read_by(function: Any) -> str | None:
    return _MODE_READERS.get(id(function))


def backend_setting(owner: Any, name: str, origin: Read) -> str | None:
    """The mode that is `owner`'s attribute, if that lies under `torch.backends`."""
    if isinstance(owner, types.ModuleType):
        path = str(vars(owner).get("__name__"))
    else:
        path = str(origin) if str(type(owner).__module__).startswith("torch.backends") else ""
    if not path.startswith("torch.backends"):
        return None
    mode = f"{path.removeprefix('torch.')}.{name}"
    return mode if is_literal(GETTERS["mode"](None, mode)) else None


def imported(name: str, importer: dict[str, Any]) -> Iterator[types.ModuleType]:
    """What an `import` statement inside a function may mean, be it absolute or relative."""
    packages = str(importer.get("__package__") or "").split(".")
    prefixes = (".".join(packages[:depth]) for depth in range(len(packages) + 1))
    for path in (name.partition(".")[0], *(f"{p}.{name}".strip(".") for p in prefixes)):
        if path in sys.modules:
            yield sys.modules[path]
