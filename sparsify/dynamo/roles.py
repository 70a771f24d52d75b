"""Sorts the nodes of dynamo's graph, in which weights are inputs like any other."""

import contextlib
import enum
import itertools
import re
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from sparsify.runtime.convention import signature_of
from sparsify.runtime.operations import FRESH, VIEWS, is_in_place, operation, unlisted

_RANDOM = frozenset(
    "rand randn rand_like randn_like randint randperm bernoulli multinomial rrelu".split()  # noqa: SIM905
)
# Where torch's builtins, which have no signature, take their `training`.
_TRAINING_AT = {"dropout": 2, "alpha_dropout": 2, "feature_alpha_dropout": 2, "batch_norm": 5}
_NEED_PYTHON = frozenset(("item", "tolist", "cpu"))


class Role(enum.Enum):
    CONSTANT = enum.auto()  # a weight, or computed from weights alone
    GIVEN = enum.auto()  # an input, or a value that could be computed at the very start
    STEP = enum.auto()  # sparsify can trace it
    BARRIER = enum.auto()  # it runs as dynamo left it, between two segments


def roles_of(graph: fx.Graph) -> dict[fx.Node, Role]:
    roles = _roles(graph, set())
    # What may be written to is no constant, and neither is anything that it may be a view of.
    waiting = [
        value
        for node, role in roles.items()
        if node.op != "output"
        for value in (node.all_input_nodes if role is Role.BARRIER else _written_by(node))
    ] + _constants_from_another_mode(roles)
    variable: set[fx.Node] = set()
    while waiting:
        if (node := waiting.pop()) not in variable:
            variable.add(node)
            may_share = roles[node] is Role.CONSTANT or operation(node) in VIEWS
            waiting += node.all_input_nodes if may_share else _written_by(node)
    return _roles(graph, variable)


def may_switch_modes(node: fx.Node, roles: dict[fx.Node, Role]) -> bool:
    """As the ends of a `no_grad` or `autocast` block do."""
    values = map(value_of, (node, *node.all_input_nodes))
    has_data = any(isinstance(value, Tensor | torch.SymInt | torch.SymFloat) for value in values)
    return roles[node] is Role.BARRIER and not has_data


def _constants_from_another_mode(roles: dict[fx.Node, Role]) -> list[fx.Node]:
    """A constant is computed where it is read, which must make no difference."""
    switches = itertools.accumulate(int(may_switch_modes(node, roles)) for node in roles)
    mode = dict(zip(roles, switches, strict=True))
    return [
        node
        for node, role in roles.items()
        if role is Role.CONSTANT and node.op != "placeholder"
        if any(mode[user] != mode[node] for user in node.users if user.op != "output")
    ]


def _roles(graph: fx.Graph, variable: set[fx.Node]) -> dict[fx.Node, Role]:
    roles: dict[fx.Node, Role] = {}
    # A layer's weight that is written to, as by a mask in place, and all that may share its memory.
    # A piece compares its weights when it is called, so the writes need only stay outside it.
    rewritten: set[fx.Node] = set()
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if node.op == "placeholder":
            is_weight = _is_registered(node) or _is_plain_attribute(node)
            if is_weight and node in variable and any(_weighs(node, user) for user in node.users):
                rewritten.add(node)
            is_constant = is_weight and (node not in variable or node in rewritten)
            roles[node] = Role.CONSTANT if is_constant else Role.GIVEN
        elif not rewritten.isdisjoint(inputs) and not (
            _is_traceable(node) and all(_weighs(n, node) for n in rewritten.intersection(inputs))
        ):
            roles[node] = Role.BARRIER
            if _written_by(node) or not _is_traceable(node) or operation(node) not in FRESH:
                rewritten.add(node)
        elif _reads_a_python_float(node):
            roles[node] = Role.GIVEN
        elif not _is_traceable(node):
            roles[node] = Role.BARRIER
        elif not inputs:
            roles[node] = Role.GIVEN
        elif all(roles[value] is Role.CONSTANT for value in inputs) and not _written_by(node):
            roles[node] = Role.CONSTANT if rewritten.isdisjoint(inputs) else Role.BARRIER
        else:
            roles[node] = Role.STEP
    return roles


def value_of(node: fx.Node) -> Any:
    """A fake tensor, a symbolic number, or a tuple of them."""
    return node.meta.get("example_value")


def is_training(node: fx.Node) -> bool:
    """Whether it is dropout, or a norm that learns from the batch."""
    if node.target is F.batch_norm and _argument(node, "running_mean") is None:
        return False  # it has nothing to learn, and always uses the batch
    by_name = _argument(node, "training") or _argument(node, "train")
    is_builtin = node.target is getattr(torch, operation(node), None)
    position = _TRAINING_AT.get(operation(node), len(node.args))
    return bool(by_name or (is_builtin and any(node.args[position : position + 1])))


def _is_registered(node: fx.Node) -> bool:
    value = value_of(node)
    is_static = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    source = str(getattr(getattr(node, "_dynamo_source", None), "name", ""))
    is_owned = isinstance(value, nn.Parameter) or (
        is_static and bool(re.search(r"\._(buffers|parameters)\[[^][]*\]$", source))
    )
    return is_owned and value.layout == torch.strided and not value.is_quantized


def _weighs(node: fx.Node, user: fx.Node) -> bool:
    """Whether `user` is a convolution or Linear, and `node` its weight or bias."""
    is_layer = operation(user) == "linear" or operation(user).startswith("conv")
    return is_layer and user.all_input_nodes[0] is not node


def _is_plain_attribute(node: fx.Node) -> bool:
    """A layer's weight, or the mask in `self.weight * self.mask`, that is not registered."""

    def masks_a_weight(user: fx.Node) -> bool:
        others = [value for value in user.all_input_nodes if value is not node]
        is_product = operation(user) == "mul" and len(others) == 1
        return is_product and others[0].op == "placeholder" and _is_registered(others[0])

    is_attribute = "Attr" in type(getattr(node, "_dynamo_source", None)).__name__
    if not (is_attribute and isinstance(value := value_of(node), Tensor)):
        return False
    return all(_weighs(node, u) or (value.dim() > 1 and masks_a_weight(u)) for u in node.users)


def _reads_a_python_float(node: fx.Node) -> bool:
    """With dynamic shapes, dynamo passes floats such as a norm's epsilon as tensors."""
    if node.op != "call_method" or node.target != "item":
        return False
    argument: Any = node.all_input_nodes[0].meta.get("grapharg")
    return bool(getattr(argument, "pass_arg_as_tensor", False)) and not argument.is_tensor


def _is_traceable(node: fx.Node) -> bool:
    if node.op not in ("call_function", "call_method") or unlisted(node, has_python=False):
        return False
    if operation(node) == "scaled_dot_product_attention":
        return not (node.kwargs.get("dropout_p") or any(node.args[4:5]))
    return operation(node) not in _RANDOM | _NEED_PYTHON and "out" not in node.kwargs


def _written_by(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes[:1] if is_in_place(node) or _argument(node, "inplace") else []


def _argument(node: fx.Node, name: str) -> Any:
    if isinstance(node.target, types.FunctionType):
        with contextlib.suppress(TypeError, ValueError):
            call = signature_of(node.target).bind(*node.args, **node.kwargs)
            call.apply_defaults()
            return call.arguments.get(name)
    return node.kwargs.get(name)
