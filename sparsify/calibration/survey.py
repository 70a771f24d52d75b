"""Runs the model to see which layers it calls, in what order and at what sizes."""

import collections
import re
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.ir.layer import FLOATING_DTYPES
from sparsify.runtime.layers import CompiledLayer, FusedLayer, Size
from sparsify.runtime.part import TracedPart
from sparsify.support.example import Example
from sparsify.support.modes import Dispatched
from sparsify.support.storages import is_plain

_CONVOLUTIONS = re.compile(r"(aten|quantized)::(mkldnn_|_)?conv(olution$|(_transpose)?\dd)")


@dataclass(frozen=True)
class Call:
    part: TracedPart
    node: fx.Node
    layer: CompiledLayer
    input_shape: tuple[int, ...]
    size: Size | None  # as a kernel sees the input; None if no kernel can take it
    repeat: int  # how often Python code had already called this part


@dataclass(frozen=True)
class Uncompiled:
    """A convolution that ran outside any layer."""

    name: str
    form: str
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    sparsity: float
    cause: str | None  # None if Python code called it
    position: int  # how many layers had run


def survey(root: TracedPart, example: Example) -> tuple[list[Call], list[Uncompiled]]:
    found = _Survey(root)
    running = root.run_by(lambda part, *tensors: _Runner.run_once(part, found, *tensors))
    with running, Dispatched(found.on_operator):
        example.try_on(root, f"it may not take batch {example.batch_size}, so change batch_sizes")
    return found.calls, found.uncompiled


class _Survey:
    def __init__(self, root: TracedPart) -> None:
        self.calls: list[Call] = []
        self.uncompiled: list[Uncompiled] = []
        self._counts: collections.Counter[CompiledLayer] = collections.Counter()
        modules = root.source_model.model.named_modules() if root.source_model else ()
        self._paths = {id(module): path for path, module in modules}

    def on_region(self, part: TracedPart, node: fx.Node, layer: CompiledLayer, x: Tensor) -> None:
        size = None
        if isinstance(layer, FusedLayer) and x.numel():
            batch, _, height, width = layer.as_images(x).shape
            size = (batch, height, width)
        self.calls.append(Call(part, node, layer, tuple(x.shape), size, self._counts[layer]))
        self._counts[layer] += 1

    def on_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if _CONVOLUTIONS.match(func.name()) and (caller := self._caller()) is not None:
            (name, cause), (x, weight) = caller, args[:2]
            if not isinstance(weight, Tensor):
                weight, cause = weight.unpack()[0].dequantize(), "it is quantised"
            elif cause and x.dtype not in FLOATING_DTYPES:
                cause = f"no kernel takes {x.dtype}"
            is_transposed = "transpose" in func.name() or args[6:7] == (True,)
            form = f"conv{'_transpose' if is_transposed else ''}{weight.dim() - 2}d"
            if weight.numel():
                kept = int(torch.count_nonzero(weight)) / weight.numel() if is_plain(weight) else 1
                shapes = tuple(x.shape), tuple(weight.shape)
                entry = Uncompiled(name, form, *shapes, 1.0 - kept, cause, len(self.calls))
                self.uncompiled.append(entry)
        return result

    def _caller(self) -> tuple[str, str | None] | None:
        """The innermost module, and why no layer stands for its call. None inside a layer."""
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            owner = frame.f_locals.get("self")
            if isinstance(owner, CompiledLayer):
                return None
            if isinstance(owner, _Runner):
                cause = "its weight, bias or settings are computed from the input"
                on_device = owner.node.meta["on_device"]
                return owner.node.meta["module"], cause if on_device else "it is on another device"
            if id(owner) in self._paths:
                return self._paths[id(owner)], None
        return "", None


class _Runner(fx.Interpreter):
    node: fx.Node

    def __init__(self, part: TracedPart, found: _Survey) -> None:
        super().__init__(part)
        self.extra_traceback = False
        self._part, self._found, self._regions = part, found, dict(part.layers())

    @staticmethod
    def run_once(part: TracedPart, found: _Survey, *tensors: Tensor) -> Any:
        return _Runner(part, found).run(*tensors)

    def run_node(self, node: fx.Node) -> Any:
        self.node = node
        if node in self._regions:
            self._found.on_region(self._part, node, self._regions[node], self.env[node.args[0]])  # type: ignore[index]
        return super().run_node(node)
