"""The user's example call, which sparsify copies for every run and resizes to other batches."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.errors import SparsifyError, one_line
from sparsify.support.storages import axis_order, version_of
from sparsify.support.structure import cloned, map_tensors, tensors_in


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def batch_size(self) -> int:
        if self._images is not None:
            return len(self._images)
        return next((len(tensor) for tensor in self.tensors if tensor.dim()), 1)

    @property
    def _images(self) -> list[Tensor] | None:
        """Detectors take their batch as a list of images."""
        first = self.args[0] if self.args else next(iter(self.kwargs.values()), None)
        if not isinstance(first, list) or not first:
            return None
        return first if all(isinstance(t, Tensor) and t.dim() == 3 for t in first) else None

    def at_batch_size(self, size: int) -> "Example":
        own = self.batch_size
        if size == own:
            return self
        if self._images is not None and self.args:
            images = [self._images[index % own].clone() for index in range(size)]
            return replace(self, args=(images, *self.args[1:]))

        def resize(tensor: Tensor) -> Tensor:
            if not tensor.dim() or len(tensor) != own:
                return tensor
            rows = tensor[torch.arange(size, device=tensor.device) % own]
            order = [0, *(dim for dim in axis_order(tensor) if dim)]
            like = torch.empty_permuted(rows.shape, order, dtype=rows.dtype, device=rows.device)
            return like.copy_(rows)

        try:
            args, kwargs = map_tensors((self.args, self.kwargs), resize)
        except RuntimeError as error:
            raise SparsifyError(
                f"an example of batch {size} cannot be made ({one_line(error)}); lower batch_sizes"
            ) from error
        return Example(args, kwargs, self.device)

    def with_other_values(self) -> "Example":
        """Different even for zeros and token ids, and about within the range of the example's."""
        args, kwargs = map_tensors((self.args, self.kwargs), _other_values)
        return Example(args, kwargs, self.device)

    def nudged(self, share: float) -> "Example":
        """With each floating-point value larger by that share."""
        args, kwargs = map_tensors(
            (self.args, self.kwargs), lambda x: x * (1 + share) if x.is_floating_point() else x
        )
        return Example(args, kwargs, self.device)

    def fresh(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return cloned((self.args, self.kwargs))

    def run(self, model: Callable[..., Any]) -> Any:
        args, kwargs = self.fresh()
        return model(*args, **kwargs)

    def repeated(self, model: Callable[..., Any]) -> Callable[[], Any]:
        """For timing. Runs the model once, to see whether each call needs fresh arguments."""
        args, kwargs = self.fresh()
        before = list(map(version_of, tensors_in((args, kwargs))))
        model(*args, **kwargs)
        if before != list(map(version_of, tensors_in((args, kwargs)))):
            return functools.partial(self.run, model)
        return functools.partial(model, *args, **kwargs)

    def try_on(
        self, model: nn.Module, fix: str | None = None, run: Callable[..., Any] | None = None
    ) -> None:
        """Runs the model, and explains a failure."""
        try:
            self.run(run or model)
        except SparsifyError:
            raise
        except Exception as error:
            given = ", ".join(f"{tuple(t.shape)} {t.dtype} on {t.device}" for t in self.tensors)
            raise SparsifyError(
                f"the model itself fails on the example ({given}) with {one_line(error)}; "
                f"{fix or self._likely_fix(model, error)}"
            ) from error

    def _likely_fix(self, model: nn.Module, error: Exception) -> str:
        if isinstance(error, KeyError) and error.args and isinstance(error.args[0], nn.Module):
            return "hooks see a copy of each module, so key their tables by name and not by module"
        if "require" in str(error) and "grad" in str(error):
            return (
                "compiled weights are frozen, so hook a tensor's gradient only if it requires_grad"
            )
        if any(tensor.device != self.device for tensor in self.tensors):
            return f"the model is on device {self.device}, so pass example.to('{self.device}')"
        dtypes = [weight.dtype for weight in model.parameters() if weight.is_floating_point()]
        given = [
            t.dtype for t in self.tensors if t.dtype not in (torch.int64, torch.int32, torch.bool)
        ]
        if dtypes and given and given[0] not in dtypes:
            return (
                f"the model's dtype is {dtypes[0]}, so pass example.to({dtypes[0]}); "
                "to compute in another dtype, add dtype=... or compile under torch.autocast"
            )
        return "pass an example with the shape and arguments that model(example) accepts"


def _other_values(tensor: Tensor) -> Tensor:
    other = tensor.detach().clone()
    if not other.numel() or other.layout != torch.strided:
        return other
    if not other.dim():
        return other.mul_(0.75).add_(0.125) if other.is_floating_point() else other
    rolled = other.roll(1, -1)
    if not other.is_floating_point():
        return other.copy_(rolled)
    ramp = torch.linspace(0.05, 0.25, other.shape[-1], device=other.device)
    return other.copy_(0.75 * rolled + ramp)
