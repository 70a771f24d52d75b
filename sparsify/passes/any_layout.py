"""Which nodes may read a value in another layout and dtype than it has in the source model."""

import functools

import torch
from torch import fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.ambiguous_layouts import TRIED
from sparsify.passes.context import Context
from sparsify.passes.nodes import constant, example, layer_of, replace_constant
from sparsify.passes.strides import (
    ALWAYS_CONTIGUOUS,
    FOLLOW_THEIR_INPUT,
    TURNED_RESIDUAL,
    Order,
    Strides,
    is_standard,
    leader,
    pools_to_rows,
)
from sparsify.passes.views import TO_IMAGES, base_of, permutation
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import ELEMENTWISE, JOINS, is_in_place, operation
from sparsify.runtime.part import TracedPart

FREE = "free"  # the key in a node's meta. A pass sets it on a node whose layout is not the source's
# These overflow or underflow too readily to inherit a layer's narrow dtype.
_NEED_RANGE = frozenset(
    ("div", "truediv", "true_divide", "pow", "square", "sqrt", "rsqrt", "reciprocal", "exp", "log")
)
_NEED_ONE_DTYPE = frozenset(("layer_norm", "group_norm", "prelu"))  # for input and parameters
_CONVEX_RESIZING = ("nearest", "nearest-exact", "bilinear")


class Readers:
    def __init__(
        self, part: TracedPart, context: Context, aliasing: Aliasing, strides: Strides
    ) -> None:
        self._part, self._narrows = part, context.dtype
        self._aliasing, self._strides = aliasing, strides
        self._flexible: set[fx.Node] = set()
        self._dtypes: dict[fx.Node, torch.dtype] = {}
        self.views: set[fx.Node] = set()  # that have a free base, if their base is free
        for node in reversed(part.graph.nodes):
            if self.is_always_free(node) or self._is_renaming(node):
                self._flexible.add(node)
            elif (base := base_of(node)) is not None:
                # Strict readers get the same view of a copy, which a write would tell apart.
                is_useful = any(self.takes_freely(user, node) for user in node.users)
                if is_useful and not aliasing.is_written(base, after=base):
                    self.views.add(node)
            elif not is_in_place(node) or aliasing.may_skip_write(node):
                self._flexible.update([node] if self._takes_any_layout(node) else [])

    def is_always_free(self, node: fx.Node) -> bool:
        return isinstance(layer_of(self._part, node), FusedLayer) or bool(node.meta.get(FREE))

    def takes_freely(self, user: fx.Node, value: fx.Node) -> bool:
        """Also, that the strides which `user` has in the source can then still be told."""
        if user in self.views:
            return True
        strides = self._strides
        is_opaque = base_of(value) is not None and strides.order(value) is Order.UNKNOWN
        is_opaque &= not value.meta.get(TURNED_RESIDUAL)
        is_harmless = not is_opaque or strides.ignores(user, value) or strides.is_unseen(user)
        return user in self._flexible and is_harmless

    def adapt(self, node: fx.Node) -> None:
        """Notes the dtype that the free `node` now has, and gives its parameters the same."""
        if self._narrows is None:
            return
        name, operands = operation(node), node.all_input_nodes
        if layer := layer_of(self._part, node):
            self._dtypes[node] = layer.dtype
            return
        if not is_in_place(node) and name in ELEMENTWISE | JOINS | {"max", "min"}:
            tensors = [(v, x.dim()) for v in operands if (x := example(v)) is not None]
            operands = [v for v, rank in tensors if rank] or [v for v, _ in tensors]
        else:
            operands = operands[:1]
        dtype = functools.reduce(torch.promote_types, map(self._dtype, operands))
        self._dtypes[node] = dtype
        for value in node.all_input_nodes[1:] if name in _NEED_ONE_DTYPE else ():
            if (held := constant(self._part, value)) is not None and held.dtype != dtype:
                replace_constant(self._part, node, value, held.to(dtype))

    def _dtype(self, value: fx.Node) -> torch.dtype:
        return self._dtypes.get(value) or value.meta["example"].dtype

    def _is_renaming(self, node: fx.Node) -> bool:
        """A permute back to images of rows that nothing else reads is as good as new memory."""
        if permutation(node) != TO_IMAGES or self._strides.order(node) is not Order.STANDARD:
            return False
        rows = node.all_input_nodes[0]
        return not is_in_place(rows) and self._aliasing.sole_reader(rows) is node

    def _takes_any_layout(self, node: fx.Node) -> bool:
        name, out, narrows = operation(node), example(node), self._narrows
        if out is None or not out.is_floating_point() or node.meta.get("writes_all"):
            return False
        if not is_standard(out) or node.kwargs.get("dtype"):
            return False
        if narrows and name in _NEED_ONE_DTYPE and not self._may_narrow_parameters(node, narrows):
            return False
        # Led by a caller's tensor, the result may have any strides at all; torch knows which.
        is_told = self._strides.order(node) is not Order.UNKNOWN or self._strides.is_unseen(node)
        if name in ELEMENTWISE:
            is_arithmetic = name in ("add", "sub", "mul")
            keeps_range = (
                len(node.all_input_nodes) > 1 if is_arithmetic else name not in _NEED_RANGE
            )
            return is_told and leader(node) is not None and (keeps_range or not narrows)
        if name == "layer_norm" or pools_to_rows(node):
            return is_told
        if name in ALWAYS_CONTIGUOUS:
            # Small probabilities vanish in a narrow dtype, which only a weighted sum may ignore.
            weighs = all(operation(u) == "mul" or layer_of(self._part, u) for u in node.users)
            return is_told and len(node.args) < 3 and (not narrows or weighs)
        if out.dim() != 4:
            return False
        if name == "pad":
            return bool(node.kwargs.get("mode", (*node.args[2:], "constant")[0]) == "constant")
        if name in ("max", "min"):
            return len(node.all_input_nodes) == 2 and leader(node) is node.args[0] and is_told
        if name == "interpolate":
            mode = node.kwargs.get("mode", (*node.args[3:], "nearest")[0])
            return (not narrows or mode in _CONVEX_RESIZING) and not node.kwargs.get("antialias")
        if name in ("batch_norm", "instance_norm") and narrows and out.dtype != torch.float32:
            return False  # its own parameters may be wider than its input only if they are fp32
        if name == "mean":
            return tuple(out.shape[2:]) == (1, 1)
        is_list = bool(node.args) and isinstance(node.args[0], list | tuple)
        return name in FOLLOW_THEIR_INPUT or TRIED in node.meta or (name in JOINS and is_list)

    def _may_narrow_parameters(self, node: fx.Node, dtype: torch.dtype) -> bool:
        assert self._part.convention is not None
        if self._part.convention.autocast or not node.args:
            return False
        limits = torch.finfo(dtype)
        for value in (v for v in node.all_input_nodes[1:] if not v.meta.get("from_shapes")):
            held = constant(self._part, value)
            peak = float(held.abs().max()) if held is not None and held.numel() else torch.inf
            if not (peak == 0 or 4 * limits.tiny <= peak <= limits.max):
                return False
        return True
