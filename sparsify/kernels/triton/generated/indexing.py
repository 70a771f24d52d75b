"""Integer expressions for a kernel's addresses, kept free of divisions where the sizes allow."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sparsify.ir.primitives import Shape


@dataclass(frozen=True)
class Variable:
    name: str
    size: int  # in every lane that counts, it is below this and not negative
    roots: frozenset[str]  # the kernel's own counters that it depends on


@dataclass(frozen=True)
class Digit:
    """`of // divisor % size`, where the remainder is needed only if it `wraps`."""

    of: "Index"
    divisor: int
    size: int
    wraps: bool

    @property
    def roots(self) -> frozenset[str]:
        return self.of.roots


Atom = Variable | Digit


@dataclass(frozen=True)
class Index:
    """A constant plus positive multiples of atoms."""

    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(atom: Atom) -> "Index":
        return Index(((atom, 1),)) if atom.size > 1 else Index()

    @property
    def roots(self) -> frozenset[str]:
        return frozenset().union(*(atom.roots for atom, _ in self.terms))

    @property
    def largest(self) -> int:
        return self.offset + sum((atom.size - 1) * factor for atom, factor in self.terms)

    def shifted(self, amount: int) -> "Index":
        return Index(self.terms, self.offset + amount)

    def digit(self, divisor: int, size: int, wraps: bool) -> "Index":
        if size == 1:
            return Index()
        whole, part = self._split(divisor)
        if (wraps and whole.largest + part.largest // divisor >= size) or (
            wraps and whole.offset < 0
        ):
            _, kept = self._split(divisor * size)
            if kept.largest >= divisor * size:
                return Index.of(Digit(kept, divisor, size, True))
            whole, part = kept._split(divisor)
        if part.largest < divisor:
            return whole
        count = size if whole == Index() else part.largest // divisor + 1
        return combine([whole, Index.of(Digit(part, divisor, count, False))], (1, 1))

    def digits(self, sizes: Sequence[int]) -> list["Index"]:
        """The position in a row-major array of `sizes`, of which this is a flat index."""
        return [
            self.digit(math.prod(sizes[axis + 1 :]), size, math.prod(sizes[:axis]) > 1)
            for axis, size in enumerate(sizes)
        ]

    def _split(self, divisor: int) -> tuple["Index", "Index"]:
        """`a` and `b`, where this is `a * divisor + b` and `b` is never negative."""
        whole = tuple((atom, f // divisor) for atom, f in self.terms if f % divisor == 0)
        part = tuple((atom, f) for atom, f in self.terms if f % divisor)
        return Index(whole, self.offset // divisor), Index(part, self.offset % divisor)


def counter(name: str, size: int) -> Index:
    return Index.of(Variable(name, size, frozenset([name])))


def combine(indices: Iterable[Index], factors: Iterable[int], offset: int = 0) -> Index:
    """Their weighted sum, with neighbouring digits of one number put together again."""
    terms: dict[Atom, int] = {}
    for index, factor in zip(indices, factors, strict=True):
        offset += index.offset * factor
        for atom, own in index.terms if factor else ():
            terms[atom] = terms.get(atom, 0) + own * factor
    digits = [atom for atom in terms if isinstance(atom, Digit)]
    for high, low in itertools.permutations(digits, 2):
        is_next = high.of == low.of and low.wraps and high.divisor == low.divisor * low.size
        if is_next and terms[high] == terms[low] * low.size:
            both = Digit(low.of, low.divisor, low.size * high.size, high.wraps)
            merged = Index.of(both) if both.divisor > 1 or both.wraps else both.of
            rest = tuple(term for term in terms.items() if term[0] not in (high, low))
            return combine([Index(rest, offset), merged], (1, terms[low]))
    return Index(tuple(terms.items()), offset)


def flattened(position: Sequence[Index], sizes: Sequence[int]) -> Index:
    return combine(position, [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))])


def reshaped(position: Sequence[Index], shape: Shape, source: Shape) -> tuple[Index, ...]:
    """Where the element at `position` in `shape` lies in `source`. Unchanged axes stay apart."""
    found: list[Index] = []
    first = 0
    for end in range(1, len(shape) + 1):
        size = math.prod(shape[:end])
        ends = [n for n in range(len(found), len(source) + 1) if math.prod(source[:n]) == size]
        if ends:
            flat = flattened(position[first:end], shape[first:end])
            found += flat.digits(source[len(found) : ends[-1]])
            first = end
    return (*found, *[Index()] * (len(source) - len(found)))
