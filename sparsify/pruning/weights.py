"""Finds the weights that may be pruned, and changes all of them or none."""

import collections
import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils import prune as torch_prune

from sparsify.capture.copying import hooks_of, refresh_out_proj
from sparsify.errors import SparsifyError
from sparsify.ir.layer import LayerModule
from sparsify.pruning.patterns import Sparsity
from sparsify.support.log import logger

_Transposed = nn.ConvTranspose1d | nn.ConvTranspose2d
_Convolution = nn.Conv1d | nn.Conv2d | _Transposed
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_TINY = 64  # weights


@dataclass(frozen=True)
class Weight:
    path: str
    module: nn.Module
    name: str

    def __str__(self) -> str:
        return self.path if self.path and self.name == "weight" else self.full_name

    @property
    def full_name(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")

    @property
    def groups(self) -> int:
        return getattr(self.module, "groups", 1)

    @property
    def stored(self) -> Tensor:
        """The parameter, without any mask."""
        return getattr(self.module, f"{self.name}_orig", getattr(self.module, self.name))

    @property
    def values(self) -> Tensor:
        """A pruned layer's own attribute is stale until its next forward."""
        mask = self.module._buffers.get(f"{self.name}_mask")
        return self.stored.detach() if mask is None else self.stored.detach() * mask

    def within(self, twin: nn.Module) -> "Weight":
        return Weight(self.path, twin.get_submodule(self.path), self.name)

    def as_filters(self, tensor: Tensor) -> Tensor:
        """(filters, channels of a group, taps)."""
        tensor = tensor.reshape(*tensor.shape[:2], -1)
        return self._swapped(tensor) if isinstance(self.module, _Transposed) else tensor

    def from_filters(self, filters: Tensor) -> Tensor:
        tensor = self._swapped(filters) if isinstance(self.module, _Transposed) else filters
        return tensor.reshape(-1, *self.stored.shape[1:])

    def takes(self, sparsity: Sparsity) -> bool:
        filters, *rest = self.as_filters(self.stored.detach()).shape
        projections = 3 if self.name == "in_proj_weight" else 1  # which may run one by one
        return sparsity.fits((filters // projections, *rest), self.groups)

    def largest(self, sparsity: Sparsity) -> Tensor:
        """The mask by magnitude."""
        return self.from_filters(sparsity.kept(self.as_filters(self.values).abs().float()))

    def _swapped(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)


def prunable(model: nn.Module, skip: object, spares_last: bool = False) -> list[Weight]:
    every = [
        Weight(path, module, name)
        for path, module in model.named_modules()
        for name in _weight_names(module)
    ]
    skipped = _skipped(model, every, skip)
    stored = {w: _parameter(w) for w in every}
    learnt = [w for w in every if not _is_fixed_filter(w, stored[w])]
    trains = any(p is not None and p.requires_grad for p in stored.values())
    chosen = []
    for weight in learnt[:-1] if spares_last else learnt:
        if weight in skipped:
            continue
        if (parameter := stored[weight]) is None:
            raise SparsifyError(
                f"{weight.path!r} computes its weight, so torch.nn.utils.prune cannot mask it; "
                "remove its parametrization or weight norm first, or name it in skip"
            )
        if parameter.numel() and (parameter.requires_grad or not trains):
            chosen.append(weight)
    if spared := [str(w) for w in every if w not in chosen and w not in skipped]:
        logger.info("left dense, as frozen, fixed or the output: %s", ", ".join(spared))
    return chosen


def _weight_names(module: nn.Module) -> list[str]:
    if isinstance(module, nn.MultiheadAttention):
        return [name for name in _PROJECTIONS if getattr(module, name) is not None]
    return ["weight"] if isinstance(module, LayerModule) else []


def _parameter(weight: Weight) -> Tensor | None:
    """None for a weight that is computed."""
    module, name = weight.module, weight.name
    if parametrize.is_parametrized(module, name):
        return None
    is_plain = name in module._parameters or name in module._buffers
    return weight.stored if is_plain or hasattr(module, f"{name}_mask") else None


def _is_fixed_filter(weight: Weight, stored: Tensor | None) -> bool:
    """Such as a blur or a box decoder. Loading a checkpoint often loses `requires_grad`."""
    if stored is None or not isinstance(stored, nn.Parameter):
        return stored is not None and weight.name in weight.module._buffers
    if not (weight.path and isinstance(weight.module, _Convolution) and stored.numel()):
        return False
    if stored.numel() <= _TINY and not stored.requires_grad:
        return True
    is_small = weight.module.bias is None and stored[0].numel() <= _TINY
    return is_small and bool((stored == stored[:1]).all())


def _skipped(model: nn.Module, weights: list[Weight], skip: object) -> set[Weight]:
    is_many = isinstance(skip, Iterable) and not isinstance(skip, str | nn.Module)
    patterns = [] if skip is None else list(skip) if is_many else [skip]  # type: ignore[call-overload]
    paths = collections.defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        paths[module].append(path)
    names: dict[Weight, list[str]] = {weight: [] for weight in weights}
    for weight in weights:
        for path in paths[weight.module]:
            parts = f"{path}.{weight.name}".lstrip(".").split(".")
            names[weight] += [".".join(parts[: end + 1]) for end in range(len(parts))]
    found: set[Weight] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise SparsifyError(
                f"skip takes names from model.named_modules(), got a {type(pattern).__name__}; "
                'pass, for example, skip=["conv1", "head.*"]'
            )
        matches = {w for w in weights if any(fnmatchcase(name, pattern) for name in names[w])}
        if not matches:
            close = get_close_matches(pattern, {n for own in names.values() for n in own[:-1]})
            fix = f"did you mean {' or '.join(close)}?" if close else "see model.named_modules()"
            raise SparsifyError(f"skip has {pattern!r}, which matches no layer to prune; {fix}")
        found |= matches
    return found


def apply(
    model: nn.Module, masks: Mapping[Weight, Tensor], values: Mapping[Tensor, Tensor]
) -> None:
    """Attaches the masks, and gives the model's tensors their new values."""
    attentions = [m for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
    grads = torch.is_grad_enabled()
    with _undone_on_error([*(weight.module for weight in masks), *attentions], values):
        for tensor, new in values.items():
            tensor.detach().copy_(new)
        for weight, mask in masks.items():
            # A mask from inference mode could not be trained through.
            with torch.inference_mode(weight.stored.is_inference()), torch.set_grad_enabled(grads):
                like = torch.empty_like(weight.stored).copy_(mask)
                torch_prune.custom_from_mask(weight.module, weight.name, like)
        for module in attentions:
            if hooks_of(module.out_proj) and refresh_out_proj not in hooks_of(module):
                module.register_forward_pre_hook(refresh_out_proj)


@contextlib.contextmanager
def _undone_on_error(modules: list[nn.Module], tensors: Iterable[Tensor]) -> Iterator[None]:
    tables: list[dict[Any, Any]] = [
        t for m in modules for t in (vars(m), m._parameters, m._buffers, m._forward_pre_hooks)
    ]
    # Pruning again adds to the container that is already there.
    hooks = (hook for module in modules for hook in hooks_of(module))
    tables += [vars(hook) for hook in hooks if isinstance(hook, torch_prune.PruningContainer)]
    entries = [copy.copy(table) for table in tables]
    contents = {tensor: tensor.detach().clone() for tensor in tensors}
    try:
        yield
    except BaseException:
        for table, old in zip(tables, entries, strict=True):
            table.clear()
            table.update(old)
        for tensor, content in contents.items():
            tensor.detach().copy_(content)
        raise
