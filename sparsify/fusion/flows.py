"""Proposes the nodes between layers, in groups as large as can run at one place."""

import collections
import functools
from collections.abc import Container, Iterator

from torch import fx

from sparsify.fusion.proposal import Proposal, layer_at
from sparsify.fusion.safety import feeds_itself
from sparsify.passes.aliasing import Aliasing
from sparsify.passes.hide_layouts import FREE
from sparsify.passes.nodes import joined
from sparsify.passes.views import SPLITS
from sparsify.runtime.describing import COPIES, RESHAPES, STRIDED_VIEWS, is_describable
from sparsify.runtime.operations import FRESH, is_in_place, is_shape_query, operation
from sparsify.runtime.part import TracedPart
from sparsify.runtime.partition import between, has_effects
from sparsify.runtime.spellings import is_spelt

_SPLITS = SPLITS | {"unbind"}


def may_fuse(node: fx.Node) -> bool:
    name = operation(node)
    is_known = is_spelt(name) or name in RESHAPES | COPIES | STRIDED_VIEWS or _is_size(node)
    return node.op != "call_module" and is_known and name != "assume" and is_describable(node)


def propose_flows(
    part: TracedPart, views: Container[fx.Node], excluded: Container[fx.Node]
) -> Iterator[Proposal]:
    """`views` are the nodes that made no new memory in a run."""
    aliasing = Aliasing(part)
    nodes = [n for n in part.graph.nodes if n.op not in ("placeholder", "get_attr", "output")]
    barriers = {n for n in nodes if has_effects(n) and not _only_replaces(n, aliasing)}
    members = {n for n in nodes if may_fuse(n) and n not in barriers and n not in excluded}
    # A value whose pieces are read elsewhere is wanted whole, and may then lie in a join.
    for node in [n for n in members if operation(n) in _SPLITS]:
        if not all(members.issuperset(piece.users) for piece in node.users):
            members -= {node, *node.users}
    places = _places(nodes, members, barriers)
    groups: dict[fx.Node, set[fx.Node]] = {}
    for node in filter(members.__contains__, nodes):
        earlier = [
            groups[x] for x in node.all_input_nodes if x in groups and places[x] == places[node]
        ]
        # Sizes and views of what lies outside are left there, and so come as arguments.
        if earlier or not (_is_size(node) or (node in views and not is_in_place(node))):
            group = {node}.union(*earlier)
            groups |= dict.fromkeys(group, group)
    for group in {id(group): group for group in groups.values()}.values():
        for node in sorted(group, reverse=True):
            is_piece = operation(node) == "getitem" and node.args[0] in group
            is_trailing = node in views and group.isdisjoint(node.users)
            if is_trailing and not (is_in_place(node) or is_piece):
                group.remove(node)
        yield flow_proposal(part, frozenset(group))


def around_layers(flow: Proposal) -> Iterator[Proposal]:
    """The flow with the layer that alone reads it, and with each layer that it alone reads."""
    part, results = flow.part, [node for node in flow.outputs if not _is_size(node)]
    if len(results) != 1:
        return
    candidates = [node for node in flow.inputs if flow.nodes.issuperset(node.users)]
    readers = [user for user in results[0].users if user not in flow.nodes]
    if len(readers) == 1 and results[0] not in readers[0].args[1:]:
        candidates += readers
    for node in filter(functools.partial(layer_at, part), candidates):
        proposal = flow_proposal(part, flow.nodes | {node})
        passed = between(min(proposal.nodes), max(proposal.nodes))
        is_undisturbed = all(n in flow.nodes or not has_effects(n) for n in passed)
        if is_undisturbed and not feeds_itself(proposal):
            yield proposal


def flow_proposal(
    part: TracedPart, nodes: frozenset[fx.Node], free: Container[fx.Node] | None = None
) -> Proposal:
    """By default, an output is `free` to come in NHWC if a reader gains, and none could tell."""
    ordered = sorted(nodes)
    read = dict.fromkeys(value for node in ordered for value in node.all_input_nodes)
    inputs = tuple(node for node in read if node not in nodes and node.op != "get_attr")
    outputs = tuple(node for node in ordered if not nodes.issuperset(node.users))

    def is_free(node: fx.Node) -> bool:
        readers = [user for user in node.users if user not in nodes and not is_shape_query(user)]
        convolves = [layer_at(part, reader, "conv2d") is not None for reader in readers]
        wants_images = any(convolves) or any(joined(r) or operation(r) in _SPLITS for r in readers)
        return wants_images and (bool(node.meta.get(FREE)) or all(convolves))

    positions = tuple(
        position
        for position, node in enumerate(outputs)
        if (is_free(node) if free is None else node in free)
    )
    layers = tuple(filter(None, (layer_at(part, node) for node in ordered)))
    return Proposal(part, nodes, inputs, outputs, layers, None, free=positions)


def _places(
    nodes: list[fx.Node], members: set[fx.Node], barriers: set[fx.Node]
) -> dict[fx.Node, tuple[int, int]]:
    """The barriers before each node, and a level. A path out of a group leads to a higher one."""
    places: dict[fx.Node, tuple[int, int]] = collections.defaultdict(lambda: (0, 0))
    passed = 0
    for node in nodes:
        passed += node in barriers
        level = max((places[value][1] for value in node.all_input_nodes), default=0)
        places[node] = passed, level + (node not in members)
    for node in reversed(nodes):  # as late as its readers, if that lets it join them
        wanted = {places[user] for user in node.users}
        may_move = node in members and members.issuperset(node.users) and not _is_size(node)
        if may_move and len(wanted) == 1 and min(wanted)[0] == places[node][0]:
            places[node] = min(wanted)
    return places


def _only_replaces(node: fx.Node, aliasing: Aliasing) -> bool:
    """It writes over a value that is no view, and that nothing else ever reads."""
    target = node.args[0] if is_in_place(node) and is_describable(node) else None
    if not isinstance(target, fx.Node) or aliasing.sole_reader(target) is not node:
        return False
    is_whole = target.op == "call_module" or operation(target) in FRESH | {"restore"}
    return is_whole and aliasing.may_skip_write(node)


def _is_size(node: fx.Node) -> bool:
    return bool(node.meta.get("from_shapes"))
