"""Records one call of a module as an fx graph of torch functions.

Weights stay real tensors, so whatever a layer computes from them alone (masks, standardisation,
a frozen norm's scale) reaches the graph as a constant, whichever class the layer has.
"""

import gc
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.fx.proxy import TracerBase

from sparsify.capture import bytecode
from sparsify.capture.attributes import watching_reads
from sparsify.capture.copying import has_hooks
from sparsify.capture.functions import value_aware_functions
from sparsify.capture.proxy import Untraceable, Value
from sparsify.errors import one_line
from sparsify.runtime.convention import Convention, Parameters, autocast_dtype, kind_of
from sparsify.runtime.guard import Guard, Read
from sparsify.runtime.module import CompiledModule
from sparsify.runtime.naming import free_name
from sparsify.runtime.operations import is_in_place, is_shape_query, operation, unlisted
from sparsify.runtime.python_part import PythonPart
from sparsify.structure import UnknownObject, build, flatten, tensors_in

_LITERALS = (
    *(type(None), bool, int, float, str, type(...)),
    *(torch.dtype, torch.device, torch.memory_format, torch.layout),
)


class Tracer(TracerBase):
    """Leaves on each node's meta:

    module       the path of the innermost module that made it
    example      a meta tensor like its value, or None if that is no tensor
    on_device    whether its value is a tensor on the model's device
    from_shapes  whether its value follows from tensors' sizes alone
    is_squeezed  whether its rank may vary with the sizes, as after `squeeze()`
    writes_all   whether it changed an argument that its name does not announce
    """

    def __init__(
        self,
        paths: dict[nn.Module, str],
        forwards: dict[nn.Module, Callable[..., Any]],
        untraceable: dict[nn.Module, str],
        device: torch.device,
        may_specialise: bool,
    ) -> None:
        super().__init__()
        self._may_specialise = may_specialise
        self._is_specialised = False
        self._reads: list[Read] = []
        self._inlined: dict[nn.Module, None] = {}
        self._python_calls = 0
        self._python: set[nn.Module] = set()
        self.graph = fx.Graph()
        self.is_recording = False
        self.fixes_dtypes = False
        self.hides_grad_mode = False
        self._paths = paths
        self._forwards = forwards
        self._untraceable = untraceable
        self._device = device
        self._autocast = self._autocast_state()
        self._stack: list[nn.Module] = []
        self._attributes: dict[str, Any] = {}
        self._constants: dict[int, tuple[str, int]] = {}
        self._values: list[weakref.ref[Value]] = []
        self._rebound: list[tuple[weakref.ref[Value], fx.Node]] = []

    def trace(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> CompiledModule:
        """Raises `Untraceable`. The arguments may be written to."""
        parameters = Parameters.of(self._forwards[module])
        self._stack.append(module)
        versions = [_version(tensor) for tensor in tensors_in((args, kwargs))]
        try:
            arguments, tensors = flatten(parameters.bind(args, kwargs))
            result = self._record(module, args, kwargs, tensors)
        except UnknownObject as error:
            raise Untraceable(f"takes or returns {error}") from None
        except Exception as error:
            raise Untraceable(f"cannot be traced ({one_line(error)})") from None
        self._reject_hidden_effects()
        self._reject_blind_spots(module, 0, 0)
        is_pure = versions == [_version(tensor) for tensor in tensors_in((args, kwargs))]
        if self._is_specialised and (self._python or not is_pure):
            raise Untraceable("depends on its input's shape, and has effects that cannot be undone")
        part = CompiledModule(self._attributes, self.graph)
        part.path, part.device = self._paths[module], self._device
        reads = {(owner, name): value for owner, name, value in self._reads}
        part.guard = Guard([(*key, value) for key, value in reads.items()], self._inlined)
        part.convention = Convention(
            parameters,
            arguments,
            tuple(kind_of(tensor) for tensor in tensors),
            result,
            self._device,
            autocast_dtype(self._device),
            self.fixes_dtypes,
            self.hides_grad_mode,
        )
        return part

    def _record(
        self, module: nn.Module, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        inputs = {
            id(tensor): self._wrap(self.graph.placeholder(f"input_{index}"), tensor, [])
            for index, tensor in enumerate(tensors)
        }
        call, given = flatten((args, kwargs))
        args, kwargs = build(call, [inputs[id(tensor)] for tensor in given])
        # With gradients on, a `no_grad` block or a custom autograd function shows as a change.
        with (
            value_aware_functions(lambda: self.is_recording),
            watching_reads(self._on_read),
            torch.enable_grad(),
        ):
            self.is_recording = True
            try:
                result = self._forwards[module](*args, **kwargs)
            finally:
                self.is_recording = False
        if flatten((args, kwargs), Value, strict=False)[0] != call:
            raise Untraceable("changes a container that it was given")
        structure, outputs = flatten(result, (Value, Tensor))
        held = {_memory(t) for t in self._attributes.values() if isinstance(t, Tensor)}
        for output in outputs:
            if isinstance(output, Tensor) or _memory(output.example) in held:
                raise Untraceable("returns a constant, which a caller could change")
        nodes = tuple(output.node for output in outputs)
        is_bare = len(nodes) == 1 and outputs[0].has_fixed_type and nodes[0].meta["on_device"]
        self.graph.output(nodes[0] if is_bare else nodes)
        return structure

    def _reject_hidden_effects(self) -> None:
        for name, version in self._constants.values():
            if self._attributes[name]._version != version:
                raise Untraceable("changes a constant after using it")
        if any(value() is not None for value in self._values):
            gc.collect()
        if any(value() is not None for value in self._values):
            raise Untraceable("keeps a tensor after it returns")

    def _on_read(self, owner: nn.Module, name: str, value: Any) -> None:
        if self.is_recording and owner in self._paths:
            self._reads.append((owner, name, value))

    def _reject_blind_spots(self, module: nn.Module, reads: int, python_calls: int) -> None:
        """Looks at what `module` has done since there were so many reads and Python calls."""
        code = getattr(inspect.unwrap(self._forwards[module]), "__code__", None)
        is_torch = type(module).__module__.startswith("torch.")
        if code and not is_torch and bytecode.asks_for_a_type(code):
            raise Untraceable("asks for a value's type()")
        if self._python_calls > python_calls and code and bytecode.tests_own_value_for_none(code):
            raise Untraceable("may test a Python part's result for None")
        # A guard runs before the graph, and Python parts may change their state during it.
        for owner, name, value in self._reads[reads:]:
            is_python = owner in self._python or owner in self._untraceable
            is_own = owner in self._inlined or owner in self._stack
            if is_python and not is_own and not isinstance(value, nn.Parameter):
                raise Untraceable(f"reads .{name} of {self._paths[owner]!r}, a Python part")

    def specialise(self, reason: str) -> None:
        """The graph is about to hold for the example's shapes alone."""
        if not (self._may_specialise and len(self._stack) == 1):
            raise Untraceable(reason)
        self._is_specialised = True

    def call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Traces through `module`, or else records a call to it."""
        self._check_modes()
        call = flatten((args, kwargs), (Value, Tensor), strict=False)[0]
        if module not in self._untraceable and not has_hooks(module):
            last_node, rebound = self._last_node(), len(self._rebound)
            reads, inlined, python_calls = len(self._reads), len(self._inlined), self._python_calls
            self._stack.append(module)
            try:
                result = self._forwards[module](*args, **kwargs)
                self._reject_blind_spots(module, reads, python_calls)
                self._inlined[module] = None
                return result
            except Untraceable as cause:
                self._untraceable[module] = str(cause)
            except Exception as error:
                self._untraceable[module] = f"cannot be traced ({one_line(error)})"
            finally:
                self._stack.pop()
            self._roll_back(last_node, rebound)
            del self._reads[reads:]
            while len(self._inlined) > inlined:
                self._inlined.popitem()
            if flatten((args, kwargs), (Value, Tensor), strict=False)[0] != call:
                raise Untraceable("shares a container with a Python part")
        return self._call_python(module, args, kwargs)

    def _last_node(self) -> Any:
        return next(iter(reversed(self.graph.nodes)), None)

    def _roll_back(self, last_node: fx.Node | None, rebound: int) -> None:
        while len(self._rebound) > rebound:
            reference, node = self._rebound.pop()
            if (value := reference()) is not None:
                vars(value)["node"] = node
        while (node := self._last_node()) is not last_node:
            self.graph.erase_node(node)

    def _call_python(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self._python_calls += 1
        self._python.update(module.modules())
        try:
            structure, values = flatten((args, kwargs), (Value, Tensor))
        except UnknownObject as error:
            raise Untraceable(f"passes {error} to a Python part") from None
        part = PythonPart(self._paths[module], module, structure)

        def run(*examples: Any) -> Any:
            call = build(structure, examples)
            before = flatten(call, strict=False)[0]
            result = module(*call[0], **call[1])
            if flatten(call, strict=False)[0] != before:
                raise Untraceable("shares a container with a Python part")
            if result is None:
                raise Untraceable("calls a Python part that returns None")
            return result

        return self._emit("call_module", self._hold(part.path, part), run, tuple(values), {})

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        def call_method(owner: Any, *rest: Any, **named: Any) -> Any:
            return getattr(owner, target)(*rest, **named)

        return self._emit(kind, target, target if callable(target) else call_method, args, kwargs)

    def _emit(self, kind: str, target: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._check_modes()
        self.is_recording = False
        try:
            operands: list[Any] = []
            map_aggregate((args, kwargs), operands.append)
            recorded: Any = map_aggregate((tuple(args), kwargs), self._argument)
            examples = [_example(operand) for operand in operands]
            versions = [_version(example) for example in examples]
            args, kwargs = _examples_in(args), _examples_in(kwargs)
            result = run(*args, **kwargs)
            written = [
                operand
                for operand, example, version in zip(operands, examples, versions, strict=True)
                if _version(example) != version
            ]
            if any(isinstance(operand, Tensor) for operand in written):
                raise Untraceable("writes to a tensor that is no function of its inputs")
            node = self.graph.create_node(kind, target, *recorded)
            if kind != "call_module" and (name := unlisted(node, bool(self._python))):
                raise Untraceable(f"uses {name}, which a saved graph cannot hold")
            value = self._wrap(node, result, [v for v in operands if isinstance(v, Value)])
            node.meta["writes_all"] = bool(written) and not is_in_place(node)
            if written and is_in_place(node) and written[0].example is result:
                # Later readers then depend on the write, as they would on a pure operation.
                self._rebound.append((weakref.ref(written[0]), written[0].node))
                vars(written[0]).update(node=node, has_fixed_rank=value.has_fixed_rank)
                return written[0]
            return value
        finally:
            self.is_recording = True

    def _wrap(self, node: fx.Node, example: Any, operands: list[Value]) -> Value:
        self._annotate(node, example)
        name, is_python = operation(node), node.op == "call_module"
        node.meta["from_shapes"] = is_shape_query(node) or (
            bool(operands)
            and not (is_python or isinstance(example, Tensor))
            and all(operand.node.meta["from_shapes"] for operand in operands)
        )
        squeezes = name == "squeeze"
        node.meta["is_squeezed"] = squeezes or any(v.node.meta["is_squeezed"] for v in operands)
        keeps_rank = all(operand.has_fixed_rank for operand in operands) and not squeezes
        unpacks = name in ("getitem", "getattr") and not isinstance(operands[0].example, Tensor)
        fixed_type = not is_python and (not unpacks or operands[0].has_fixed_type)
        fixed_rank = name.startswith("conv") or (keeps_rank and not is_python)
        value = Value(node, self, example, fixed_rank, fixed_type)
        self._values.append(weakref.ref(value))
        return value

    def _annotate(self, node: fx.Node, example: Any) -> None:
        node.meta.update(module=self._paths[self._stack[-1]], example=None, on_device=False)
        node.meta.update(from_shapes=False, is_squeezed=False, writes_all=False)
        if (
            isinstance(example, Tensor)
            and example.layout == torch.strided
            and not example.is_quantized
        ):
            node.meta["example"] = torch.empty_strided(
                example.shape, example.stride(), dtype=example.dtype, device="meta"
            )
            node.meta["on_device"] = example.device == self._device

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Value):
            return value.node
        if isinstance(value, Tensor):
            if id(value) not in self._constants:
                name = self._hold(f"{self._paths[self._stack[-1]]}_constant", value)
                self._constants[id(value)] = name, value._version
            node = self.graph.get_attr(self._constants[id(value)][0])
            self._annotate(node, value)
            return node
        if isinstance(value, np.generic):
            return value.item()
        if type(value) not in _LITERALS:
            raise Untraceable(f"passes a {type(value).__name__} to a tensor operation")
        return value

    def _hold(self, wish: str, value: Any) -> str:
        name = free_name(wish, self._attributes.__contains__)
        self._attributes[name] = value
        return name

    def _autocast_state(self) -> tuple[Any, ...]:
        return autocast_dtype(self._device), autocast_dtype(torch.device("cpu"))

    def _check_modes(self) -> None:
        if self._autocast_state() != self._autocast:
            raise Untraceable("changes autocast inside forward")
        self.hides_grad_mode |= not torch.is_grad_enabled()


def _example(value: Any) -> Any:
    return value.example if isinstance(value, Value) else value


def _examples_in(value: Any) -> Any:
    """Unlike fx's `map_aggregate`, keeps lists and dicts as the plain types that torch expects."""
    if isinstance(value, dict):
        return {key: _examples_in(item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_examples_in((value.start, value.stop, value.step)))
    if isinstance(value, list | tuple):
        items = [_examples_in(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return _example(value)


def _version(value: Any) -> int:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def _memory(value: Any) -> int | None:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and value.numel()
    return value.untyped_storage().data_ptr() if is_dense else -id(value)
