"""Runs the model to see which layers it calls, in what order and at what sizes."""

import collections
import contextlib
from dataclasses import dataclass

from torch import Tensor, fx

from sparsify.example import Example
from sparsify.runtime.layers import FusedLayer, Region, Size
from sparsify.runtime.module import CompiledModule


@dataclass(frozen=True)
class Call:
    part: CompiledModule
    node: fx.Node
    region: Region
    input_shape: tuple[int, ...]
    size: Size | None  # as a kernel sees the input; None if no kernel can take it
    repeat: int  # how often Python code had already called this part


def survey(root: CompiledModule, example: Example) -> list[Call]:
    calls: list[Call] = []
    places = {region: (part, node) for part in root.parts for node, region in part.regions()}
    counts: collections.Counter[Region] = collections.Counter()

    def note(region: Region, args: tuple[Tensor, ...]) -> None:
        x, size = args[0], None
        if isinstance(region, FusedLayer) and x.numel():
            batch, _, height, width = region.as_images(x).shape
            size = (batch, height, width)
        calls.append(Call(*places[region], region, tuple(x.shape), size, counts[region]))
        counts[region] += 1

    with contextlib.ExitStack() as stack:
        for region in places:
            stack.enter_context(region.register_forward_pre_hook(note))
        example.try_on(root, f"it may not take batch {example.batch_size}, so change batch_sizes")
    return calls
