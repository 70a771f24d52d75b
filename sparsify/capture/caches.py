"""Traces a model that caches by size, as a graph that holds for every size.

From the state that one call leaves, `forward` is traced three times over:

1. Comparisons with the cached sizes are made to fail, which fills the caches with traced values.
2. Comparisons with those values are made to fail too. This run is the graph. It is a function of
   the input alone only if it uses nothing else that the first run left.
3. Nothing is forced. This shows which sizes a hit compares, and that a hit computes the same.
"""

import collections
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from sparsify.capture import bytecode
from sparsify.capture.copying import has_hooks
from sparsify.capture.first_run import STATEFUL
from sparsify.capture.observer import Key, Scope
from sparsify.capture.sizes import Number, Pieces, Untraceable
from sparsify.capture.subject import Leeway, StartAgain, Subject
from sparsify.capture.tracer import STAND_INS, Tracer, is_plain_data
from sparsify.runtime.functions import assume
from sparsify.runtime.guard import Read, is_literal, is_same
from sparsify.runtime.operations import is_shape_query, operation
from sparsify.runtime.source_cache import Place, SourceCache, Step, Test
from sparsify.support.structure import Container, Frozen, Slot, Structure, build, flatten

_FILLING, _MISSING, _HITTING = range(3)


@dataclass
class _Store:
    read: Read  # of the attribute or item, or for a dict's new entry, of its length
    key: Any
    value: Any


@dataclass
class _Group:
    """What one failed comparison led to."""

    site: bytecode.Site | None
    stores: list[_Store] = field(default_factory=list)
    has_written: bool = False  # anything, even a constant


class CacheTracer(Tracer):
    """Raises `Untraceable` unless all that the modules keep of their inputs' sizes is a cache."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject, Leeway.BRANCHES, is_warm=True)
        self.cached: set[Key] = set()
        self.caching: set[nn.Module] = set()
        self.culprits: set[nn.Module] = set()  # of those that miss, if the trace fails
        self._run = _FILLING
        self._groups: list[list[_Group]] = [[], [], []]  # by run
        self._latest: dict[Scope, _Group] = {}
        self._assigned: set[tuple[Scope, Key]] = set()
        self._branches: set[bytecode.Site] = set()  # ordinary ones
        self._comparisons: list[tuple[fx.Node, fx.Node]] = []  # a hit's: what is cached, and new
        self._hashes: list[collections.Counter[bytecode.Site]] = [
            collections.Counter() for _ in range(3)
        ]
        self._found: collections.Counter[bytecode.Site] = collections.Counter()
        self._dicts: dict[int, Any] = {}  # by id, the form of their keys

    @property
    def depends_on_shapes(self) -> bool:
        return True

    # ---------------------------------------------------------------------------- the runs

    def _call_root(self, run: Callable[[], Any]) -> Any:
        try:
            run()
        finally:
            self._forget_a_false_lead()
        self._run, self._scopes, self.branches, self._cached_calls = _MISSING, [], {}, []
        result = run()
        cached_calls = list(self._cached_calls)
        with self._aside():
            caches = list(map(self._describe, self._groups[_MISSING]))
            outputs = self._outputs(result)
        self._run, self.written = _HITTING, []
        again = run()
        self._cached_calls = cached_calls
        with self._aside():
            self._conclude(caches, outputs, self._outputs(again))
        return result

    def _forget_a_false_lead(self) -> None:
        """A comparison whose failure changes nothing is an ordinary branch."""
        groups = self._groups[_FILLING]
        for site in (group.site for group in groups if group.site):
            if not any(group.has_written for group in groups if group.site == site):
                self._subject.plain_branches.add(site)
                raise StartAgain

    def call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """A failure may follow from what was forced, so it says nothing about the child."""
        if not self._may_inline(module):
            raise Untraceable(STATEFUL)
        self._stack.append(module)
        try:
            return self._inline(module, args, kwargs, has_hooks(module))
        finally:
            self._stack.pop()

    def annotate(self, node: fx.Node, value: Any) -> None:
        super().annotate(node, value)
        node.meta["run"] = self._run
        inputs = node.all_input_nodes
        node.meta["is_cached"] = any(map(self._is_cached, inputs))
        node.meta["is_left_over"] = bool(inputs) and all(map(self._is_left_over, inputs))

    def _is_cached(self, node: Any) -> bool:
        """Whether it follows from what an earlier run left."""
        if not isinstance(node, fx.Node) or node.op == "placeholder":
            return False
        return bool(node.meta["is_cached"] or node.meta["run"] < self._run)

    def _is_left_over(self, node: Any) -> bool:
        """From that alone, unlike a feature map to which an earlier cache has been added."""
        return self._is_cached(node) and (node.meta["is_left_over"] or node.meta["run"] < self._run)

    # -------------------------------------------------------------- comparisons and lookups

    def outcome_of(self, test: Number, frame: types.FrameType) -> bool | None:
        node, site = test.traced, bytecode.site_of(frame)
        sides = node.args if node.target in (operator.eq, operator.ne) else ()
        cached = [side for side in sides if self._is_left_over(side)]
        if self._run == _FILLING:
            return self._fail(test, site) if self._may_test_a_cache(test, frame) else None
        if not self._is_cached(node):
            self._branches |= {site} if self._run == _MISSING else set()
            return None
        if self._run == _MISSING:
            if len(cached) != 1:
                raise Untraceable(STATEFUL)
            return self._fail(test, site)
        if site in self._hashes[_HITTING]:
            self._found[site] += 1
        elif site not in self._branches and not bytecode.is_checking(frame):
            new = [side for side in sides if isinstance(side, fx.Node) and side not in cached]
            if len(cached) != 1 or len(new) != 1 or test.example != (node.target is operator.eq):
                raise Untraceable(STATEFUL)
            self._comparisons.append((cached[0], new[0]))  # type: ignore[arg-type]
        return bool(test.example)

    def _fail(self, test: Number, site: bytecode.Site) -> bool:
        self._assign(scope := self._open[-1])
        self.culprits.add(self._stack[-1])
        self._groups[self._run].append(group := _Group(site))
        self._latest[scope] = group
        return test.traced.target is operator.ne

    def hash_of(self, size: Number, frame: types.FrameType) -> int | None:
        """Unlike the true one, so that a dict has only the entries of this run, or the last."""
        is_ours = str(frame.f_globals.get("__name__")).startswith("sparsify.")
        if self.is_recording and not is_ours:
            if not self._may_fill_a_dict(frame) or _is_hashed_once(size, frame.f_locals.values()):
                raise Untraceable(STATEFUL)
            self._hashes[self._run][bytecode.site_of(frame)] += 1
        return hash((size.example, size.traced.meta["run"] == _FILLING))

    # ------------------------------------------------------------------------------ stores

    def _judge(self, scope: Scope) -> None:
        if scope.refusal:
            raise Untraceable(scope.refusal)
        self._assign(scope)
        self._latest.pop(scope, None)
        self._judge_reads(scope)

    def _assign(self, scope: Scope) -> None:
        """Gives what has been stored since a comparison last failed to that one's group."""
        with self._aside():
            for key, read, now in list(scope.written()):
                if now is read.value or (scope, key) in self._assigned:
                    continue
                self.culprits.add(self._stack[-1])
                self._latest.get(scope, _Group(None)).has_written = True
                if read.is_shared:
                    raise Untraceable(STATEFUL)
                if read.how == "length" and isinstance(read.owner, dict):
                    self._assign_entries(read)
                elif not _is_equal(now, read.value):
                    raise Untraceable(STATEFUL)  # such as a count of the misses
                elif any(map(self.is_traced, _leaves(now))):
                    self._assigned.add((scope, key))
                    if scope not in self._latest:
                        self._latest[scope] = _Group(None)
                        self._groups[self._run].append(self._latest[scope])
                    self._latest[scope].stores.append(_Store(read, read.key, now))
                    self.caching.add(self._stack[-1])

    def _assign_entries(self, length: Read) -> None:
        groups = self._groups[self._run]
        known = {id(store.key) for group in groups for store in group.stores}
        for key, value in list(dict.items(length.owner))[length.value :]:
            if not any(isinstance(leaf, Number) for leaf in _leaves(key)):
                raise Untraceable(STATEFUL)
            if id(key) not in known:
                groups.append(_Group(None, [_Store(length, key, value)]))
                self._dicts[id(length.owner)] = _form_of(key)
                self.caching.add(self._stack[-1])

    def _describe(self, group: _Group) -> tuple[list[tuple[Key, Place]], list[Any]]:
        """Its places, and the graph's values that their slots stand for."""
        if not group.stores:
            raise Untraceable(STATEFUL)  # a miss takes more than one comparison
        pairs = [(s.key, s.value if _is_entry(s) else s.read.now()) for s in group.stores]
        whole, held = flatten(pairs, STAND_INS)
        assert isinstance(whole, Container)
        places = []
        for store, pair in zip(group.stores, whole.items, strict=True):
            assert isinstance(pair, Container) and store.read.parent is not None
            how = "item" if _is_entry(store) else store.read.how
            if not is_plain_data(pair) or not (
                _is_entry(store) or isinstance(pair.items[0], Frozen)
            ):
                raise Untraceable(STATEFUL)
            place = Place(*self._path_of(store.read.parent), how, *pair.items)
            places.append((_key_of(store.read), place))
            self.cached.add(_key_of(store.read))
        values = list(map(self._argument, held))
        if any(isinstance(v, Pieces) for v in held) or any(n.meta["from_values"] for n in values):
            raise Untraceable(STATEFUL)
        return places, values

    def _path_of(self, read: Read) -> tuple[str, tuple[Step, ...]]:
        if isinstance(read.value, nn.Module) and read.value in self._subject.paths:
            return self._subject.paths[read.value], ()
        if read.parent is None or read.how not in ("attribute", "item") or not is_literal(read.key):
            raise Untraceable(STATEFUL)
        module, steps = self._path_of(read.parent)
        return module, (*steps, (read.how, read.key))

    # ------------------------------------------------------------------------- the verdict

    def _outputs(self, result: Any) -> tuple[Structure, list[Any]]:
        structure, values = flatten(result, STAND_INS)
        return structure, [self._argument(v) if self.is_traced(v) else None for v in values]

    def _conclude(self, caches: list[Any], on_a_miss: Any, on_a_hit: Any) -> None:
        nodes = [node for node in self.graph.nodes if node.op != "placeholder"]
        missing, hitting = ([n for n in nodes if n.meta["run"] == r] for r in (_MISSING, _HITTING))
        kept = [node for node in missing if not node.meta["is_cached"]]
        numbers = _value_numbers(self.graph)
        stored = {node for _, values in caches for node in values}
        assumed = {numbers[node] for node in kept if node.target is assume}
        reused = {value for node in hitting for value in node.all_input_nodes}.intersection(missing)
        is_a_cache = (
            on_a_miss[0] == on_a_hit[0]
            and list(map(numbers.get, on_a_miss[1])) == list(map(numbers.get, on_a_hit[1]))
            # A miss does nothing with the old contents but compare their sizes.
            and all(node.meta["from_shapes"] for node in set(missing) - set(kept))
            and not any(node.target is assume for node in set(missing) - set(kept))
            and {*stored, *on_a_miss[1]} <= {*kept, *self.graph.find_nodes(op="placeholder")}
            and all(numbers[node] in assumed for node in hitting if node.target is assume)
            and all(node in kept for _, _, values in self._cached_calls for node in values)
            and reused <= stored
            and not any(n.meta["is_cached"] or n in reused for n in self.written)
            and self._finds_all_that_it_looks_up()
        )
        if not is_a_cache:
            raise Untraceable(STATEFUL)
        same = {numbers[node]: node for node in reversed(kept)}
        same |= {numbers[node]: node for node in self.graph.find_nodes(op="placeholder")}

        def counterpart(node: fx.Node) -> fx.Node:
            if numbers[node] not in same:
                if not node.meta["from_shapes"]:
                    raise Untraceable(STATEFUL)
                same[numbers[node]] = self.graph.node_copy(node, counterpart)
            return same[numbers[node]]

        every_call = {_key_of(s.read) for group in self._groups[_HITTING] for s in group.stores}
        unused = self._comparisons
        for stores, values in caches:
            # What a hit stores too is no part of the miss, unless it is what the next call tests.
            keyed = [
                place
                for key, place in stores
                if key not in every_call or any(_locate(n, [place], values) for n, _ in unused)
            ]
            found = [(_locate(pair[0], keyed, values), pair) for pair in unused]
            probes = [(where, counterpart(new)) for where, (_, new) in found if where]
            tests = [Test(*where, len(values) + i) for i, (where, _) in enumerate(probes)]
            unused = [pair for where, pair in found if not where]
            if keyed and not tests and isinstance(keyed[0].key, Frozen):
                raise Untraceable(STATEFUL)
            self._remember(keyed, tests, [*values, *(probe for _, probe in probes)])
            self._remember([place for _, place in stores if place not in keyed], [], values)
        if unused:
            raise Untraceable(STATEFUL)
        for node in sorted(set(nodes) - set(kept), reverse=True):
            self.graph.erase_node(node)

    def _remember(self, places: list[Place], tests: list[Test], values: list[Any]) -> None:
        if places:
            self._end_with(SourceCache(places, tests), values)

    def _finds_all_that_it_looks_up(self) -> bool:
        """A fixed table has no entry under our hashes, though it may have one under the true."""
        on_a_miss, on_a_hit = self._hashes[_MISSING], self._hashes[_HITTING]
        return all(self._found[site] >= count for site, count in on_a_hit.items()) and all(
            map(bytecode.is_subscript, on_a_miss.keys() - on_a_hit.keys())
        )

    def _reject_kept_values(self) -> None:
        """They are in the caches, since a hit has used no others."""

    def _is_guarded(self, read: Read) -> bool:
        """A cache's own contents are checked when it is next used."""
        for step in read.lineage():
            form = self._dicts.get(id(step.owner))
            is_entry = form is not None and (step.how == "length" or _form_of(step.key) == form)
            if is_entry or _key_of(step) in self.cached or self._is_a_stand_in(step):
                return False
        return id(read.value) not in self._dicts and super()._is_guarded(read)

    def _is_a_stand_in(self, read: Read) -> bool:
        return isinstance(read.value, STAND_INS) and self.is_traced(read.value)


def _leaves(value: Any) -> list[Any]:
    return flatten(value, STAND_INS, strict=False)[1]


def _is_equal(now: Any, then: Any) -> bool:
    """With the example's values for the stand-ins."""

    def plain(value: Any) -> Any:
        structure, leaves = flatten(value, STAND_INS, strict=False)
        return build(structure, [v if isinstance(v, Tensor) else v.example for v in leaves])

    (ours, mine), (theirs, others) = (flatten(plain(v), strict=False) for v in (now, then))
    return ours == theirs and all(map(is_same, mine, others))


def _is_entry(store: _Store) -> bool:
    return store.read.how == "length"


def _form_of(key: Any) -> Any:
    """Alike for the keys of all sizes."""
    if isinstance(key, tuple):
        return tuple(map(_form_of, key))
    return int if isinstance(key, int | float) else key


def _key_of(read: Read) -> Key:
    return id(read.owner), read.how, read.key


def _value_numbers(graph: fx.Graph) -> dict[Any, int]:
    """Equal for nodes that compute alike. Constants are left to the check against eager."""
    numbers: dict[Any, int] = {}
    table: dict[str, int] = {}
    for node in graph.nodes:
        operands = fx.map_arg((node.args, node.kwargs), lambda value: f"%{numbers[value]}")
        what = node.meta["example"] if node.op == "get_attr" else node.target
        numbers[node] = table.setdefault(repr((what, operands)), len(table))
    return numbers


def _locate(
    node: fx.Node, places: list[Place], values: list[Any]
) -> tuple[int, tuple[Any, ...], int | None] | None:
    """Where a number is held: by itself, or as a size of a tensor."""
    axis: Any = None
    if node not in values:
        node, axis = _as_a_size(node)
    for number, place in enumerate(places):
        for indices, position in _slots_of(place.value):
            if values[position] is node:
                return number, indices, axis
    return None


def _as_a_size(node: Any) -> tuple[Any, int | None]:
    """The tensor and the axis."""
    operands: list[Any] = [*node.args, *node.kwargs.values(), None]
    name, (whole, *rest) = operation(node), operands
    if name == "len":
        return whole, 0
    is_item = name == "getitem" and is_shape_query(whole)
    if (is_item or name == "size") and type(rest[0]) is int:
        return whole.args[0] if is_item else whole, rest[0]
    return None, None


def _slots_of(structure: Structure, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, int]]:
    if isinstance(structure, Slot):
        yield path, structure.position
    elif isinstance(structure, Container):
        keys = structure.keys or range(len(structure.items))
        for key, item in zip(keys, structure.items, strict=True):
            yield from _slots_of(item, (*path, key))


def _is_hashed_once(size: Number, variables: Iterable[Any]) -> bool:
    """From Python 3.14 a tuple keeps its hash, so later lookups by a variable would go unseen."""
    return sys.version_info >= (3, 14) and any(
        any(item is size for item in value) or _is_hashed_once(size, value)
        for value in variables
        if isinstance(value, tuple) and type(value).__hash__ is tuple.__hash__
    )
