"""Moves the tensors that follow from sizes alone into memos, ahead of the graph's real work.

Those sizes are often a feature map's. A memo finds them from the inputs' shapes, by running the
operations in between on tensors that have no elements.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from sparsify.capture.shape_rules import Rule, blank_dtype, example_of, of_its_input, rules_for
from sparsify.runtime.memo import Memo, blank, recall
from sparsify.runtime.operations import (
    DRAWS,
    FRESH,
    VIEWS,
    is_in_place,
    is_shape_query,
    may_be_captured,
    operation,
)
from sparsify.runtime.part import TracedPart
from sparsify.runtime.source_cache import remember

# These take only a dtype and a device from their tensor.
_FACTORIES = {"new_zeros": torch.zeros, "new_ones": torch.ones, "new_full": torch.full}
_UNREPEATABLE = DRAWS | {"empty", "new_empty", "empty_like", "assume", "remember"}


def hoist_sizes(
    graph: fx.Graph, held: dict[str, Any], hold: Callable[[str, Any], str], device: torch.device
) -> bool:
    """Whether it found any. `hold` adds to what the graph's names stand for, which is `held`."""
    _use_plain_factories(graph, device)
    fixed = _from_sizes(graph)
    wanted = [node for node in graph.nodes if node in fixed and _is_worth_keeping(node, fixed)]
    if not wanted:
        return False
    shapes = _Shapes(graph, fixed)
    stages: dict[fx.Node, list[fx.Node]] = {}
    last_input = graph.find_nodes(op="placeholder")[-1]
    for node in wanted:
        stages.setdefault(max([last_input, *shapes.given_for([node])]), []).append(node)
    memos = [(start, nodes, *shapes.body_for(nodes)) for start, nodes in stages.items()]
    real_work = set(graph.nodes) - fixed
    for start, nodes, body, given in memos:
        part = TracedPart(held, body)
        part.device = device
        with graph.inserting_before(start.next):
            memo = _plain(graph.get_attr(hold("memo", Memo(part))))
            values = _plain(graph.call_function(recall, (memo, *given)))
            items = [graph.call_function(operator.getitem, (values, i)) for i in range(len(nodes))]
            for node, item in zip(nodes, items, strict=True):
                _hand_over(node, item, real_work)
    for node in sorted(_unused(graph, fixed), reverse=True):
        graph.erase_node(node)
    return True


def _plain(node: fx.Node) -> fx.Node:
    flags = ("on_device", "from_shapes", "from_values", "is_squeezed", "writes_all")
    node.meta.update(dict.fromkeys(flags, False), example=None, module="")
    return node


def _use_plain_factories(graph: fx.Graph, device: torch.device) -> None:
    for node in graph.nodes:
        is_call = node.op == "call_method" and node.target in _FACTORIES
        if is_call and node.meta["on_device"] and node.args[0].meta["from_values"]:
            options = {**node.kwargs, "dtype": node.meta["example"].dtype, "device": device}
            node.meta["as_factory"] = _FACTORIES[node.target], node.args[1:], options


def _call_of(node: fx.Node) -> tuple[Any, Any, Any]:
    return node.meta.get("as_factory") or (node.target, node.args, node.kwargs)


def _inputs(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(_call_of(node)[1:], found.append)
    return found


def _from_sizes(graph: fx.Graph) -> set[fx.Node]:
    """The nodes, with constants and sizes, that may be computed before all others."""
    excluded: set[fx.Node] = set()
    while True:
        fixed: set[fx.Node] = set()
        for node in graph.nodes:
            name = operation(node)
            is_pure = name and name not in _UNREPEATABLE and not node.kwargs.get("dropout_p")
            is_size = is_shape_query(node) and example_of(node.args[0]) is not None
            is_constant = node.op == "get_attr" and example_of(node) is not None
            if is_constant or is_size or (is_pure and fixed.issuperset(_inputs(node))):
                fixed |= {node} - excluded
        made = (node for node in fixed if example_of(node) is not None and node.op != "get_attr")
        if not (unsafe := {node for node in made if _is_misused(node, fixed)}):
            return fixed
        excluded |= unsafe


def _aliases(node: fx.Node) -> set[fx.Node]:
    """`node`, and the later values that may share its memory."""
    found = [node]
    for value in found:
        for user in value.users:
            shares = operation(user) not in FRESH or user.meta["writes_all"]
            if is_in_place(user) or operation(user) in VIEWS - {"einsum", "broadcast_tensors"}:
                shares = user.all_input_nodes[0] is value
            is_value = user.op != "output" and not user.meta["from_shapes"]
            if is_value and shares and user.target is not remember and user not in found:
                found.append(user)
    return set(found)


def _writes(node: fx.Node) -> bool:
    return node.op == "call_module" or is_in_place(node) or bool(node.meta.get("writes_all"))


def _is_misused(node: fx.Node, fixed: set[fx.Node]) -> bool:
    """Real work writes to it or reads it before it is complete, or it is a returned view."""
    aliases = _aliases(node)
    writes = [alias for alias in aliases - {node} if _writes(alias)]
    reads = (
        u for a in aliases for u in a.users if u not in fixed and not u.meta.get("from_shapes")
    )
    is_safe = not writes or (fixed.issuperset(writes) and all(r > max(writes) for r in reads))
    is_a_view = operation(node) not in FRESH and _reads_tensors(node)
    return not is_safe or (is_a_view and _is_returned(node))


def _ancestors(nodes: Iterable[fx.Node], fixed: set[fx.Node]) -> set[fx.Node]:
    """Back to the sizes, and with whatever writes to them."""
    found, waiting = set[fx.Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [value for value in _inputs(node) if value in fixed]
            if example_of(node) is not None and node.op != "get_attr":
                waiting += filter(_writes, _aliases(node) & fixed)
    return found


def _is_worth_keeping(node: fx.Node, fixed: set[fx.Node]) -> bool:
    readers = [user for user in node.users if user not in fixed]
    if node.op == "get_attr" or not readers:
        return False
    if any(reader.target is remember for reader in readers):
        return True
    if example_of(node) is None:
        return False
    made = (
        n for n in _ancestors([node], fixed) if example_of(n) is not None and n.op != "get_attr"
    )
    work = [n for n in made if operation(n) not in VIEWS]
    # A view is free, and filling a tensor costs no more than reading one.
    return len(work) > 1 or any(not may_be_captured(n) or _reads_tensors(n) for n in work)


def _reads_tensors(node: fx.Node) -> bool:
    return any(example_of(value) is not None for value in _inputs(node))


def _is_returned(node: fx.Node) -> bool:
    return any(user.op == "output" for alias in _aliases(node) for user in alias.users)


def _hand_over(old: fx.Node, new: fx.Node, real_work: set[fx.Node]) -> None:
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new, lambda user: user.target is remember)
    if example_of(old) is None:
        return  # the work around a number is planned for one size anyway
    if _is_returned(old):  # a caller may change it
        new = new.graph.call_method("clone", (new,))
        new.meta = dict(old.meta)
    old.replace_all_uses_with(new, real_work.__contains__)


def _unused(graph: fx.Graph, fixed: set[fx.Node]) -> set[fx.Node]:
    read = (value for node in graph.nodes if node not in fixed for value in _inputs(node))
    return fixed - _ancestors((value for value in read if value in fixed), fixed)


class _Shapes:
    """Which shapes of the real work follow from which, found by trying the example's."""

    def __init__(self, graph: fx.Graph, fixed: set[fx.Node]) -> None:
        self._fixed = fixed
        self._rules: dict[fx.Node, Rule | None] = {}
        self._given: set[fx.Node] = set(graph.find_nodes(op="placeholder"))

    def given_for(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """The tensors whose shapes a memo of `nodes` has to be told."""
        return sorted(self._needed_by(nodes) & self._given)

    def _needed_by(self, nodes: list[fx.Node]) -> set[fx.Node]:
        found, waiting = set[fx.Node](), list(_ancestors(nodes, self._fixed))
        while waiting:
            if (node := waiting.pop()) in found:
                continue
            found.add(node)
            if node in self._fixed:
                waiting += [*_inputs(node), *_ancestors([node], self._fixed)]
            elif node in self._given or (rule := self._rule_for(node)) is None:
                self._given.add(node)
            else:
                waiting += node.all_input_nodes[: 1 if rule is of_its_input else None]
        return found

    def _rule_for(self, node: fx.Node) -> Rule | None:
        """One that gives its shape, or for a tuple, its items'."""
        if node not in self._rules:
            self._rules[node] = next((r for r in rules_for(node) if self._fits(r, node)), None)
        return self._rules[node]

    def _fits(self, rule: Rule, node: fx.Node) -> bool:
        def stand_in(value: fx.Node) -> Any:
            if (like := example_of(value)) is not None:
                return blank(like.shape, blank_dtype(like))
            if value in self._fixed and "value" in value.meta:
                return value.meta["value"]
            return run(rules_for(value)[-1], value)

        def run(rule: Rule, step: fx.Node) -> Any:
            is_unsafe = _writes(step) and rule is not of_its_input
            if is_unsafe or not operation(step) or "value" in step.meta:
                raise NotImplementedError
            return rule(step, stand_in, _call)

        try:
            result = run(rule, node)
        except Exception:  # its shape depends on values, or the rule is not for it
            return False
        like = example_of(node)
        return like is None or (result.is_meta and result.shape == like.shape)

    def body_for(self, nodes: list[fx.Node]) -> tuple[fx.Graph, list[fx.Node]]:
        needed, body = self._needed_by(nodes), fx.Graph()
        given = sorted(needed & self._given)
        shapes = [body.placeholder(f"shape_{index}") for index in range(len(given))]
        values: dict[fx.Node, fx.Node] = {}
        blanks: dict[fx.Node, fx.Node] = {}

        def emit(target: Any, args: Any, kwargs: Any) -> fx.Node:
            op = "call_function" if callable(target) else "call_method"
            return body.create_node(op, target, args, kwargs)

        def blank_for(node: fx.Node, shape: Any) -> fx.Node:
            return body.call_function(blank, (shape, blank_dtype(node.meta["example"])))

        def as_blank(node: fx.Node) -> fx.Node:
            if node not in blanks and (like := example_of(node)) is not None:
                is_known = node.op == "get_attr"
                shape = tuple(like.shape) if is_known else body.call_method("size", (values[node],))
                blanks[node] = blank_for(node, shape)
            return blanks[node] if node in blanks else values[node]

        def as_value(node: fx.Node) -> fx.Node:
            return values[node] if node in self._fixed else blanks[node]

        blanks.update(zip(given, map(blank_for, given, shapes), strict=True))
        for node in sorted(needed - self._given):
            if node.op == "get_attr":
                values[node] = body.get_attr(str(node.target))
            elif node in self._fixed:
                target, *operands = _call_of(node)
                values[node] = emit(target, *fx.map_arg(operands, as_value))
            elif (rule := self._rule_for(node)) is not None:
                blanks[node] = rule(node, as_blank, emit)
        body.output(tuple(values[node] for node in nodes))
        for constant in body.find_nodes(op="get_attr"):
            if not constant.users:
                body.erase_node(constant)
        return body, given


def _call(target: Any, args: Any, kwargs: Any) -> Any:
    if callable(target):
        return target(*args, **kwargs)
    return getattr(args[0], target)(*args[1:], **kwargs)
