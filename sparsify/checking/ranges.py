"""`layer_ranges`: names each layer's work for a profiler."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sparsify.reporting.text import call_name, printable
from sparsify.runtime.layers import CompiledLayer
from sparsify.runtime.part import Observer, TracedPart
from sparsify.runtime.stand_in import compiled


def layers_of(root: TracedPart) -> list[CompiledLayer]:
    return list({layer: None for part in root.parts for _, layer in part.layers()})


@contextlib.contextmanager
def layer_ranges(fast: nn.Module) -> Iterator[None]:
    """Inside, each layer runs in a range with its name, for torch.profiler and for NVTX.

    Layers then launch one by one: no CUDA graph replays, and no kernel spans several of them.
    """
    root = compiled(fast, "layer_ranges")
    open_ranges: dict[tuple[int, CompiledLayer], contextlib.ExitStack] = {}

    def enter(layer: CompiledLayer, args: Any) -> None:
        name = printable(call_name(layer.name, 0))
        ranges = open_ranges[threading.get_ident(), layer] = contextlib.ExitStack()
        ranges.enter_context(torch.profiler.record_function(name))
        if root.device.type == "cuda":
            torch.cuda.nvtx.range_push(name)
            ranges.callback(torch.cuda.nvtx.range_pop)

    def leave(layer: CompiledLayer, args: Any, result: Any) -> None:
        if ranges := open_ranges.pop((threading.get_ident(), layer), None):
            ranges.close()

    with contextlib.ExitStack() as hooks:
        for layer in layers_of(root):
            hooks.enter_context(layer.register_forward_pre_hook(Observer(enter)))
            hooks.enter_context(layer.register_forward_hook(Observer(leave), always_call=True))
        yield
