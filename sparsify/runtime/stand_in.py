"""What users hold: a GraphModule that otherwise behaves like a deep copy of the source model."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from sparsify.errors import SparsifyError
from sparsify.runtime.convention import signature_of
from sparsify.runtime.guard import PLUMBING, is_literal
from sparsify.runtime.overrides import own_method
from sparsify.runtime.part import TracedPart
from sparsify.runtime.python_part import PythonPart
from sparsify.support.storages import same_tensor

_CONTAINER_METHODS = (
    *("__getitem__", "__setitem__", "__delitem__"),
    *("__len__", "__iter__", "__contains__"),
)
_WITH_ITS_SOURCE = (
    "use sparsify.load(path, model=...) with the model and the weights that were compiled"
)


class NoSource(SparsifyError, AttributeError):
    """Only the source model could have this attribute."""


class StandIn(fx.GraphModule):
    """Its graph and the layers that this calls are `_root`'s. Every other name is the source's."""

    _root: TracedPart
    _added: set[str]  # names that a user has set

    def __init__(self, root: TracedPart) -> None:
        super().__init__({}, fx.Graph(), "Compiled")
        self.training = False
        del type(self).__call__  # fx's prints the graph's code at any error
        vars(self).update(_added=set())
        self._stand_for(root)

    def _stand_for(self, root: TracedPart) -> None:
        vars(self).update(_root=root, _graph=root.graph, _code=root.code, _modules=root._modules)

        def forward(self: StandIn, /, *args: Any, **kwargs: Any) -> Any:
            return self._root.forward(*args, **kwargs)

        own_class: Any = type(self)  # fx gives each instance a class of its own
        own_class.forward = forward
        if (source := self._whole_source()) is None:
            vars(self).update(_parameters=root._parameters, _buffers=root._buffers)
            return
        vars(self).update(_parameters=source._parameters, _buffers=source._buffers)
        if callable(unbound := getattr(own_method(source, "forward"), "__func__", None)):
            vars(forward)["__signature__"] = signature_of(unbound)
        for name in _CONTAINER_METHODS:
            if hasattr(type(source), name):
                setattr(own_class, name, functools.partialmethod(StandIn._call_source, name))

    def _whole_source(self) -> nn.Module | None:
        """Only to look at. Whoever may change it gets `_exposed_source`."""
        whole = self._root.source_model
        return whole.model if whole is not None and whole.has_weights else None

    def _exposed_source(self) -> nn.Module | None:
        whole = self._root.source_model
        return whole.expose() if whole is not None and whole.has_weights else None

    def _call_source(self, name: str, /, *args: Any) -> Any:
        return getattr(self._exposed_source(), name)(*args)

    def _is_the_graphs(self, name: str) -> bool:
        root = self._root
        return name in root._modules or name in root._buffers or name in root._parameters

    # ---------------------------------------------------------------------------- attributes

    def __getattr__(self, name: str) -> Any:
        if "_root" not in vars(self) or name.startswith("__"):
            return super().__getattr__(name)
        if self._is_the_graphs(name):
            return getattr(self._root, name)
        if (whole := self._root.source_model) is None:
            if self._is_saved(name):
                return getattr(self._root.plain_attributes, name)
            raise NoSource(f"this model has no {name!r}; for the source's, {_WITH_ITS_SOURCE}")
        own = vars(whole.model)
        if name in own and is_literal(own[name]):
            return own[name]
        tables = (own, own["_parameters"], own["_buffers"], own["_modules"])
        is_computed = hasattr(type(whole.model), name) or (
            type(whole.model).__getattr__ is not nn.Module.__getattr__ and name[0] != "_"
        )
        if not (is_computed or any(name in table for table in tables)):
            raise AttributeError(f"{type(whole.model).__name__!r} object has no attribute {name!r}")
        value = getattr(whole.expose(), name)
        parts = (child for child in self._root.children() if isinstance(child, PythonPart))
        is_as_compiled = whole.has_weights or any(value is part.module for part in parts)
        if not is_as_compiled and (callable(value) or isinstance(value, Tensor)):
            raise NoSource(f"{name!r} in model= has other weights; {_WITH_ITS_SOURCE}")
        if type(value) is types.MethodType and value.__self__ is whole.model:
            return functools.wraps(value)(functools.partial(self._call_method, name, value))
        return value

    def _is_saved(self, name: str) -> bool:
        owner = self._root.plain_attributes
        return owner is not None and name in vars(owner) and name not in PLUMBING

    def _call_method(self, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """After `model = model.configure()`, the model must still be the compiled one."""
        result = method(*args, **kwargs)
        return self if result is method.__self__ else result

    def __setattr__(self, name: str, value: Any) -> None:
        if "_root" not in vars(self) or self._is_own(name):
            super().__setattr__(name, value)
        elif name == "training" and value:
            self.train()
        elif name != "training":
            self._change(name, functools.partial(_set, name=name, value=value))

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            super().__delattr__(name)
        else:
            self._change(name, lambda module: nn.Module.__delattr__(module, name))
            self._added.discard(name)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._change(name, lambda owner: nn.Module.add_module(owner, name, module))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._change(name, lambda m: nn.Module.register_buffer(m, name, tensor, persistent))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._change(name, lambda owner: nn.Module.register_parameter(owner, name, param))

    def _is_own(self, name: str) -> bool:
        is_plumbing = name in vars(self) and name not in self._added and name != "training"
        return is_plumbing or name in ("forward", "graph", "_compiled_call_impl", "__class__")

    def _change(self, name: str, change: Callable[[nn.Module], None]) -> None:
        root = self._root
        if any(node.target == name for node in root.graph.nodes if node.op != "call_method"):
            change(root)
            root.note_edit()
        elif root.source_model is not None:
            change(root.source_model.expose())
            self._added.add(name)
        elif name in root.assumed_names:
            raise SparsifyError(
                f"{name!r} is compiled into this model, so setting it could not take effect; "
                f"{_WITH_ITS_SOURCE}"
            )
        elif root.plain_attributes is not None and self._is_saved(name):
            change(root.plain_attributes)
        else:
            change(self)
            self._added.add(name)

    def __dir__(self) -> list[str]:
        source = self._whole_source()
        return sorted({*super().__dir__(), *(() if source is None else dir(source))})

    # ------------------------------------------------------------------------ the whole tree

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """The source's. Without it, the graph's layers."""
        source = self._exposed_source()
        return super().named_children() if source is None else source.named_children()

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """The source's, and then the graph's layers."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        memo.update([self] if remove_duplicate else [])
        yield prefix, self
        source, dot = self._exposed_source(), "." if prefix else ""
        if source is not None and remove_duplicate:
            memo.add(source)
        for name, child in {**({} if source is None else source._modules), **self._modules}.items():
            if child is not None:
                yield from child.named_modules(memo, prefix + dot + name, remove_duplicate)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        source = self._exposed_source()
        return (super().state_dict if source is None else source.state_dict)(*args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        if self._whole_source() is None:
            raise SparsifyError(f"apply needs the source's modules; {_WITH_ITS_SOURCE}")
        return super().apply(fn)

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise SparsifyError(
                "a compiled model cannot be trained, because its norms are folded and its weights "
                "packed; train the source model, then compile it again"
            )
        whole = self._root.source_model
        if whole is not None and any(module.training for module in whole.model.modules()):
            whole.expose().eval()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        """A parent may reload the state that it has, as the code from its `to_folder` does."""
        own = self.state_dict(prefix=prefix)
        given = {name: state_dict[name] for name in state_dict if name.startswith(prefix)}
        if not prefix or not all(_is_same(value, own.get(name)) for name, value in given.items()):
            raise SparsifyError(
                "a compiled model's weights are folded and packed; load the state dict into the "
                "source model, then compile it again, or use sparsify.refit"
            )
        for name in given:
            del state_dict[name]
        lacking = own.keys() - given.keys()
        self._load_state_dict_post_hooks[-1] = functools.partial(_only_missing, prefix, lacking)

    # ----------------------------------------------------------------------------- the graph

    def recompile(self) -> Any:
        if "_root" not in vars(self):
            return super().recompile()
        root, graph = self._root, self.graph
        code = graph.python_code("self")
        if graph is not root.graph or code.src != root.code:
            for node in graph.nodes:
                name = str(node.target).partition(".")[0]
                if node.op in ("get_attr", "call_module") and not self._is_the_graphs(name):
                    setattr(root, name, getattr(self, name))
            root.graph = graph
            root.note_edit()
            vars(self).update(_code=root.code)
        return code

    def _recompile_submodules(self) -> list[Any]:
        return []

    def delete_all_unused_submodules(self) -> None:
        self._root.delete_all_unused_submodules()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        root = self._root
        dtypes = {layer.out_dtype for part in root.parts for _, layer in part.layers()}
        if not dtypes and (source := self._exposed_source()) is not None:
            source._apply(fn)  # there is nothing packed, and the guards see the rest
            return self
        # With `dtype=`, a model still has its source's, which its inputs tell if that is missing.
        if (source := self._whole_source()) is not None:
            casts = [{p.dtype for p in source.parameters() if p.dim() > 1} or dtypes]
        else:
            kinds = root.convention.tensors if root.convention else ()
            casts = [{dtype for _, dtype, _ in kinds if dtype.is_floating_point} or dtypes, dtypes]
        changes = [_change_of(own or {torch.get_default_dtype()}, fn, root.device) for own in casts]
        if all(changes):
            raise SparsifyError(
                "this model's weights are packed in {0}; compile the source model again with "
                "dtype={1}, or after model.to({1}) if it is to take such inputs".format(*changes[0])
            )
        device = fn(torch.empty(0, device=root.device)).device
        if device != root.device:
            self._move(device)
        return self

    def _move(self, device: torch.device) -> None:
        raise NotImplementedError


def _change_of(
    dtypes: set[torch.dtype], fn: Callable[[Tensor], Tensor], device: torch.device
) -> tuple[torch.dtype, ...]:
    """One of these that `fn` changes, and to what. Empty if there is none."""
    pairs = ((own, fn(torch.empty(0, dtype=own, device=device)).dtype) for own in dtypes)
    return next((pair for pair in pairs if pair[0] != pair[1]), ())


def _set(module: nn.Module, name: str, value: Any) -> None:
    if isinstance(module, StandIn):
        vars(module)[name] = value
    else:
        setattr(module, name, value)


def _is_same(given: Any, own: Any) -> bool:
    is_pair = isinstance(given, Tensor) and isinstance(own, Tensor)
    return is_pair and same_tensor(given.detach().to(own.device), own.detach())


def _only_missing(prefix: str, lacking: set[str], module: nn.Module, keys: Any) -> None:
    others = [name for name in keys.missing_keys if not name.startswith(prefix)]
    keys.missing_keys[:] = others + sorted(lacking)


def compiled(value: object, function: str) -> TracedPart:
    """The root graph of what `compile` or `load` returned."""
    if not isinstance(value, StandIn):
        raise SparsifyError(
            f"sparsify.{function} needs what sparsify.compile or sparsify.load returned, "
            f"got a {type(value).__name__}; compile the model first, with sparsify.compile"
        )
    return value._root
