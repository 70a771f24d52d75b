"""Which rearrangements of a freshly compiled graph nobody could notice."""

from sparsify.fusion.proposal import Proposal
from sparsify.passes.hide_layouts import FREE
from sparsify.runtime.operations import is_in_place
from sparsify.runtime.partition import CAPTURABLE, between, has_effects


def is_safe(proposal: Proposal) -> bool:
    """The nodes may all run at the last one's place, and give their results in NHWC."""
    nodes = proposal.nodes
    for node in between(min(nodes), max(nodes)):
        # A member may overwrite another's value, which is then never made, or one that nothing
        # reads afterwards, which `hide_layouts` has proved of every free node.
        is_writer = node in nodes and is_in_place(node)
        writes_inside = is_writer and (node.args[0] in nodes or node.meta.get(FREE))
        if has_effects(node) and not (writes_inside and node.meta.get(CAPTURABLE)):
            return False
    is_free = proposal.ranks.gives_rows or all(node.meta.get(FREE) for node in proposal.outputs)
    return is_free and not feeds_itself(proposal)


def feeds_itself(proposal: Proposal) -> bool:
    """Whether a node outside lies on a path from one member to another."""
    downstream = set(proposal.nodes)
    for node in between(min(proposal.nodes), max(proposal.nodes)):
        if not downstream.isdisjoint(node.all_input_nodes):
            downstream.add(node)
    return not downstream.isdisjoint(proposal.arguments)
