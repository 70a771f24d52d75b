"""Spells `nn.MultiheadAttention` as projections, which become layers, around torch's attention."""

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.context import Context
from sparsify.passes.nodes import add_constant, constant, example
from sparsify.passes.strides import Strides, leader
from sparsify.passes.views import permutation
from sparsify.runtime.operations import operation
from sparsify.runtime.part import TracedPart

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_BATCH_FIRST = (1, 0, 2)
_INPUTS = ("query", "key", "value")
_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
_WEIGHTS = ("in_proj_weight", "in_proj_bias", "out_proj_weight", "out_proj_bias", *_SEPARATE)


def open_attention(part: TracedPart, context: Context) -> None:
    nodes = [n for n in part.graph.nodes if operation(n) == "multi_head_attention_forward"]
    strides = Strides(part, Aliasing(part)) if nodes else None
    for node in nodes:
        call = _SIGNATURE.bind(*node.args, **node.kwargs)
        call.apply_defaults()
        if strides and _can_open(part, node, call.arguments):
            with part.graph.inserting_before(node):
                _Attention(part, node, call.arguments).replace(strides)


def _can_open(part: TracedPart, node: fx.Node, call: dict[str, Any]) -> bool:
    is_extended = call["add_zero_attn"] or any(
        call[name] is not None for name in ("bias_k", "bias_v", "static_k", "static_v")
    )
    masks = [call[name] for name in ("attn_mask", "key_padding_mask") if call[name] is not None]
    operands = [call[name] for name in _INPUTS] + masks
    return (
        not (is_extended or (call["training"] and call["dropout_p"]))
        and type(call["num_heads"]) is int
        and all(call[name] is None or constant(part, call[name]) is not None for name in _WEIGHTS)
        and all((x := example(v)) is not None and x.is_floating_point() for v in operands)
        and not any(value.meta["is_squeezed"] for value in operands)
        and [user.args[1:] for user in node.users] in ([(0,)], [(0,), (1,)])
    )


class _Attention:
    """Between the projections, values are (batch, heads, tokens, features), as views."""

    def __init__(self, part: TracedPart, node: fx.Node, call: dict[str, Any]) -> None:
        self._part, self._node, self._call = part, node, call
        self._result, *others = node.users
        self._weights = next((user for user in others if user.users), None)
        self._heads = call["num_heads"]

    def replace(self, strides: Strides) -> None:
        call, result = self._call, self._result
        attended, weights = self._attend(*self._projected())
        is_batched, turn = _like(result).dim() == 3, next(iter(result.users), result)
        if not is_batched:
            rows = self._view(self._view(attended, "select", 0, 0), "transpose", 0, 1)
        elif (
            len(result.users) == 1
            and permutation(turn) == _BATCH_FIRST
            and _may_differ(turn, strides)
        ):
            rows, result = self._view(attended, "transpose", 1, 2), turn
        else:
            rows = self._view(attended, "permute", 2, 0, 1, 3)
        rows = self._view(rows, "flatten", -2)
        if copy := _made_contiguous(result):  # as a layer's result is
            copy.replace_all_uses_with(result)
            self._part.graph.erase_node(copy)
        result.replace_all_uses_with(
            self._linear(rows, call["out_proj_weight"], call["out_proj_bias"])
        )
        if weights is not None and self._weights:
            weights = self._view(weights, "mean", 1) if call["average_attn_weights"] else weights
            self._weights.replace_all_uses_with(
                weights if is_batched else self._view(weights, "select", 0, 0)
            )
        inputs = self._node.all_input_nodes
        for old in dict.fromkeys((result, *self._node.users, self._node)):
            self._part.graph.erase_node(old)
        for old in inputs:
            if permutation(old) and not old.users:
                self._part.graph.erase_node(old)

    def _projected(self) -> list[fx.Node]:
        """The query, key and value. Neighbours that read one tensor share a layer."""
        call, found = self._call, list[fx.Node]()
        inputs, is_packed = [call[name] for name in _INPUTS], not call["use_separate_proj_weight"]
        while (first := len(found)) < 3:
            x, count = inputs[first], 1
            while is_packed and first + count < 3 and _is_same(inputs[first + count], x):
                count += 1
            weight = call[_SEPARATE[first]]
            if is_packed:
                weight = self._thirds(call["in_proj_weight"], first, count)
            bias = call["in_proj_bias"] and self._thirds(call["in_proj_bias"], first, count)
            is_turned = permutation(x) == _BATCH_FIRST
            rows = self._linear(x.all_input_nodes[0] if is_turned else x, weight, bias)
            heads = self._view(rows, "unflatten", -1, (count * self._heads, -1))
            if _like(x).dim() == 2:
                heads = self._view(heads, "unsqueeze", 1)
            heads = self._view(heads, "permute", *((0, 2, 1, 3) if is_turned else (1, 2, 0, 3)))
            found += [
                self._view(heads, "narrow", 1, i * self._heads, self._heads) for i in range(count)
            ]
        return found

    def _attend(self, q: fx.Node, k: fx.Node, v: fx.Node) -> tuple[fx.Node, fx.Node | None]:
        call, like = self._call, _like(q)
        is_causal = call["is_causal"] and not (call["key_padding_mask"] or call["need_weights"])
        mask = None if is_causal else self._mask()
        # With weights, a query whose keys are all masked gives NaN, where the fused kernel gives 0.
        if not call["need_weights"] or (mask is None and not self._weights):
            arguments = q, k, v, mask, 0.0, bool(is_causal)
            return self._emit(F.scaled_dot_product_attention, arguments, like.shape), None
        shape = (*like.shape[:3], _like(k).shape[2])
        scaled = self._emit(operator.mul, (q, like.shape[3] ** -0.5), like.shape)
        scores = self._emit(torch.matmul, (scaled, self._view(k, "transpose", 2, 3)), shape)
        scores = scores if mask is None else self._emit(operator.add, (scores, mask), shape)
        weights = self._emit(F.softmax, (scores, -1), shape)
        return self._emit(torch.matmul, (weights, v), like.shape), weights

    def _mask(self) -> fx.Node | None:
        mask, padding = self._call["attn_mask"], self._call["key_padding_mask"]
        if mask is not None and _like(mask).dim() == 3:
            mask = self._view(mask, "unflatten", 0, (-1, self._heads))
        if padding is None:
            return mask  # type: ignore[no-any-return]
        for _ in range(2):
            padding = self._view(padding, "unsqueeze", -2)
        if mask is None:
            return padding  # type: ignore[no-any-return]
        shape = torch.broadcast_tensors(_like(mask), _like(padding))[0].shape
        return self._emit(operator.add, (mask, padding), shape)

    def _thirds(self, whole: fx.Node, first: int, count: int) -> fx.Node:
        tensor = constant(self._part, whole)
        assert tensor is not None
        size = len(tensor) // 3
        own = tensor.narrow(0, first * size, count * size)
        return whole if count == 3 else add_constant(self._part, self._node, own.clone(), whole)

    def _linear(self, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> fx.Node:
        return self._emit(F.linear, (x, weight, bias), (*_like(x).shape[:-1], len(_like(weight))))

    def _emit(self, function: Any, args: tuple[Any, ...], shape: tuple[int, ...]) -> fx.Node:
        node = self._part.graph.call_function(function, args)
        node.meta = {**self._result.meta, "example": _like(self._result).new_empty(shape)}
        return node

    def _view(self, x: fx.Node, method: str, *args: Any) -> fx.Node:
        node = self._part.graph.call_method(method, (x, *args))
        node.meta = {**self._result.meta, "example": getattr(_like(x), method)(*args)}
        return node


def _is_same(a: fx.Node, b: fx.Node) -> bool:
    return a is b or (permutation(a) == permutation(b) == _BATCH_FIRST and a.args[0] is b.args[0])


def _made_contiguous(node: fx.Node) -> fx.Node | None:
    users = list(node.users)
    is_copy = len(users) == 1 and operation(users[0]) == "contiguous" and not users[0].kwargs
    return users[0] if is_copy else None


def _may_differ(turn: fx.Node, strides: Strides) -> bool:
    """Whether the result may be contiguous with the batch first."""
    is_addend = all(operation(u) == "add" and leader(u) not in (turn, None) for u in turn.users)
    return is_addend or strides.is_unseen(turn) or _made_contiguous(turn) is not None


def _like(node: fx.Node) -> Tensor:
    like = example(node)
    assert like is not None
    return like
