"""Runs some nodes once, and describes what they did as a `Dataflow`.

The description holds for all inputs with the same `signature`. A CPU's tapes and a GPU's generated
kernels are both made from it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from sparsify.errors import Refusal
from sparsify.ir.primitives import (
    Constant,
    Dataflow,
    Elementwise,
    Input,
    Opaque,
    Result,
    Shape,
    Step,
    View,
)
from sparsify.ir.quantisation import EIGHT_BITS
from sparsify.runtime.layer_spelling import as_read_by, spell_layer
from sparsify.runtime.layers import CompiledLayer
from sparsify.runtime.operations import FRESH, MOVES, is_in_place, is_shape_query, operation
from sparsify.runtime.partition import CAPTURABLE
from sparsify.runtime.spellings import is_spelt, spell
from sparsify.runtime.terms import Term
from sparsify.support.storages import is_plain, memory_of
from sparsify.support.structure import Slot, Structure, build, flatten, tensors_in

RESHAPES = frozenset(
    [
        "view",
        "view_as",
        "reshape",
        "reshape_as",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
        "ravel",
    ]
)
COPIES = frozenset(
    [
        "contiguous",
        "clone",
        "detach",
        "restore",
        "to",
        "float",
        "half",
        "bfloat16",
        "double",
        "type_as",
    ]
)
STRIDED_VIEWS = frozenset(
    [
        "permute",
        "transpose",
        "t",
        "swapaxes",
        "swapdims",
        "movedim",
        "moveaxis",
        "expand",
        "expand_as",
        "broadcast_to",
        "narrow",
        "select",
        "unfold",
        "chunk",
        "split",
        "split_with_sizes",
        "tensor_split",
        "unbind",
        "getitem",
    ]
)
_FLAGS = frozenset(("is_channels_last", "reaches", "assume", "is_contiguous", "stride"))
_LITERALS = (bool, int, float, torch.Size, type(None))


def is_describable(node: fx.Node) -> bool:
    """If not, `describe` refuses. It may also refuse a write that is seen through another view."""
    name = operation(node)
    if name in _FLAGS or is_shape_query(node):
        return True
    if not node.meta.get(CAPTURABLE) or node.meta.get("writes_all"):
        return False
    if node.op == "call_module":
        return isinstance(getattr(node.graph.owning_module, str(node.target)), CompiledLayer)
    if is_in_place(node):
        return is_spelt(name)
    return name in FRESH | RESHAPES | COPIES | STRIDED_VIEWS or name == "einsum"


def signature(values: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a description depends on but autocast; None for values that have none."""
    key: list[Any] = []
    for value in values:
        if type(value) is Tensor and value.layout is torch.strided and not value.is_neg():
            if value.requires_grad and torch.is_grad_enabled():
                return None
            key.append((value.shape, value.stride(), value.dtype, value.device))
        elif type(value) in _LITERALS:
            key.append((type(value), value))
        else:
            return None
    return tuple(key)


class _Output(NamedTuple):
    """One of the results or, after those, of the inputs; or a view of it."""

    base: int
    view: tuple[Shape, Shape, int] | None


@dataclass(frozen=True, eq=False)
class Description:
    flow: Dataflow  # an `Input`'s position counts the tensors among the values, and only those
    constants: tuple[Tensor, ...]
    returned: Structure | None  # of what the nodes return; None for a tuple of the outputs
    outputs: tuple[_Output, ...]

    def sole_result(self, position: int) -> int | None:
        """The result that the nodes return at `position`, unless they also return a view of it."""
        item = Slot(position) if self.returned is None else self.returned.items[position]  # type: ignore[union-attr]
        if not isinstance(item, Slot):
            return None
        base, view = self.outputs[item.position]
        is_alone = sum(output.base == base for output in self.outputs) == 1
        return base if is_alone and view is None and base < len(self.flow.results) else None

    def results_in(self, returned: Any) -> list[Tensor]:
        """Undoes `assemble`."""
        found = list(zip(self.outputs, tensors_in(returned), strict=True))
        results = []
        for base, result in enumerate(self.flow.results):
            (_, view), x = next(pair for pair in found if pair[0].base == base)
            shape, offset = self.flow.steps[result.step].shape, x.storage_offset()
            results.append(x.as_strided(shape, result.strides, offset - view[2]) if view else x)
        return results

    def assemble(self, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        """What the nodes would return, sharing memory as it would, from the flow's results."""
        bases = (*results, *inputs)
        tensors = [
            bases[k] if v is None else bases[k].as_strided(*v[:2], bases[k].storage_offset() + v[2])
            for k, v in self.outputs
        ]
        return tuple(tensors) if self.returned is None else build(self.returned, tensors)


def describe(
    body: fx.GraphModule,
    values: Sequence[Any],
    may_skip_writes: bool = False,
    opens_layers: bool = False,
) -> tuple[Any, Description | Refusal]:
    """What `body` returns for `values`, and its description or why it has none.

    With `may_skip_writes`, the caller knows that nothing reads an input after `body` wrote to it.
    With `opens_layers`, a layer is spelt out around a `Convolve` where it can be.
    """
    observer = _Observer(body, may_skip_writes, opens_layers)
    returned = observer.run(*values)
    if observer.refusal is None:
        try:
            return returned, observer.description()
        except Refusal as refusal:
            observer.refusal = Refusal(str(refusal))
    return returned, observer.refusal


@dataclass(eq=False)
class _Memory:
    is_ours: bool  # no input or constant
    version: int = 0
    base: "_Cell" = field(init=False)


@dataclass(eq=False)
class _Cell:
    """One tensor object. A write through it gives it another term."""

    term: Term
    memory: _Memory
    version: int
    strides: Shape
    offset: int

    @staticmethod
    def of(term: Term, tensor: Tensor, memory: _Memory) -> "_Cell":
        cell = _Cell(term, memory, memory.version, tensor.stride(), int(tensor.storage_offset()))
        memory.base = getattr(memory, "base", cell)
        return cell

    def read(self) -> Term:
        if self.version != self.memory.version:
            raise Refusal("a value is read after another view of it was written to")
        return self.term


class _Observer(fx.Interpreter):
    def __init__(self, body: fx.GraphModule, may_skip_writes: bool, opens_layers: bool) -> None:
        super().__init__(body)
        self.extra_traceback = False
        self.refusal: Refusal | None = None
        self._may_skip_writes, self._opens_layers = may_skip_writes, opens_layers
        self._cells: dict[fx.Node, Any] = {}  # each value, with a cell for each tensor in it
        self._inputs: list[_Cell] = []

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if self.refusal is None:
            try:
                self._cells[node] = self._note(node, value)
            except Refusal as refusal:
                self.refusal = Refusal(str(refusal))  # without frames, which hold tensors
        return value

    def _note(self, node: fx.Node, value: Any) -> Any:
        tensors = tensors_in(value)
        if any(not (is_plain(x) and x.numel()) or x.is_complex() for x in tensors):
            raise Refusal(f"{node.name} is no plain tensor with elements")
        if node.op == "output":
            return fx.map_arg(node.args[0], self._cells.__getitem__)
        if node.op not in ("placeholder", "get_attr") and not is_describable(node):
            raise Refusal(f"{node.name} cannot be described")
        if not tensors:
            return value
        if node.op == "get_attr":
            return _Cell.of(Term.of(value), value, _Memory(is_ours=False))
        if node.op == "placeholder":
            if not isinstance(value, Tensor):
                raise Refusal("an input holds several tensors")
            term = Term(Input(len(self._inputs)), (), tuple(value.shape), value.dtype)
            self._inputs.append(_Cell.of(term, value, _Memory(is_ours=False)))
            return self._inputs[-1]
        cells: Any = fx.map_arg((node.args, node.kwargs), self._cells.__getitem__)
        if operation(node) == "getitem" and isinstance(cells[0][0], list | tuple):
            return cells[0][0][cells[0][1]]
        pairs = list(
            zip(_leaves(cells), _leaves(self.fetch_args_kwargs_from_env(node)), strict=True)
        )
        given = {cell: x for cell, x in pairs if isinstance(cell, _Cell)}
        if not given:
            raise Refusal(f"{node.name} makes a tensor from no other")
        made = [
            self._settle(node, term, x, given)
            for term, x in zip(self._terms(node, cells, given, value), tensors, strict=True)
        ]
        return made[0] if isinstance(value, Tensor) else type(value)(made)

    def _terms(
        self, node: fx.Node, cells: Any, given: dict[_Cell, Tensor], value: Any
    ) -> list[Term]:
        name, results = operation(node), tensors_in(value)
        first, x = next(iter(given.items()))
        call = self._as_function(node, cells, list(given))
        is_alike = all((r.dtype, r.device) == (x.dtype, x.device) for r in results)
        is_shared = all(memory_of(result) == memory_of(x) for result in results)
        if name in STRIDED_VIEWS and is_alike and is_shared:
            others = list(given.values())[1:]
            views = _views(lambda probe: call(probe, *others), x, results)
            return [first.read().viewed(view) for view in views]
        if not isinstance(value, Tensor):
            if name not in FRESH or len(results) != len(value):
                raise Refusal(f"{node.name} gives several results")
            operands = tuple(cell.read() for cell in given)
            return [
                Term(Opaque(name, lambda *xs, i=i: call(*xs)[i]), operands, tuple(result.shape))
                for i, result in enumerate(results)
            ]
        shape = tuple(value.shape)
        if name in RESHAPES and is_alike:
            return [first.read().reshaped(*shape)]
        if name in COPIES and is_alike:
            return [first.read()]
        is_real = all(
            t.is_floating_point() and t.device == x.device for t in (value, *given.values())
        )
        if is_real and name in COPIES:
            return [first.read().through(Elementwise("cast"))]
        terms = fx.node.map_aggregate(cells, lambda c: c.read() if isinstance(c, _Cell) else c)
        dtypes = {t.dtype for t in (value, *given.values())}
        moves_bytes = name in MOVES and len(dtypes) == 1 and x.dtype in EIGHT_BITS
        is_ours = name in ("quantise", "dequantise") or (
            moves_bytes and "bilinear" not in _leaves(cells)
        )
        if (is_real or is_ours) and (term := spell(name, shape, *terms)):
            return [term]
        module = self.module.get_submodule(str(node.target)) if node.op == "call_module" else None
        is_fresh = all(memory_of(value) != memory_of(operand) for operand in given.values())
        if not is_fresh or name in RESHAPES or not isinstance(module, CompiledLayer | None):
            raise Refusal(f"{node.name} cannot be described")
        if module is not None:  # its input and its residual may be one tensor
            read = tuple(term for term in terms[0] if isinstance(term, Term))
            if self._opens_layers and (term := spell_layer(module, shape, *read)):
                return [term]
            read = as_read_by(module, read[0]), *read[1:]
            return [Term(Opaque(module.form, module.forward, module), read, shape)]
        opaque = Opaque(name, call, arguments=_with_inputs(cells, list(given)))
        return [Term(opaque, tuple(cell.read() for cell in given), shape)]

    def _as_function(self, node: fx.Node, cells: Any, order: list[_Cell]) -> Callable[..., Any]:
        """Of the node's distinct tensors."""
        slots = _with_inputs(cells, order)
        target: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target

        def call(*tensors: Tensor) -> Any:
            args, kwargs = fx.node.map_aggregate(
                slots, lambda s: tensors[s.position] if isinstance(s, Input) else s
            )
            return target(*args, **kwargs)

        return call

    def _settle(self, node: fx.Node, term: Term, x: Tensor, given: dict[_Cell, Tensor]) -> _Cell:
        if term.dtype not in (None, x.dtype):
            term = term.through(Elementwise("cast"))
        _stamp(term, x.dtype, node.name)
        same = next((cell for cell, operand in given.items() if operand is x), None)
        if same is not None and same.term is not term and _writes(node):
            if not same.memory.is_ours:
                if not (self._may_skip_writes and same in self._inputs):
                    raise Refusal(f"{node.name} writes to an input or a constant")
                same.memory.version += 1
                return _Cell.of(term, x, _Memory(is_ours=True))
            same.memory.version += 1
            same.term, same.version = term, same.memory.version
        if same is not None:
            return same
        shared = (c.memory for c, operand in given.items() if memory_of(operand) == memory_of(x))
        return _Cell.of(term, x, next(shared, None) or _Memory(is_ours=True))

    def description(self) -> Description:
        returned = self._cells[self.graph.output_node()]
        structure, cells = flatten(returned, _Cell, strict=False)
        made = list(dict.fromkeys(cell.memory.base for cell in cells if cell.memory.is_ours))
        bases, outputs = [*made, *self._inputs], []
        for cell in cells:
            if (base := cell.memory.base) not in bases:
                raise Refusal("a constant is returned")
            view = cell.term.shape, cell.strides, cell.offset - base.offset
            outputs.append(_Output(bases.index(base), None if cell is base else view))
        numbers = _numbered([*(cell.term for cell in self._inputs), *(c.read() for c in made)])
        constants = {term: term.constant for term in numbers if term.constant is not None}
        sources = {term: Constant(position) for position, term in enumerate(constants)}
        steps = tuple(
            Step(
                term.op if term.op is not None else sources[term],
                tuple(numbers[operand] for operand in term.operands),
                term.shape,
                term.dtype or torch.float32,
                term.node,
            )
            for term in numbers
        )
        results = tuple(Result(numbers[cell.term], cell.strides) for cell in made)
        shape = None if returned == tuple(cells) else structure
        flow = Dataflow(steps, results)
        return Description(flow, tuple(constants.values()), shape, tuple(outputs))


def _with_inputs(cells: Any, order: list[_Cell]) -> Any:
    return fx.node.map_aggregate(
        cells, lambda c: Input(order.index(c)) if isinstance(c, _Cell) else c
    )


def _numbered(wanted: list[Term]) -> dict[Term, int]:
    """Those and all that they need, in the order in which they were made."""
    needed = set(wanted)
    while wanted:  # a network is deeper than Python's stack
        new = set(wanted.pop().operands) - needed
        needed |= new
        wanted += new
    return {term: n for n, term in enumerate(sorted(needed, key=lambda term: term.order))}


def _writes(node: fx.Node) -> bool:
    """`inplace` may also come by position."""
    return is_in_place(node) or is_spelt(operation(node))


def _stamp(term: Term, dtype: torch.dtype, node: str) -> None:
    """Gives the terms that one node made its name, and those without a dtype its result's."""
    if not term.node and term.op is not None and not isinstance(term.op, Input):
        term.dtype, term.node = term.dtype or dtype, node
        for operand in term.operands:
            _stamp(operand, dtype, node)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return found


def _views(call: Callable[[Tensor], Any], x: Tensor, results: Sequence[Tensor]) -> list[View]:
    """Read from what the call does to a tensor whose only stride is 1, for each axis in turn."""
    unit = [[int(a == k) for a in range(x.dim())] for k in range(x.dim())]
    probes = [tensors_in(call(torch.empty_strided(x.shape, s, device="meta"))) for s in unit]
    return [
        View(
            tuple(result.shape),
            tuple(int(probe[i].storage_offset()) for probe in probes),
            tuple(
                tuple(
                    s * (n > 1 and size > 1)
                    for n, s in zip(result.shape, probe[i].stride(), strict=True)
                )
                for probe, size in zip(probes, x.shape, strict=True)
            ),
        )
        for i, result in enumerate(results)
    ]
