"""Gathers the independent branches that meet at a node, so that they can run side by side."""

import operator

from torch import fx

from sparsify.fusion.safety import between, has_effects
from sparsify.runtime.branches import SideBySide
from sparsify.runtime.partition import CAPTURABLE, extract


def gather_branches(twin: fx.GraphModule) -> None:
    """From the end, so that the widest fork is taken; forks inside a branch stay in order."""
    graph = twin.graph
    for meeting in reversed(list(graph.nodes)):
        branches = [] if meeting._erased else _branches(meeting)
        if len(branches) < 2:
            continue
        members = {node for branch in branches for node in branch}
        read = dict.fromkeys(value for node in sorted(members) for value in node.all_input_nodes)
        inputs = [node for node in read if node not in members and node.op != "get_attr"]
        bodies = [extract(twin, branch, inputs, branch[-1:]).forward for branch in branches]
        name = f"_beside_{meeting.name}"
        twin.add_module(name, SideBySide(bodies))
        with graph.inserting_before(meeting):
            call = graph.call_module(name, tuple(inputs))
            call.meta[CAPTURABLE] = True
            for position, branch in enumerate(branches):
                result = graph.call_function(operator.getitem, (call, position))
                result.meta[CAPTURABLE] = True
                meeting.replace_input_with(branch[-1], result)
        for node in sorted(members, reverse=True):
            graph.erase_node(node)
    twin.recompile()


def _branches(meeting: fx.Node) -> list[list[fx.Node]]:
    """For each operand that has a kernel to itself: the nodes that nothing else needs."""
    if len(meeting.all_input_nodes) < 2:
        return []
    branches = []
    for operand in meeting.all_input_nodes:
        own, waiting = {meeting}, [operand]
        while waiting:
            node = waiting.pop()
            readers = own if node is operand else own - {meeting}
            is_value = node.op in ("placeholder", "get_attr")
            if node not in own and not is_value and readers.issuperset(node.users):
                own.add(node)
                waiting += node.all_input_nodes
        if any(node.op == "call_module" for node in own - {meeting}):
            branches.append(sorted(own - {meeting}))
    passed = between(min(branch[0] for branch in branches), meeting.prev) if branches else []
    return [] if any(map(has_effects, passed)) else branches
