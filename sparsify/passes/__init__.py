"""Graph rewrites, one to a file. Each asks `aliasing.Aliasing` what it may move or merge."""

from sparsify.passes.ambiguous_layouts import mark_ambiguous_layouts
from sparsify.passes.context import Context
from sparsify.passes.drop_identities import drop_identities
from sparsify.passes.drop_whole_slices import drop_whole_slices
from sparsify.passes.find_layers import find_layers
from sparsify.passes.find_quantisers import find_quantisers
from sparsify.passes.find_shuffles import find_shuffles
from sparsify.passes.fold_channel_orders import fold_channel_orders
from sparsify.passes.fold_norms import fold_norms
from sparsify.passes.fold_pads import fold_pads
from sparsify.passes.fuse_epilogues import fuse_epilogues
from sparsify.passes.hide_layouts import hide_layouts
from sparsify.passes.mark_effects import mark_effects
from sparsify.passes.merge_branches import merge_branches
from sparsify.passes.narrow_attention import narrow_attention
from sparsify.passes.open_attention import open_attention
from sparsify.passes.push_through_joins import push_through_joins
from sparsify.passes.remove_dead_channels import remove_dead_channels
from sparsify.passes.reorder_channels import reorder_channels
from sparsify.passes.replace_max_pools import replace_max_pools
from sparsify.passes.split_phases import split_phases
from sparsify.runtime.part import TracedPart
from sparsify.support.log import logger

PASSES = (
    drop_identities,
    find_quantisers,
    open_attention,
    mark_ambiguous_layouts,
    find_shuffles,
    find_layers,
    fold_pads,
    push_through_joins,
    fold_norms,
    merge_branches,
    fuse_epilogues,
    drop_whole_slices,
    replace_max_pools,
    fold_channel_orders,
    remove_dead_channels,
    reorder_channels,
    split_phases,
    hide_layouts,
    narrow_attention,
    mark_effects,
)


def rewrite(part: TracedPart, context: Context) -> None:
    for run_pass in PASSES:
        run_pass(part, context)
        logger.debug("%r after %s:\n%s", part.path, run_pass.__name__, part.graph)
    _drop_unused_constants(part)
    part.graph.lint()
    part.recompile()


def _drop_unused_constants(part: TracedPart) -> None:
    for node in part.graph.find_nodes(op="get_attr"):
        if not node.users:
            part.graph.erase_node(node)
    used = {node.target for node in part.graph.find_nodes(op="get_attr")}
    for name in (part._buffers.keys() | part._parameters.keys()) - used:
        delattr(part, name)
