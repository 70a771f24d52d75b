"""Proposes a global average pool, alone and with the classifier that reads it."""

from collections.abc import Iterator

import torch
from torch import fx

from sparsify.fusion.means import Path, read_mean, reshaped
from sparsify.fusion.proposal import (
    Operands,
    Proposal,
    described,
    layer_at,
    require_one_dtype,
    sole_user,
    target_of,
)
from sparsify.ir.regions import GlobalPool
from sparsify.runtime.groups import Ranks
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart


def propose_global_pools(part: TracedPart) -> Iterator[Proposal]:
    for node in part.graph.nodes:
        if found := read_mean(node):
            images, path = found
            yield _proposal(part, images, path, None)
            if following := through_layer(part, path):
                yield _proposal(part, images, *following)


def through_layer(part: TracedPart, path: Path) -> tuple[Path, FusedLayer] | None:
    """`path`, extended to the matrix product that alone reads it, and that layer."""
    reader = sole_user(path.end)
    while reader and not layer_at(part, reader):
        reader = sole_user(reader)
    layer = layer_at(part, reader)
    if layer is None or reader is None or layer.has_residual:
        return None
    geometry = layer.geometry
    path = reshaped(path, geometry.in_channels)
    fits = path.rank == (2 if layer.form == "linear" else 4) and sole_user(path.end) is reader
    if not (fits and geometry.is_pointwise and geometry.groups == 1):
        return None
    return Path((*path.nodes, reader), path.rank), layer


def _proposal(
    part: TracedPart, images: fx.Node, path: Path, classifier: FusedLayer | None
) -> Proposal:
    layers = (classifier,) if classifier else ()

    def build(operands: Operands, dtype: torch.dtype) -> tuple[GlobalPool, None]:
        require_one_dtype(operands, layers)
        layer = described(classifier, (*operands[0].shape[:2], 1, 1)) if classifier else None
        return GlobalPool(operands, target_of(part), layer), None

    ranks = Ranks(gives_rows=path.rank == 2)
    return Proposal(part, frozenset(path.nodes), (images,), (path.end,), layers, build, ranks)
