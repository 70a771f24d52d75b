"""Copying, pickling and moving a compiled model."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from sparsify.errors import SparsifyError


def _storage(name: str) -> Any:
    """Looked up late, because storage is built on this package."""
    return importlib.import_module(f"sparsify.storage.{name}")


class Portable(fx.GraphModule):
    """fx's own copies would keep the graph, and drop how it is called and what it assumes."""

    parts: Any
    device: torch.device
    origin: tuple[str, str] | None = None  # the document before the first move, and a digest

    def __reduce__(self) -> Any:
        return _storage("copies").reduced(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _storage("copies").copied(self, memo)

    def __copy__(self) -> Any:
        return _storage("copies").copied(self, None)

    def __reduce_package__(self, exporter: Any) -> Any:
        raise SparsifyError("torch.package cannot hold a compiled model; use sparsify.save")

    def _replicate_for_data_parallel(self) -> Any:
        raise SparsifyError(
            "nn.DataParallel cannot spread packed weights; give each GPU its own "
            "copy.deepcopy(fast).to(device)"
        )

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        """Writes a package whose class `module_name` runs this model."""
        _storage("folders").write_folder(self, folder, module_name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtypes = {region.dtype for part in self.parts for _, region in part.regions()}
        for dtype in dtypes:
            wanted = fn(torch.empty(0, dtype=dtype, device=self.device)).dtype
            if wanted != dtype:
                raise SparsifyError(
                    f"this model's weights are packed in {dtype}; compile the source model again "
                    f"with dtype={wanted}"
                )
        device = fn(torch.empty(0, device=self.device)).device
        if device != self.device:
            _storage("copies").move(self, device)
        return self if dtypes else super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        """A parent may reload the state that it has, as the code from its `to_folder` does."""
        own = self.state_dict(prefix=prefix)
        given = {name: state_dict[name] for name in state_dict if name.startswith(prefix)}
        if not prefix or not all(_is_same(value, own.get(name)) for name, value in given.items()):
            raise SparsifyError(
                "a compiled model's weights are folded and packed; load the state dict into the "
                "source model, then compile it again, or use sparsify.refit"
            )
        # Even writing the same values would tell the guards that the weights had changed.
        for name in given:
            del state_dict[name]
        self._load_state_dict_post_hooks[-1] = functools.partial(_not_missing, set(given))


def _is_same(given: Any, own: Any) -> bool:
    if not (isinstance(given, Tensor) and isinstance(own, Tensor)) or given.shape != own.shape:
        return False
    given = given.to(own.device)
    return bool((given.eq(own) | (given.ne(given) & own.ne(own))).all())


def _not_missing(names: set[str], module: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if name not in names]
