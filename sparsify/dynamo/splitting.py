"""Rewrites dynamo's graph so that each run of nodes with a layer in it is one call."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from sparsify.dynamo.pieces import Piece
from sparsify.dynamo.roles import Role, may_switch_modes
from sparsify.runtime.operations import HOLD_LAYERS, operation

Runner = Callable[[Piece], Callable[..., tuple[Any, ...]]]


def split(
    module: fx.GraphModule, roles: dict[fx.Node, Role], for_layers: Runner, for_masks: Runner
) -> Callable[..., Any]:
    """`module` is left as it is."""
    graph = fx.Graph()
    values: dict[fx.Node, fx.Node] = {}

    def value_for(node: fx.Node) -> fx.Node:
        """Constants are computed only if something outside the pieces reads them."""
        if node not in values:
            values[node] = graph.node_copy(node, value_for)
        return values[node]

    def call(piece: Piece, runner: Runner) -> None:
        run = runner(piece)
        operands = tuple(map(value_for, (*piece.weights, *piece.inputs)))
        results = graph.call_function(lambda *given: run(*given), operands, name="piece")
        for position, node in enumerate(piece.outputs):
            values[node] = graph.call_function(operator.getitem, (results, position))

    (output,) = module.graph.find_nodes(op="output")
    returned = [node for node in output.all_input_nodes if roles[node] is Role.CONSTANT]

    def compute_returned_constants(before: fx.Node) -> None:
        due = [node for node in returned if node < before and node not in values]
        if masked := list(filter(_is_masked_weight, due)):
            call(Piece.of(masked, masked, roles), for_masks)
        for node in due:
            value_for(node)

    for node in module.graph.find_nodes(op="placeholder"):
        value_for(node)
    steps = (node for node, role in roles.items() if role in (Role.STEP, Role.BARRIER))
    for role, group in itertools.groupby(steps, roles.get):
        run = list(group)
        if role is Role.STEP and any(is_layer(node, roles) for node in run):
            inside = set(run)
            outputs = [node for node in run if not inside.issuperset(node.users)]
            call(Piece.of(run, outputs, roles), for_layers)
            continue
        for node in run:
            if node is output or may_switch_modes(node, roles):
                compute_returned_constants(before=node)
            value_for(node)
    return fx.GraphModule(module, graph).forward


def is_layer(node: fx.Node, roles: dict[fx.Node, Role]) -> bool:
    has_weight = any(roles[value] is Role.CONSTANT for value in node.all_input_nodes)
    return has_weight and roles[node] is Role.STEP and operation(node) in HOLD_LAYERS


def _is_masked_weight(node: fx.Node) -> bool:
    """A prune hook sets its module's `weight`, so the graph returns every one of them."""
    return "in apply_mask" in node.meta.get("stack_trace", "")
