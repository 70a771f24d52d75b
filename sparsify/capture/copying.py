"""Copies a model with its pruning masks and reparametrizations baked into plain weights."""

import copy
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from sparsify.capture.closures import rebind_closures
from sparsify.errors import SparsifyError, one_line
from sparsify.runtime.guard import HOOK_TABLES
from sparsify.runtime.overrides import MISSING, Override
from sparsify.runtime.state import reachable
from sparsify.support.modes import has_global_hooks, without_autocast

# Each hook that recomputes a weight: where it keeps the name, and the suffixes of its inputs.
_WEIGHT_HOOKS = (
    (BasePruningMethod, "_tensor_name", ("_orig", "_mask")),
    (WeightNorm, "name", ("_g", "_v")),
    (SpectralNorm, "name", ("_orig", "_u", "_v")),
)
_HOOK_TYPES = tuple(kind for kind, _, _ in _WEIGHT_HOOKS)


def baked_copy(model: nn.Module) -> nn.Module:
    model = unwrapped(model)
    try:
        twin = deep_copy(model)
    except Exception as error:
        raise SparsifyError(
            f"sparsify works on a copy of the model, and copy.deepcopy failed ({one_line(error)}); "
            "remove the attribute that cannot be copied, or give its class a __deepcopy__"
        ) from error
    with torch.no_grad(), without_autocast():
        for module in list(twin.modules()):
            _take_from_export(module)
            _bake_hooks(module)
            _bake_parametrizations(module)
    for parameter in twin.parameters():
        parameter.requires_grad = False
    return twin


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of training. Running DDP's would wait for the other ranks."""
    while not has_hooks(model):
        if _is_torch_compiled(model):
            model = model.get_submodule("_orig_mod")
        elif type(model) is nn.parallel.DistributedDataParallel:
            model = model.module
        else:
            break
    return model


class _Uncompiled(nn.Module):
    """Takes the place of torch.compile's wrapper, with its hooks and its child's name."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        inner = vars(self)["_modules"]["_orig_mod"]
        return inner if name == "_orig_mod" else getattr(inner, name)


def _is_torch_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" and "_orig_mod" in module._modules


def deep_copy(model: nn.Module) -> nn.Module:
    """Without torch.compile's wrappers or our overrides. Hooks' outside owners are shared."""
    inside = {id(value) for _, value in reachable(model)}
    hooks = [hook for module in model.modules() for hook in hooks_of(module)]
    owners = (o for hook in hooks if not isinstance(hook, _HOOK_TYPES) for o in _owners(hook))
    memo: dict[int, Any] = {id(owner): owner for owner in owners if id(owner) not in inside}
    wrappers = {module: _Uncompiled() for module in model.modules() if _is_torch_compiled(module)}
    memo.update({id(wrapper): plain for wrapper, plain in wrappers.items()})
    with _Detaching():
        for wrapper, plain in wrappers.items():
            for name in vars(plain):
                vars(plain)[name] = copy.deepcopy(getattr(wrapper, name), memo)
        twin = copy.deepcopy(model, memo)
    for module, copied in zip(model.modules(), twin.modules(), strict=False):
        for name, value in list(vars(module).items()):
            if type(value) is Override and value.replaced is MISSING:
                vars(copied).pop(name, None)
    rebind_closures(twin, memo)
    return twin


class _Detaching(TorchFunctionMode):
    """`deepcopy` refuses a tensor with a history, which a pruned weight is after each call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def is_exported(module: nn.Module) -> bool:
    """From `torch.export`, which leaves `training` set and forbids changing it."""
    return (
        isinstance(module, fx.GraphModule) and "_in_spec" in vars(module) and "eval" in vars(module)
    )


def _take_from_export(module: nn.Module) -> None:
    if not is_exported(module):
        return
    for inner in module.modules():
        inner.training = False
    del vars(module)["eval"], vars(module)["train"]
    if "_guards_fn" in module._modules:  # then its hooks only repeat the graph's checks
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(table.items()):
                if str(getattr(hook, "__module__", "")).startswith("torch.export"):
                    del table[key]


def hooks_of(module: nn.Module) -> list[Any]:
    return [hook for table in HOOK_TABLES for hook in getattr(module, table).values()]


def refresh_out_proj(attention: nn.Module, args: Any) -> None:
    """A pre-hook. `nn.MultiheadAttention` never calls `out_proj`, whose own hook would mask it."""
    for hook in attention.get_submodule("out_proj")._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod):
            hook(attention.out_proj, ())


def stale_weights(model: nn.Module) -> set[str]:
    """The pruned modules whose `weight` will change when their hook next runs."""
    refreshed = [m.out_proj for m in model.modules() if refresh_out_proj in hooks_of(m)]
    # Their copies are skipped by torch's fused layer, but any hook turns that off.
    encoders = (m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer))
    refreshed += [child for encoder in encoders for child in encoder.children()]
    return {
        path
        for path, module in model.named_modules()
        for hook in list(module._forward_pre_hooks.values())
        if isinstance(hook, BasePruningMethod)
        and module not in refreshed
        and not torch.equal(hook.apply_mask(module).cpu(), getattr(module, hook._tensor_name).cpu())
    }


def has_hooks(module: nn.Module) -> bool:
    return bool(hooks_of(module))


def has_any_hooks(model: nn.Module) -> bool:
    return has_global_hooks() or any(map(has_hooks, model.modules()))


def _owners(hook: Any) -> Iterator[Any]:
    if isinstance(hook, functools.partial):
        yield from _owners(hook.func)
        yield from (*hook.args, *hook.keywords.values())
    else:
        yield hook.__self__ if inspect.ismethod(hook) else hook


def _bake_hooks(module: nn.Module) -> None:
    # Hooks stack (a pruned `weight_v`), and the later one feeds the earlier.
    for key, hook in reversed(list(module._forward_pre_hooks.items())):
        if hook is refresh_out_proj:
            del module._forward_pre_hooks[key]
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
