"""The example that a command runs: made up from shapes, or read from the user's files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.cli import options
from sparsify.cli.tensor_files import read_file
from sparsify.errors import SparsifyError
from sparsify.runtime.part import TracedPart
from sparsify.support.structure import build, map_tensors, tensors_in

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Inputs:
    """Read before the model is built, so that a typing mistake shows at once."""

    def __init__(self, texts: list[str] | None) -> None:
        self.files: list[Path] = []
        self._generator = torch.Generator().manual_seed(0)
        self._args: list[Any] = []
        self._kwargs: dict[str, Any] = {}
        self._typed: set[int] = set()  # the tensors whose dtype was asked for
        for text in texts or ():
            named = None if Path(text).is_file() else re.fullmatch(r"([A-Za-z_]\w*)=(.+)", text)
            value = self._read(named[2] if named else text)
            if named:
                self._kwargs[named[1]] = value
            elif isinstance(value, Mapping) and len(value) > 1:
                self._kwargs.update(value)
            elif isinstance(value, Mapping):
                self._args += value.values()
            else:
                self._args += value if type(value) is tuple else [value]

    def __bool__(self) -> bool:
        return bool(self._args or self._kwargs)

    def required(self) -> "Inputs":
        if not self:
            raise options.misused("--input", "the model needs one, such as --input 1x3x224x224")
        return self

    def call(self, device: torch.device, dtype: torch.dtype) -> Call:
        """Floats take `dtype`, the model's: NumPy makes float64 unasked."""

        def place(tensor: Tensor) -> Tensor:
            follows = tensor.is_floating_point() and id(tensor) not in self._typed
            return tensor.detach().to(device, dtype if follows else tensor.dtype)

        args, kwargs = map_tensors((tuple(self._args), self._kwargs), place)
        return args, kwargs

    def _read(self, text: str) -> Any:
        path = Path(text).expanduser()
        if path.is_file() or re.search(r"[/\\]|\.[a-z]+$", text.partition(":")[0]):
            self.files.append(path)
            content = read_file(path)
            if not tensors_in(content):
                raise SparsifyError(f"{path} holds no tensor; save the model's input in it")
            return content
        shape, colon, name = text.partition(":")
        dtype = options.any_dtype(name) if colon else torch.float32
        if dtype is None:
            raise options.misused("--input", f"expected a dtype such as int64, got {name!r}")
        tensor = made_up(options.sizes(shape, "--input", "1x3x224x224"), dtype, self._generator)
        if colon:
            self._typed.add(id(tensor))
        return tensor


def made_up(shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Integers are 0 or 1, which suits token ids and attention masks alike."""
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    return torch.randint(2, shape, generator=generator).to(dtype)


def float_dtype(model: nn.Module | None) -> torch.dtype:
    weights = () if model is None else model.parameters()
    return next((w.dtype for w in weights if w.is_floating_point()), torch.float32)


def calls_for(root: TracedPart, inputs: Inputs, model: nn.Module | None) -> list[Call]:
    """The user's call, or else one like the example at each size that was calibrated."""
    convention = root.convention
    if inputs:
        dtypes = [d for _, d, _ in convention.tensors if d.is_floating_point] if convention else []
        return [inputs.call(root.device, next(iter(dtypes), float_dtype(model)))]
    if convention is None or not root.tuned_inputs:
        raise options.misused("--input", "this file does not record its input's shape; pass one")
    generator, calls = torch.Generator().manual_seed(0), []
    for shapes in root.tuned_inputs:
        tensors = [
            torch.empty_permuted(shape, order, dtype=dtype, device=device).copy_(
                made_up(shape, dtype, generator)
            )
            for (shape, order), (_, dtype, device) in zip(shapes, convention.tensors, strict=True)
        ]
        kwargs, args = build(convention.arguments, tensors), []
        for name in convention.parameters.positional:
            if name in kwargs:
                args.append(kwargs.pop(name))
            elif "*" in kwargs:
                args.append(convention.parameters.defaults[name])
            else:
                break
        calls.append(((*args, *kwargs.pop("*", ())), kwargs))
    return calls
