"""Which values may share memory, and who reads and writes them when."""

import bisect
from collections import defaultdict

from torch import fx

from sparsify.passes.ambiguous_layouts import NEEDS_PIXELS, NEVER_LAST
from sparsify.passes.nodes import layer_of
from sparsify.runtime.operations import FRESH, VIEWS, is_in_place, is_shape_query, operation
from sparsify.runtime.part import TracedPart


class Aliasing:
    """Errs towards sharing: only listed operations are trusted to return new memory.

    Inputs, constants and whatever a Python part has seen are all taken as one piece of outside
    memory, which any Python part may write to.
    """

    def __init__(self, part: TracedPart) -> None:
        self.position = {node: index for index, node in enumerate(part.graph.nodes)}
        self._outside = part.graph.output_node()  # any node that is no value will do
        self._parents = {node: node for node in self.position}
        writes: list[tuple[fx.Node, fx.Node]] = []
        for node in part.graph.nodes:
            if node.op != "output" and not node.meta.get("from_shapes"):
                shared, written = self._effects(part, node)
                for other in shared:
                    self._parents[self._memory(node)] = self._memory(other)
                writes += [(node, target) for target in written]
        self._writes: dict[fx.Node, list[int]] = defaultdict(list)
        for node, target in writes:
            self._writes[self._memory(target)].append(self.position[node])
        self._members: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in self.position:
            self._members[self._memory(node)].append(node)

    def _effects(self, part: TracedPart, node: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
        """What `node`'s value may share memory with, and what `node` may write to."""
        inputs = [value for value in node.all_input_nodes if not value.meta.get("from_shapes")]
        if node.op in ("placeholder", "get_attr") or operation(node) in ("recall", "remember"):
            return [self._outside], []
        if layer_of(part, node) is not None:
            return [], []
        if node.op == "call_module":
            return [self._outside, *inputs], [self._outside]
        if node.meta.get("writes_all"):
            return inputs, inputs
        if is_in_place(node):
            return inputs[:1], inputs[:1]
        if operation(node) in FRESH:
            return [], []
        return (inputs[:1] if operation(node) in VIEWS - {"einsum"} else inputs), []

    def _memory(self, node: fx.Node) -> fx.Node:
        while (parent := self._parents[node]) is not node:
            self._parents[node] = self._parents[parent]
            node = self._parents[node]
        return node

    def sole_reader(self, node: fx.Node) -> fx.Node | None:
        """The only node that sees `node`'s elements. Others may still ask for its shape."""
        readers = [user for user in node.users if not is_shape_query(user)]
        return readers[0] if len(readers) == 1 and readers[0].op != "output" else None

    def is_written(self, value: fx.Node, after: fx.Node, before: fx.Node | None = None) -> bool:
        writes = self._writes[self._memory(value)]
        first = bisect.bisect_right(writes, self.position[after])
        return first < len(writes) and (before is None or writes[first] < self.position[before])

    def may_skip_write(self, writer: fx.Node) -> bool:
        """Whether nobody would notice if the in-place `writer` returned new memory instead."""
        memory, now = self._memory(writer), self.position[writer]
        earlier = (m for m in self._members[memory] if self.position[m] < now)
        return not self.is_outside(writer) and all(
            self.position[user] <= now for member in earlier for user in member.users
        )

    def is_outside(self, node: fx.Node) -> bool:
        return self._memory(node) is self._memory(self._outside)

    def has_outside_effects(self) -> bool:
        return bool(self._writes[self._memory(self._outside)])

    def move_before(self, node: fx.Node, anchor: fx.Node) -> None:
        anchor.prepend(node)
        self.position[node] = self.position[anchor]

    def add_view(self, view: fx.Node, base: fx.Node, anchor: fx.Node) -> None:
        """Takes note of a new node, which lies just before `anchor`."""
        self.position[view], self._parents[view] = self.position[anchor], base
        self._members[self._memory(base)].append(view)

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Gives `new` all of `old`'s readers, and with them its writes, and erases `old`."""
        new.meta |= {key: True for key in (NEVER_LAST, NEEDS_PIXELS) if old.meta.get(key)}
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)
        if new not in self.position:
            self.position[new], self._parents[new], self._members[new] = (
                self.position[old],
                new,
                [new],
            )
        kept, merged = self._memory(old), self._memory(new)
        if kept is not merged:
            self._parents[merged] = kept
            self._members[kept] += self._members.pop(merged)
            self._writes[kept] = sorted(self._writes[kept] + self._writes.pop(merged, []))
