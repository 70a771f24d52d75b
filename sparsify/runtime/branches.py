"""Independent branches, recorded side by side in a CUDA graph."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from sparsify.runtime.cuda_graphs import capturing
from sparsify.runtime.partition import CAPTURABLE, between, extract, has_effects


class SideBySide(nn.Module):
    """Gives every branch all the values, and returns each one's result.

    Each stream keeps memory of its own, so the first branch stays on the forking stream.

    Memory is safe without `record_stream`. The inputs outlive the join, and a side stream reuses
    what it freed only after the next fork. The first branch is recorded last, so that no other
    gets what it freed. That needs one forking stream, so anywhere but in a capture they take turns.
    """

    def __init__(self, branches: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        self.branches = branches

    def forward(self, *values: Any) -> list[Any]:
        first, *others = self.branches
        if (streams := capturing.get()) is None:
            results = [branch(*values)[0] for branch in others]
            return [first(*values)[0], *results]
        main, *sides = streams[: len(self.branches)]
        results = []
        for side in sides:
            side.wait_stream(main)
        try:
            for index, branch in enumerate(others):
                with torch.cuda.stream(sides[index % len(sides)]):
                    results.append(branch(*values)[0])
            return [first(*values)[0], *results]
        finally:
            for side in sides:
                main.wait_stream(side)


def gather_branches(module: fx.GraphModule) -> None:
    """From the end, so that the widest fork is taken; forks inside a branch stay in order."""
    graph = module.graph
    for meeting in reversed(list(graph.nodes)):
        branches = [] if meeting._erased else _branches(meeting)
        if len(branches) < 2:
            continue
        members = {node for branch in branches for node in branch}
        read = dict.fromkeys(value for node in sorted(members) for value in node.all_input_nodes)
        inputs = [node for node in read if node not in members and node.op != "get_attr"]
        bodies = [extract(module, branch, inputs, branch[-1:]).forward for branch in branches]
        name = f"_beside_{meeting.name}"
        module.add_module(name, SideBySide(bodies))
        with graph.inserting_before(meeting):
            call = graph.call_module(name, tuple(inputs))
            call.meta[CAPTURABLE] = True
            for position, branch in enumerate(branches):
                result = graph.call_function(operator.getitem, (call, position))
                result.meta[CAPTURABLE] = True
                meeting.replace_input_with(branch[-1], result)
        for node in sorted(members, reverse=True):
            graph.erase_node(node)
    module.recompile()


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
