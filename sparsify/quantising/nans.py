"""Carries NaN around the 8-bit part of a graph, in which no byte can stand for it."""

import contextlib
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.passes.nodes import example, layer_of
from sparsify.quantising.observing import Watched
from sparsify.quantising.rewriting import add_call
from sparsify.runtime import functions
from sparsify.runtime.operations import ELEMENTWISE, IGNORE_VALUES, VIEWS, is_in_place, operation
from sparsify.runtime.part import TracedPart
from sparsify.support.modes import has_global_hooks

# A NaN that these take away must not count.
_FILTERS = ("nan_to_num", "where", "masked_fill", "fmax", "fmin", "getitem", "select", "narrow")


def carry_nans(part: TracedPart, mixed: Container[fx.Node]) -> None:
    """Looks for NaN where values enter the graph, and puts it back where they leave.

    In the `mixed` values, one sample's NaN reaches others.
    """
    sources: dict[fx.Node, set[fx.Node]] = {}  # the entries that each value depends on
    hidden: dict[fx.Node, set[fx.Node]] = {}  # those that it depends on through 8 bits
    exits: list[fx.Node] = []
    for node in part.graph.nodes:
        ignores_values = node.meta.get("from_shapes") or operation(node) in IGNORE_VALUES
        inputs = [] if ignores_values else node.all_input_nodes
        sources[node] = set().union(*map(sources.__getitem__, inputs))
        hidden[node] = set().union(*map(hidden.__getitem__, inputs))
        layer = layer_of(part, node)
        is_python = node.op == "call_module" and layer is None
        if node.op == "output" or is_python:
            exits += inputs
            hidden[node] = set()
        elif inputs and (is_in_place(node) or node.meta.get("writes_all")):
            kept = hidden[inputs[0]] if operation(node) in ELEMENTWISE else set()
            exits += [value for value in inputs[1:] if hidden[value] - kept]
        is_filtered = operation(node) in _FILTERS and not hidden[node] and _is_data(node)
        if node.op == "placeholder" or is_python or is_filtered:
            sources[node] = {node} if _is_data(node) else set()
        if operation(node) == "quantise" or getattr(layer, "formats", None):
            hidden[node] = sources[node]

    owners: set[fx.Node] = set()
    for node in (waiting := list(dict.fromkeys(exits))):
        if not hidden[node] or node.meta.get("from_shapes"):
            continue
        if not _is_data(node):
            waiting += [value for value in node.all_input_nodes if value not in waiting]
        elif is_in_place(node) or operation(node) in VIEWS - {"restore", "einsum"}:
            waiting.append(node.all_input_nodes[0])  # so that views stay views of each other
        else:
            owners.add(node)
    flags: dict[fx.Node, fx.Node] = {}
    for owner in sorted(owners):
        marked, readers = owner, [u for u in owner.users if not u.meta.get("from_shapes")]
        for entry in sorted(hidden[owner]):
            flags[entry] = flags.get(entry) or _flags_of(part, entry)
            by_sample = (owner.args[0] if operation(owner) == "dequantise" else owner) not in mixed
            before = max(marked, flags[entry]).next
            args = marked, flags[entry], by_sample
            marked = add_call(functions.with_nans, args, before, example(owner))
        for reader in readers:
            reader.replace_input_with(owner, marked)


class MixingProbe:
    """Runs each graph also with NaN in the first sample of its inputs, to see where that spreads.

    A user's own code never sees those values.
    """

    def __init__(self) -> None:
        self.mixed: set[fx.Node] = set()

    def run(self, part: TracedPart, *tensors: Tensor) -> Any:
        if part.is_pure and not (part.calls_python or has_global_hooks()):
            with contextlib.suppress(Exception):  # it may insist on finite values
                Watched(part, self._watch).run(*tensors)
        return part.run_graph(*tensors)

    def _watch(self, node: fx.Node, value: Any, earlier: Mapping[fx.Node, Any]) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.dim()):
            return value
        if node.op == "placeholder":
            value = value.clone()
            value[:1] = torch.nan
        elif value[1:].isnan().any():
            self.mixed.add(node)
        return value


def _is_data(node: fx.Node) -> bool:
    x = example(node)
    is_here = node.meta.get("on_device") and node.meta.get("from_values", True)
    return x is not None and x.is_floating_point() and bool(is_here)


def _flags_of(part: TracedPart, entry: fx.Node) -> fx.Node:
    """Infinity counts too, unless the model may mean it, as in a mask."""
    readers = (user for user in entry.users if user.args[:1] == (entry,))
    is_read = any(layer_of(part, user) or operation(user) == "quantise" for user in readers)
    last = part.graph.find_nodes(op="placeholder")[-1] if entry.op == "placeholder" else entry
    x = entry.meta["example"]
    return add_call(functions.nans_in, (entry, is_read), last.next, x.new_empty(x.shape[:1]))
