"""Finds the layers whose input channels are made for them alone."""

import collections
import itertools
from collections.abc import Iterator

from torch import nn

from sparsify.capture.chain import capture
from sparsify.options import Options
from sparsify.passes import PASSES, Context, remove_dead_channels
from sparsify.passes.channels import Channels, Space
from sparsify.pruning.reconstructing import working_copy
from sparsify.support.cache import Cache
from sparsify.support.example import Example


def feeders_of(model: nn.Module, example: Example, options: Options) -> dict[str, set[str]]:
    """By a layer's name, the layers that lose a filter for each channel that it stops reading."""
    twin = working_copy(model)
    parts = capture(twin, example, model).root.parts
    context = Context.of(twin, example.device, options, Cache(None, example.device))
    found: dict[str, set[str]] = {}
    for part in parts:
        for run_pass in itertools.takewhile(lambda p: p is not remove_dead_channels, PASSES):
            run_pass(part, context)
        found.update(_feeders(Channels(part)))
    return found


def _feeders(channels: Channels) -> Iterator[tuple[str, set[str]]]:
    readers: dict[Space, set[str]] = collections.defaultdict(set)
    writers: dict[Space, set[str]] = collections.defaultdict(set)
    inputs: dict[str, set[Space]] = collections.defaultdict(set)
    for node, layer in channels.layers.items():
        for space, _ in channels.segments(node):
            writers[space].add(layer.name)
        for space, _ in channels.segments(node.args[0]) if layer.geometry.groups == 1 else ():
            readers[space].add(layer.name)
            inputs[layer.name].add(space)
    for name, spaces in inputs.items():
        if all(not space.is_pinned and readers[space] == {name} for space in spaces):
            yield name, {writer for space in spaces for writer in writers[space]}
