"""Checks what the user passed to `compile`, before anything is copied or run."""

import itertools
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsify.capture.copying import is_exported
from sparsify.capture.quantisers import is_fake_quantised
from sparsify.errors import SparsifyError
from sparsify.kernels import KERNEL_NAMES, SPARSE_KERNEL_NAMES
from sparsify.runtime.stand_in import StandIn
from sparsify.support.example import Example
from sparsify.support.files import default_cache
from sparsify.support.modes import foreign_mode

_COMPUTE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8)


@dataclass(frozen=True)
class Options:
    batch_sizes: tuple[int, ...]
    dtype: torch.dtype | None
    kernels: tuple[str, ...]
    is_forced: bool  # the user named the kernels, so they run even where they are slower
    cuda_graphs: bool
    cache: Path | None
    progress: bool | None
    every_branch: bool = False

    @property
    def is_int8(self) -> bool:
        return self.dtype == torch.int8


def check_options(
    example: Example,
    *,
    batch_sizes: Any = None,
    dtype: Any = None,
    kernels: Any = None,
    cuda_graphs: Any = True,
    cache: Any = True,
    progress: bool | None = None,
    every_branch: Any = False,
) -> Options:
    return Options(
        check_batch_sizes(batch_sizes, example),
        check_dtype(dtype),
        *check_kernels(kernels),
        cuda_graphs=bool(cuda_graphs),
        cache=check_cache(cache),
        progress=progress,
        every_branch=bool(every_branch),
    )


def check_weights(model: Any) -> None:
    if isinstance(model, torch.export.ExportedProgram):
        raise SparsifyError("model is an ExportedProgram; pass its .module()")
    if not isinstance(model, nn.Module):
        raise SparsifyError(
            f"model must be a torch.nn.Module, got a {type(model).__name__}; build the model "
            "and load its weights into it first"
        )
    if any(isinstance(module, StandIn) for module in model.modules()):
        raise SparsifyError("the model is already compiled by sparsify; pass the source model")
    if isinstance(model, torch.jit.ScriptModule):
        raise SparsifyError(
            "a TorchScript module cannot be traced; pass the model before scripting"
        )
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise SparsifyError(
                f"{name!r} is a lazy weight with no values; run the model once first"
            )
        if tensor.is_meta:
            raise SparsifyError(
                f"{name!r} is on the meta device and has no values; load the weights first, "
                "with model.load_state_dict(state, assign=True)"
            )


def check_model(model: Any) -> torch.device | None:
    """The device that the model's weights are on, if it has any."""
    check_weights(model)
    if (mode := foreign_mode()) is not None:
        raise SparsifyError(
            f"{type(mode).__name__} is active, and cannot see into kernels; do this outside it"
        )
    if model.training and not is_exported(model):
        raise SparsifyError(
            "the model is in training mode, where norms and dropout change on every call; "
            "call model.eval() first"
        )
    devices = [t.device for t in itertools.chain(model.parameters(), model.buffers()) if t.dim()]
    accelerators = list(dict.fromkeys(device for device in devices if device.type != "cpu"))
    if len(accelerators) > 1:
        raise SparsifyError(
            f"the model is spread over {accelerators[0]} and {accelerators[1]}; move it to one "
            "device, or compile each device's part by itself"
        )
    return next(iter(accelerators + devices), None)


def check_example(example_input: Any, kwargs: Any, device: torch.device | None) -> Example:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise SparsifyError(f"example_kwargs must be a dict, got a {type(kwargs).__name__}")
    args = example_input if type(example_input) is tuple else (example_input,)
    if example_input is None and kwargs:
        args = ()
    tensors = Example(args, dict(kwargs or {}), torch.device("cpu")).tensors
    # Objects such as a tokenizer's batch hide their tensors, and go to the model as they are.
    if not tensors and not any(
        hasattr(value, "__dict__") for value in (*args, *(kwargs or {}).values())
    ):
        raise SparsifyError(
            f"example_input holds no tensor, got a {type(example_input).__name__}; pass a tensor, "
            "or a tuple of the model's positional arguments"
        )
    if any(tensor.is_meta for tensor in tensors):
        raise SparsifyError("the example is on the meta device; pass real values, such as randn")
    example = Example(
        args, dict(kwargs or {}), device or next((t.device for t in tensors), torch.device("cpu"))
    )
    if example.batch_size == 0:
        raise SparsifyError("the example's batch is empty; pass at least one sample")
    return example


def check_batch_sizes(batch_sizes: Any, example: Example) -> tuple[int, ...]:
    if batch_sizes is None:
        return (example.batch_size,)
    sizes = list(batch_sizes) if isinstance(batch_sizes, Iterable) else [batch_sizes]
    if not sizes or not all(
        isinstance(size, numbers.Integral) and not isinstance(size, bool) and int(size) > 0
        for size in sizes
    ):
        raise SparsifyError(
            f"batch_sizes must be positive whole numbers, got {batch_sizes!r}; "
            "pass, for example, batch_sizes=[1, 32]"
        )
    return tuple(sorted({int(size) for size in sizes}))


def check_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is not None and dtype not in _COMPUTE_DTYPES:
        raise SparsifyError(
            "dtype must be torch.float16, torch.bfloat16, torch.float32 or torch.int8, "
            f"got {dtype!r}"
        )
    return dtype


def check_data(data: Any, model: nn.Module, options: Options) -> None:
    if data is not None and not options.is_int8:
        raise SparsifyError("data is only for quantising; pass dtype=torch.int8, or leave it out")
    if data is None and options.is_int8 and not is_fake_quantised(model):
        raise SparsifyError(
            "dtype=torch.int8 needs samples to find the range of each tensor; pass data=, with a "
            "DataLoader, a list of batches or a tensor of real samples"
        )


def check_kernels(kernels: Any) -> tuple[tuple[str, ...], bool]:
    """The kernels that compete, and whether the user named them one by one."""
    if kernels is None:
        return KERNEL_NAMES, False
    is_many = isinstance(kernels, Iterable) and not isinstance(kernels, str)
    names = list(kernels) if is_many else [kernels]
    if names == ["no_sparse"]:
        return tuple(name for name in KERNEL_NAMES if name not in SPARSE_KERNEL_NAMES), False
    unknown = [name for name in names if name not in KERNEL_NAMES]
    if unknown or not names:
        cause = f"there is no kernel called {unknown[0]!r}" if unknown else "kernels is empty"
        raise SparsifyError(f"{cause}; choose from {', '.join(KERNEL_NAMES)}, or pass 'no_sparse'")
    return tuple(name for name in KERNEL_NAMES if name in names), True


def check_cache(cache: Any) -> Path | None:
    if cache is True:
        try:
            return default_cache()
        except RuntimeError:
            return None
    if cache is False or cache is None:
        return None
    if not isinstance(cache, str | os.PathLike):
        raise SparsifyError(f"cache must be True, False or a directory, got {cache!r}")
    return Path(cache).expanduser()
