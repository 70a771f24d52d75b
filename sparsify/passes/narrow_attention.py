"""Under `dtype=`, lets attention run in the dtype of the layers on both sides of it."""

from torch import fx

from sparsify.passes.context import Context
from sparsify.passes.nodes import arguments, layer_of
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import is_in_place, is_shape_query, operation
from sparsify.runtime.part import TracedPart

_MOVES = frozenset(
    """view reshape flatten unflatten permute transpose contiguous unbind chunk split narrow select
    getitem squeeze unsqueeze""".split()  # noqa: SIM905
)
_OPTIONS = {"dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}


def narrow_attention(part: TracedPart, context: Context) -> None:
    for node in part.graph.nodes if context.dtype else ():
        call = arguments(node, query=None, key=None, value=None, attn_mask=None, **_OPTIONS)
        if operation(node) != "scaled_dot_product_attention" or call is None or call["attn_mask"]:
            continue
        sources = {_source(call[name]) for name in ("query", "key", "value")}
        if all(
            operation(source) == "restore"
            and isinstance(layer_of(part, source.args[0]), FusedLayer)
            and _ends(source) == {node}
            for source in sources
        ) and all(_is_input(part, node, end) for end in _ends(node)):
            for source in sources:
                source.update_arg(2, None)


def _moves(node: fx.Node) -> bool:
    """Whether `node` does the same in any dtype."""
    return operation(node) in _MOVES and not is_in_place(node) and not node.meta["from_shapes"]


def _source(node: fx.Node) -> fx.Node:
    return _source(node.all_input_nodes[0]) if _moves(node) else node


def _ends(node: fx.Node) -> set[fx.Node]:
    """The nodes that compute with `node`'s elements."""
    readers = (user for user in node.users if not is_shape_query(user))
    return {end for user in readers for end in (_ends(user) if _moves(user) else [user])}


def _is_input(part: TracedPart, value: fx.Node, reader: fx.Node) -> bool:
    return isinstance(layer_of(part, reader), FusedLayer) and _source(reader.args[0]) is value  # type: ignore[arg-type]
