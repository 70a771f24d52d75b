"""Copies a model with its pruning masks and reparametrizations baked into plain weights."""

import copy
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from sparsify.errors import SparsifyError, one_line
from sparsify.structure import tensors_in

# Each hook that recomputes a weight: where it keeps the name, and the suffixes of its inputs.
_WEIGHT_HOOKS = (
    (BasePruningMethod, "_tensor_name", ("_orig", "_mask")),
    (WeightNorm, "name", ("_g", "_v")),
    (SpectralNorm, "name", ("_orig", "_u", "_v")),
)


def baked_copy(model: nn.Module) -> nn.Module:
    while isinstance(getattr(model, "_orig_mod", None), nn.Module):  # from torch.compile
        model = model.get_submodule("_orig_mod")
    try:
        twin = copy.deepcopy(model, _shared_and_detached(model))
    except Exception as error:
        raise SparsifyError(
            f"sparsify works on a copy of the model, and copy.deepcopy failed ({one_line(error)}); "
            "remove the attribute that cannot be copied, or give its class a __deepcopy__"
        ) from error
    with torch.no_grad(), torch.autocast("cpu", enabled=False), _without_gpu_autocast():
        for module in list(twin.modules()):
            _bake_hooks(module)
            _bake_parametrizations(module)
    for parameter in twin.parameters():
        parameter.requires_grad = False
    return twin


def _without_gpu_autocast() -> torch.autocast:
    return torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False)


def _shared_and_detached(model: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which refuses non-leaf tensors and would copy the owners of hooks."""
    memo: dict[int, Any] = {}
    inside = set()
    for module in model.modules():
        inside.add(id(module))
        for value in vars(module).values():
            inside.add(id(value))
            for tensor in tensors_in(value):
                inside.add(id(tensor))
                if not tensor.is_leaf:
                    memo[id(tensor)] = tensor.detach().clone()
    for module in model.modules():
        for hook in hooks_of(module):
            if not isinstance(hook, tuple(kind for kind, _, _ in _WEIGHT_HOOKS)):
                memo.update(
                    {id(owner): owner for owner in _owners(hook) if id(owner) not in inside}
                )
    return memo


def hooks_of(module: nn.Module) -> list[Any]:
    tables = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return [hook for table in tables for hook in getattr(module, table).values()]


def has_hooks(module: nn.Module) -> bool:
    return bool(hooks_of(module))


def _owners(hook: Any) -> Iterator[Any]:
    if isinstance(hook, functools.partial):
        yield from _owners(hook.func)
        yield from (*hook.args, *hook.keywords.values())
    else:
        yield hook.__self__ if inspect.ismethod(hook) else hook


def _bake_hooks(module: nn.Module) -> None:
    # Hooks stack (a pruned `weight_v`), and the later one feeds the earlier.
    for key, hook in reversed(list(module._forward_pre_hooks.items())):
        for kind, attribute, suffixes in _WEIGHT_HOOKS:
            if not isinstance(hook, kind) or (kind is SpectralNorm and module.training):
                continue
            hook(module, ())  # type: ignore[operator]
            name = getattr(hook, attribute)
            weight = getattr(module, name)
            del module._forward_pre_hooks[key]
            for stale in (name, *(name + suffix for suffix in suffixes)):
                delattr(module, stale)
            module.register_parameter(name, nn.Parameter(weight, requires_grad=False))


def _bake_parametrizations(module: nn.Module) -> None:
    if not parametrize.is_parametrized(module):
        return
    names = module.get_submodule("parametrizations")._modules
    weights: dict[str, Tensor] = {name: getattr(module, name).detach().clone() for name in names}
    # The copy shares its generated class with the original, so leave the class and step off it.
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, weight in weights.items():
        module.register_parameter(name, nn.Parameter(weight, requires_grad=False))
