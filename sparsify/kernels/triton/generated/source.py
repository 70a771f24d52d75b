"""The text of one kernel, as it is written line by line.

Sizes, strides and numbers become arguments, so that layers and calls of other sizes share the
compiled code. Nothing of the model but those reaches the text.
"""

import contextlib
import math
import struct
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparsify.ir.activations import Activation
from sparsify.ir.primitives import Shape
from sparsify.kernels.triton.generated.indexing import Atom, Digit, Index, combine

_TILE = frozenset(
    ("row", "column", "depth", "down")
)  # these counters run past the end in a last tile
_HEADER = """import triton
import triton.language as tl

from sparsify.kernels.triton.generated.programs import *
from sparsify.kernels.triton.programs import activate, await_inputs, block_index, multiply


@triton.jit
"""


class Buffer(NamedTuple):
    tensor: int  # among the inputs, the constants, the results and the scratch, in that order
    strides: Shape
    offset: int = 0


class Bound(NamedTuple):
    """That `low <= index < high`."""

    value: Index
    low: int
    high: int

    @property
    def always_holds(self) -> bool:
        return self.low <= self.value.offset and self.value.largest < self.high

    @property
    def never_holds(self) -> bool:
        return self.value.largest < self.low or self.high <= self.value.offset


@dataclass(frozen=True)
class Launch:
    source: str
    blocks: int
    tensors: tuple[int, ...]
    integers: tuple[int, ...]
    constants: dict[str, Any]
    warps: int
    stages: int


class Source:
    """`runs` are the counters along which some access is contiguous, as a first draft found.

    Only what depends on those is marked as a multiple of a vector, which Triton needs to widen an
    access. Every mark makes the text suit fewer sizes.
    """

    def __init__(self, runs: frozenset[str] = frozenset(), vector: int = 8) -> None:
        self.runs, self._vector = runs, vector
        self.found_runs: set[str] = set()
        self.addresses: list[Index] = []  # of the loads
        self.lines: list[str] = []
        self.indent = 1
        self.even: set[str] = set()  # counters whose last tile is full
        self._tensors: dict[int, str] = {}
        self._integers: list[int] = []
        self._activations: dict[Activation, str] = {}
        self._names: dict[Hashable, str] = {}

    def write(self, line: str) -> None:
        self.lines.append("    " * self.indent + line)

    def assign(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = name = f"v{len(self.lines)}"
            self.write(f"{name} = {expression}")
        return self._names[expression]

    def integer(self, value: int, multiple: int = 1) -> str:
        self._integers.append(value // multiple)
        name = f"n{len(self._integers) - 1}"
        return name if multiple == 1 else f"({name} * {multiple})"

    def size(self, value: int, roots: Iterable[str]) -> str:
        """An integer that meets values which depend on `roots`."""
        is_marked = not self.runs.isdisjoint(roots)
        return self.integer(value, math.gcd(self._vector, value) if is_marked else 1)

    def number(self, value: float) -> str:
        try:
            packed = struct.pack("f", value)
        except OverflowError:
            packed = struct.pack("f", math.copysign(math.inf, value))
        return self.assign(f"number({self.integer(struct.unpack('i', packed)[0])})")

    def activation(self, activation: Activation) -> str:
        return self._activations.setdefault(activation, f"A{len(self._activations)}")

    def index(self, index: Index, multiple: int | None = None) -> str:
        """With a `multiple`, every term but a contiguous one is marked as that."""
        if (index, multiple) not in self._names:

            def text(value: int) -> str:
                return self.integer(value, multiple) if multiple else self.size(value, index.roots)

            terms = [self._atom(a) + (f" * {text(f)}" if f != 1 else "") for a, f in index.terms]
            terms += [text(index.offset)] if index.offset or not terms else []
            self._names[index, multiple] = self.assign(" + ".join(terms))
        return self._names[index, multiple]

    def holds(self, bounds: Iterable[Bound]) -> str:
        """Empty if they always do."""
        tests = [self._bound(bound) for bound in bounds if not bound.always_holds]
        return self.assign(" & ".join(tests)) if len(tests) > 1 else "".join(tests)

    def load(self, buffer: Buffer, position: Sequence[Index], bounds: Sequence[Bound]) -> str:
        return self.assign(f"widened({self.as_stored(buffer, position, bounds)})")

    def as_stored(self, buffer: Buffer, position: Sequence[Index], bounds: Sequence[Bound]) -> str:
        self.addresses.append(address := combine(position, buffer.strides, buffer.offset))
        pointer, mask = self._access(buffer.tensor, address, bounds)
        return f"tl.load({pointer}{mask and f', {mask}, 0.0'})"

    def store(
        self,
        buffer: Buffer,
        position: Sequence[Index],
        value: str,
        counters: Iterable[str],
        bounds: Sequence[Bound] = (),
    ) -> None:
        """`counters` are those along which `value` may vary."""
        address = combine(position, buffer.strides, buffer.offset)
        pointer, mask = self._access(buffer.tensor, address, bounds, counters)
        self.write(
            f"tl.store({pointer}, narrowed({value}, {self._tensors[buffer.tensor]}), {mask})"
        )

    @contextlib.contextmanager
    def loop(self, head: str) -> Iterator[None]:
        self.write(f"for {head}:")
        before, self.indent = dict(self._names), self.indent + 1
        yield
        self._names, self.indent = before, self.indent - 1

    def finish(self, blocks: int, tile: dict[str, int], warps: int, stages: int = 1) -> Launch:
        constants = {**tile, **{name: value for value, name in self._activations.items()}}
        names = [*self._tensors.values(), *(f"n{i}" for i in range(len(self._integers)))]
        names += [f"{name}: tl.constexpr" for name in (*constants, "WIDE", "OVERLAP")]
        text = "\n".join([f"{_HEADER}def generated({', '.join(names)}):", *self.lines, ""])
        arguments = tuple(self._tensors), tuple(self._integers)
        return Launch(text, blocks, *arguments, constants, warps, stages)

    def _access(
        self, tensor: int, address: Index, bounds: Sequence[Bound], counters: Iterable[str] = ()
    ) -> tuple[str, str]:
        name = self._tensors.setdefault(tensor, f"t{len(self._tensors)}")
        run = [a for a, f in address.terms if f == 1 and getattr(a, "divisor", 1) == 1][:1]
        others = [factor for atom, factor in address.terms if atom not in run]
        self.found_runs.update(*(atom.roots for atom in run))
        multiple = math.gcd(self._vector, address.offset, *others) if run else 1
        roots = _TILE & address.roots.union(counters, *(bound.value.roots for bound in bounds))
        spread = [f"{root} * 0" for root in sorted(roots - address.roots)]
        tests = [*(f"{root}_inside" for root in sorted(roots - self.even)), self.holds(bounds)]
        offsets = " + ".join([self.index(address, multiple), *spread])
        return f"{name} + ({offsets})", " & ".join(filter(None, tests))

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Digit):
            return atom.name

        def text(value: int) -> str:
            return str(value) if value in (2, 4) else self.size(value, atom.roots)

        if atom not in self._names:
            quotient = self.index(atom.of)
            if atom.divisor > 1:
                key = atom.of, "//", atom.divisor
                if key not in self._names:
                    self._names[key] = self.assign(f"{quotient} // {text(atom.divisor)}")
                quotient = self._names[key]
            if atom.wraps:
                quotient = self.assign(f"{quotient} % {text(atom.size)}")
            self._names[atom] = quotient
        return self._names[atom]

    def _bound(self, bound: Bound) -> str:
        if bound not in self._names:
            index, low, high = bound
            value, tests = self.index(index), []
            if index.offset < low:
                tests.append(f"({value} >= {self.size(low, index.roots) if low else 0})")
            if index.largest >= high:
                tests.append(f"({value} < {self.size(high, index.roots)})")
            self._names[bound] = self.assign(" & ".join(tests))
        return self._names[bound]
