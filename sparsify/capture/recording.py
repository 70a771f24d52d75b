"""Turns the torch functions that a model calls into the nodes of a graph.

Only tensors that come from the inputs are followed. Whatever a layer computes from its weights
alone (masks, standardisation, a frozen norm's scale) reaches the graph as a constant.
"""

import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparsify.capture import aten, bytecode
from sparsify.capture.sizes import Number, Pieces, Untraceable
from sparsify.runtime.functions import assume
from sparsify.runtime.operations import (
    IGNORE_VALUES,
    is_in_place,
    is_shape_query,
    operation,
    unlisted,
)
from sparsify.support import private
from sparsify.support.storages import is_plain, version_of

_LITERALS = (
    *(type(None), bool, int, float, str, type(...)),
    *(torch.dtype, torch.device, torch.memory_format, torch.layout),
)
# Guarded at the graph's entry, or fixed by what is.
_SETTLED = frozenset(
    """device is_cuda is_cpu is_meta is_nested is_sparse is_quantized is_mkldnn is_mps is_xpu layout
    is_floating_point is_complex get_device dtype requires_grad element_size itemsize""".split()  # noqa: SIM905
)
_RANKS = ("dim", "ndim", "ndimension")
_TO_PYTHON = {
    "__bool__": "branches on a tensor's value",
    **dict.fromkeys(
        ("__index__", "__int__", "__float__", "__complex__", "tolist"),
        "needs a tensor as a plain Python value",
    ),
    **dict.fromkeys(
        ("__array__", "numpy", "__dlpack__", "__contains__", "__deepcopy__"),
        "hands a tensor to Python code",
    ),
    **dict.fromkeys(("__format__", "__repr__"), "turns a tensor into text"),
}
_REFLECTED = {"__rdiv__": operator.truediv} | {
    f"__r{name}__": getattr(operator, f"__{name}__")
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
}
_SPLITS = ("chunk", "split", "tensor_split", "unbind")


class Recording(TorchFunctionMode):
    """Leaves on each node's meta:

    module       the path of the innermost module that made it
    example      a meta tensor like its value, or None if that is no tensor
    value        its value, if that is a number or a shape
    on_device    whether its value is a tensor on the model's device
    from_shapes  whether its value is a number or a shape that follows from tensors' sizes alone
    from_values  whether its value depends on the inputs' elements
    is_squeezed  whether its rank may vary with the sizes, as after `squeeze()`
    writes_all   whether it changed an argument that its name does not announce
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.is_recording = False
        self.fixes_dtypes = False
        self.hides_grad_mode = False
        self.is_inside = False  # a torch function, whose own operators are accounted for
        self.is_emitting = False  # one that becomes a node
        self.nodes = WeakIdKeyDictionary()  # of the tensors that come from the inputs
        self.memories: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # and theirs
        self.stand_ins: list[weakref.ref[Any]] = []
        self.written: list[fx.Node] = []  # what was overwritten, in order
        self._device = device

    # What a tracer adds.

    def _constant(self, tensor: Tensor) -> fx.Node:
        raise NotImplementedError

    def _before(self, name: str, constants: list[Tensor], args: Any, kwargs: Any) -> None:
        """Each torch function comes here first."""
        raise NotImplementedError

    def _annotations(self) -> dict[str, Any]:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_recording or self.is_inside:
            return func(*examples_in(args), **examples_in(kwargs))
        if isinstance(func, private.OpOverload) and (public := aten.public_form(func)):
            with self:
                return public(*args, **kwargs)
        name = _name_of(func)
        if name in ("to", "type_as") and not self._has_values(args[0]):
            func, args = self._without_donor(func, args)
            name = _name_of(func)
        operands = leaves((args, kwargs))
        with self._inside():
            constants = [v for v in operands if isinstance(v, Tensor) and not self.is_traced(v)]
            self._before(name, constants, args, kwargs)
            if not any(map(self.is_traced, operands)):
                return func(*args, **kwargs)
        return self._apply(func, name, args, kwargs)

    def _without_donor(self, func: Any, args: Any) -> tuple[Any, Any]:
        """`weight.to(x)` takes only a dtype and a device from `x`, and is still a constant."""
        if len(args) < 2 or not (isinstance(args[1], Tensor) and self.is_traced(args[1])):
            return func, args
        self.fixes_dtypes = True
        return Tensor.to, (args[0], args[1].device, args[1].dtype, *args[2:])

    def _has_values(self, tensor: Tensor) -> bool:
        return tensor in self.nodes and bool(self.nodes[tensor].meta["from_values"])

    def is_traced(self, value: Any) -> bool:
        return (
            value in self.nodes if isinstance(value, Tensor) else isinstance(value, Number | Pieces)
        )

    def _apply(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if name in _TO_PYTHON:
            raise Untraceable(f"{_TO_PYTHON[name]} {bytecode.place_of(bytecode.models_frame())}")
        if func is torch._assert:
            return self.call(assume, first, True, bytecode.place_of(bytecode.models_frame()))
        if func.__name__ == "__set__":
            raise Untraceable(f"sets .{name} on a tensor")
        is_rank = name in _RANKS and not self.nodes[first].meta["is_squeezed"]
        if is_rank or name in _SETTLED:
            self.fixes_dtypes |= name in ("dtype", "element_size", "itemsize")
            self.hides_grad_mode |= name == "requires_grad"
            return func(*args, **kwargs)
        if func.__name__ == "__get__":
            return self.call(getattr, first, name)
        if name == "__len__":
            return int(self.call(len, first))
        if name in _REFLECTED:
            return self.call(_REFLECTED[name], args[1], first)
        if name.startswith("__") and hasattr(operator, name):
            return self.call(getattr(operator, name), *args)
        if isinstance(first, Tensor) and _is_method(func, name):
            return self.emit("call_method", name, func, args, kwargs)
        return self.emit("call_function", func, func, args, kwargs)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self.is_recording or self.is_inside:
            return function(*examples_in(args))
        return self.emit("call_function", function, function, args, {})

    def emit(self, kind: str, target: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._inside():
            operands = leaves((args, kwargs))
            tensors = [operand for operand in operands if isinstance(operand, Tensor)]
            recorded = _mapped((tuple(args), kwargs), self._argument)
            versions = list(map(version_of, tensors))
            self.is_emitting = True
            try:
                result = run(*examples_in(args), **examples_in(kwargs))
            except Exception as error:
                raise Untraceable(f"handles an error ({type(error).__name__})") from None
            finally:
                self.is_emitting = False
            written = [t for t, old in zip(tensors, versions, strict=True) if version_of(t) != old]
            if not all(map(self.is_traced, written)):
                raise Untraceable("writes to a tensor that is no function of its inputs")
            self.written += [self.nodes[tensor] for tensor in written]
            node = self.graph.create_node(kind, target, *recorded)
            if kind != "call_module" and (name := unlisted(node, False)):
                raise Untraceable(f"uses {name}, which a saved graph cannot hold")
            self.annotate(node, result)
            node.meta["writes_all"] = bool(written) and not is_in_place(node)
            if is_in_place(node) and tensors and tensors[0] is result:
                # Later readers then depend on the write, as they would on a pure operation.
                self.nodes[result] = node
                return result
            return self.follow(node, result)

    def follow(self, node: fx.Node, value: Any) -> Any:
        """What the model's code gets for the value of `node`."""
        if isinstance(value, Tensor):
            if not is_plain(value) or type(value) is not Tensor:
                raise Untraceable("computes with a sparse or quantised tensor, or a subclass")
            # A tensor of its own: on another call, `contiguous` and the like may return a new one.
            value = value.detach()
            self.nodes[value] = node
            self.memories.add(value.untyped_storage())
        elif type(value) in (bool, int, float):
            value = Number.of(self, node, value)  # type: ignore[arg-type]
        elif isinstance(value, tuple | list):
            return self._follow_items(node, value)
        elif value is not None:
            raise Untraceable(f"gets a {type(value).__name__} from a tensor")
        self.stand_ins += [] if value is None else [weakref.ref(value)]
        return value

    def _follow_items(self, node: fx.Node, values: Any) -> Any:
        items = []
        for index, value in enumerate(values):
            item = self.graph.call_function(operator.getitem, (node, index))
            self.annotate(item, value)
            items.append(self.follow(item, value))
        name = operation(node)
        varies = (
            name in _SPLITS
            or name == "getitem"
            or (node.meta["is_squeezed"] and node.meta["from_shapes"])
        )
        if not varies:
            return type(values)(items)
        pieces = Pieces(items)
        pieces.tracer, pieces.traced, pieces.example = self, node, values  # type: ignore[assignment]
        pieces.is_steady = node.meta["is_steady"] = _keeps_its_length(node)
        return pieces

    def annotate(self, node: fx.Node, value: Any) -> None:
        name, inputs = operation(node), node.all_input_nodes
        is_array = isinstance(value, Tensor) and is_plain(value)
        is_computed = bool(inputs) and node.op != "call_module"
        from_shapes = is_shape_query(node) or (
            is_computed
            and not isinstance(value, Tensor)
            and all(n.meta["from_shapes"] for n in inputs)
        )
        from_values = any(n.meta["from_values"] for n in inputs) and name not in IGNORE_VALUES
        node.meta.update(
            self._annotations(),
            example=None,
            on_device=is_array and value.device == self._device,
            from_shapes=from_shapes,
            from_values=node.op in ("placeholder", "call_module")
            or (from_values and not from_shapes),
            is_squeezed=name == "squeeze"
            or (is_computed and any(n.meta["is_squeezed"] for n in inputs)),
            writes_all=False,
        )
        if is_array:
            like = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
            node.meta["example"] = like
        elif isinstance(value, int | float | torch.Size):
            node.meta["value"] = value

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Number | Pieces) or self.is_traced(value):
            node = self.nodes[value] if isinstance(value, Tensor) else value.traced
            if node.graph is not self.graph or node._erased:
                raise Untraceable("uses a value that it kept from an earlier call")
            return node
        if isinstance(value, Tensor):
            return self._constant(value)
        if isinstance(value, np.generic):
            return value.item()
        if type(value) not in _LITERALS:
            raise Untraceable(f"passes a {type(value).__name__} to a tensor operation")
        return value

    def drop_unused_items(self) -> None:
        """Those of shapes and tuples, which all got a node when the whole was made."""
        for node in reversed(self.graph.nodes):
            is_item = operation(node) == "getitem" and node.args[0].meta["example"] is None
            if not node.users and (is_item or is_shape_query(node)):
                self.graph.erase_node(node)

    def _inside(self) -> "_Inside":
        return _Inside(self)


class _Inside:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __enter__(self) -> None:
        self._was, self._recording.is_inside = self._recording.is_inside, True

    def __exit__(self, *_: object) -> None:
        self._recording.is_inside = self._was


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def _is_method(func: Any, name: str) -> bool:
    is_pythons = type(func) is types.FunctionType and func.__qualname__.startswith("Tensor")
    return is_pythons or type(func) is types.MethodDescriptorType


def _keeps_its_length(node: fx.Node) -> bool:
    name = operation(node)
    if name == "getitem":
        return bool(node.all_input_nodes[0].meta.get("is_steady"))
    if name not in _SPLITS:
        return False
    at = 1 if name == "unbind" else 2
    axis: Any = node.kwargs.get("dim", node.args[at] if len(node.args) > at else 0)
    return (
        axis == 1 or name == "tensor_split" or any(isinstance(a, list | tuple) for a in node.args)
    )


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Unlike fx's `map_aggregate`, keeps lists and dicts as the plain types that torch expects."""
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if type(value) is slice:
        return slice(*_mapped((value.start, value.stop, value.step), change))
    if isinstance(value, list | tuple) and type(value) is not Pieces:
        items = [_mapped(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(value, found.append)
    return found


def examples_in(value: Any) -> Any:
    """`value` itself, unless it holds a stand-in."""
    if not any(isinstance(leaf, Number | Pieces) for leaf in leaves(value)):
        return value
    return _mapped(value, lambda v: v.example if isinstance(v, Number | Pieces) else v)
