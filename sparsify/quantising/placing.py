"""Decides which values have 8 bits, given the layers that do."""

from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field

from torch import fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.any_layout import FREE
from sparsify.passes.nodes import example, layer_of
from sparsify.passes.views import SPLITS
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import JOINS, MOVES, is_in_place, operation
from sparsify.runtime.part import TracedPart

_SELECTIONS = SPLITS | {"getitem", "narrow", "select", "unbind"}
_VIEWS = _SELECTIONS | frozenset(
    """view reshape flatten unflatten squeeze unsqueeze permute transpose swapaxes movedim
    contiguous restore fake_quantise""".split()  # noqa: SIM905
)
_AVERAGES = ("avg_pool2d", "adaptive_avg_pool2d", "mean")


@dataclass
class Placement:
    layers: Collection[fx.Node]
    made: set[fx.Node] = field(default_factory=set)  # their nodes give 8 bits
    converted: set[fx.Node] = field(default_factory=set)  # floating, and then quantised
    rounded: set[fx.Node] = field(default_factory=set)  # those of which only the bytes are read

    def is_stored(self, value: fx.Node) -> bool:
        """Whether all of its readers get it from 8 bits."""
        return value in self.made or value in self.rounded


class Placer:
    """A value has 8 bits if an 8-bit layer wants that, and no floating layer reads it."""

    def __init__(self, part: TracedPart) -> None:
        self.part, self.nodes, aliasing = part, list(part.graph.nodes), Aliasing(part)
        self.volatile = {node for node in self.nodes if aliasing.is_written(node, after=node)}
        self.moves: dict[fx.Node, list[fx.Node]] = {}
        for node in self.nodes:
            if node not in self.volatile and (operands := self._moved_by(node)):
                self.moves[node] = operands

    def layer(self, node: fx.Node) -> FusedLayer:
        layer = layer_of(self.part, node)
        assert isinstance(layer, FusedLayer)
        return layer

    def place(self, layers: Collection[fx.Node], measured: Container[fx.Node]) -> Placement:
        """Only the outputs of `measured` layers have a range if no layer takes them as input."""
        wanted, refused = self._wishes(layers)
        found = Placement(layers)
        for node in self.nodes:
            may_round = node not in refused and node not in self.volatile
            takers = [self.takes_bytes(u, node, layers) for u in readers_of(node)]
            if node in layers:
                averages = (operation(user) in _AVERAGES for user in readers_of(node))
                is_enough = node in measured and all(map(max, takers, averages))
                is_made = may_round and (node in wanted or is_enough)
            elif node in self.moves:
                is_cheap = all(map(found.is_stored, self.moves[node]))
                is_piece = example(self.moves[node][0]) is None
                is_wanted = node in wanted and (is_cheap or operation(node) not in _SELECTIONS)
                is_made = (
                    is_cheap
                    if is_piece
                    else may_round and (is_wanted or (is_cheap and all(takers)))
                )
            else:
                is_made = False
            if is_made:
                found.made.add(node)
                found.converted.update(v for v in self.moves.get(node, ()) if v not in found.made)
            elif node in wanted and may_round and node.meta.get(FREE) and _is_image(node):
                found.rounded.add(node)
            if node in layers and node.args[0] not in found.made:
                found.converted.add(node.all_input_nodes[0])
        found.converted |= found.rounded
        return found

    def groups(self, placement: Placement) -> list[list[fx.Node]]:
        """Values that are moved into each other, and so share what their bytes mean."""
        moved = ({node, *self.moves.get(node, ())} for node in placement.made)
        return connected([*moved, *({node} for node in placement.converted)])

    def takes_bytes(self, user: fx.Node, value: fx.Node, layers: Container[fx.Node]) -> bool:
        """A border is added to the residual, which is then a floating one."""
        return user in layers and (value not in user.args[1:] or self.layer(user).border is None)

    def _wishes(self, layers: Container[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
        """The values that are wanted in 8 bits, and those that must not have them."""
        wanted, exact, refused = set[fx.Node](), set[fx.Node](), set[fx.Node]()
        for node in reversed(self.nodes):
            if operation(node) == "fake_quantise" and node in self.moves:
                wanted.add(node)
            for user in readers_of(node):
                passes_on = user in self.moves and user in wanted and user not in refused
                if passes_on or (user in layers and user.args[0] is node):
                    wanted.add(node)
                is_floating = user not in layers and layer_of(self.part, user) is not None
                if is_floating or (user in self.moves and user in exact):
                    exact.add(node)
                # Unless it is free, a floating reader could tell that its strides have changed.
                is_taken = passes_on or self.takes_bytes(user, node, layers)
                if node in exact or not (is_taken or node.meta.get(FREE)):
                    refused.add(node)
        return wanted, refused

    def _moved_by(self, node: fx.Node) -> list[fx.Node]:
        name, out = operation(node), example(node)
        operands = [value for value in node.all_input_nodes if not value.meta.get("from_shapes")]
        if name not in MOVES | _VIEWS or is_in_place(node) or node.meta.get("from_shapes"):
            return []
        if not operands or (name not in JOINS and operands != list(node.args[:1])):
            return []
        given = [example(value) for value in operands]
        if given[0] is None:
            return operands if name == "getitem" and operands[0] in self.moves else []
        dtypes = {x if x is None else x.dtype for x in (*given, *([] if out is None else [out]))}
        is_floating = dtypes == {given[0].dtype} and given[0].is_floating_point()
        is_here = all(value.meta["on_device"] for value in operands)
        return operands if is_floating and is_here and _only_moves(node) else []


def connected(links: Iterable[set[fx.Node]]) -> list[list[fx.Node]]:
    """The unions of those that overlap, in the graph's order."""
    groups: dict[fx.Node, set[fx.Node]] = {}
    for link in links:
        group = link.union(*(groups.get(node, ()) for node in link))
        groups |= dict.fromkeys(group, group)
    return sorted(map(sorted, {id(group): group for group in groups.values()}.values()))


def readers_of(node: fx.Node) -> Iterator[fx.Node]:
    """Those that see its elements."""
    return (user for user in node.users if not user.meta.get("from_shapes"))


def _is_image(node: fx.Node) -> bool:
    return (x := example(node)) is not None and len(x.shape) == 4


def _only_moves(node: fx.Node) -> bool:
    if operation(node) == "interpolate":
        mode = node.kwargs.get("mode", (*node.args[3:], "nearest")[0])
        return _is_image(node) and str(mode) in ("nearest", "nearest-exact")
    if operation(node) == "pad":
        mode = node.kwargs.get("mode", (*node.args[2:], "constant")[0])
        return str(mode) == "constant" and not node.kwargs.get("value", (*node.args[3:], 0)[0])
    return True
