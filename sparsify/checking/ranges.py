"""`layer_ranges`: names each layer's work for a profiler."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sparsify.reporting.text import call_name, printable
from sparsify.runtime.layers import Region
from sparsify.runtime.module import CompiledModule, Observer
from sparsify.stand_in import compiled


def regions_of(root: CompiledModule) -> list[Region]:
    return list({region: None for part in root.parts for _, region in part.regions()})


@contextlib.contextmanager
def layer_ranges(fast: nn.Module) -> Iterator[None]:
    """Inside, each layer runs in a range with its name, for torch.profiler and for NVTX.

    Layers then launch one by one: no CUDA graph replays, and no kernel spans several of them.
    """
    root = compiled(fast, "layer_ranges")
    open_ranges: dict[tuple[int, Region], contextlib.ExitStack] = {}

    def enter(region: Region, args: Any) -> None:
        name = printable(call_name(region.name, 0))
        ranges = open_ranges[threading.get_ident(), region] = contextlib.ExitStack()
        ranges.enter_context(torch.profiler.record_function(name))
        if root.device.type == "cuda":
            torch.cuda.nvtx.range_push(name)
            ranges.callback(torch.cuda.nvtx.range_pop)

    def leave(region: Region, args: Any, result: Any) -> None:
        if ranges := open_ranges.pop((threading.get_ident(), region), None):
            ranges.close()

    with contextlib.ExitStack() as hooks:
        for region in regions_of(root):
            hooks.enter_context(region.register_forward_pre_hook(Observer(enter)))
            hooks.enter_context(region.register_forward_hook(Observer(leave), always_call=True))
        yield
