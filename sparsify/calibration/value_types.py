"""Runs the model to see the value of every node, once its layers have their kernels."""

import collections
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from sparsify.ir.regions import TensorType
from sparsify.kernels.layouts import CHWN, NCHW, NHWC
from sparsify.runtime.part import TracedPart, input_size
from sparsify.support.example import Example
from sparsify.support.storages import is_plain, memory_of
from sparsify.support.structure import tensors_in


@dataclass(frozen=True)
class Run:
    """One call of a part. Tensors are only described; sizes and flags are themselves."""

    size: tuple[int, int]
    values: dict[fx.Node, Any]
    strides: dict[fx.Node, tuple[int, ...]]
    views: set[fx.Node]  # these made no new memory


def value_types(root: TracedPart, example: Example) -> dict[TracedPart, list[Run]]:
    runs: dict[TracedPart, list[Run]] = collections.defaultdict(list)

    def run(part: TracedPart, *tensors: Tensor) -> Any:
        interpreter = _Recorder(part)
        runs[part].append(
            Run(input_size(tensors), interpreter.values, interpreter.strides, interpreter.views)
        )
        return interpreter.run(*tensors)

    with root.run_by(run):
        example.run(root)
    return runs


class _Recorder(fx.Interpreter):
    def __init__(self, part: TracedPart) -> None:
        super().__init__(part)
        self.extra_traceback = False
        self.values: dict[fx.Node, Any] = {}
        self.strides: dict[fx.Node, tuple[int, ...]] = {}
        self.views: set[fx.Node] = set()

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if isinstance(value, Tensor):
            layouts = (NHWC, NCHW, CHWN) if value.dim() == 4 else ()
            layout = next((layout for layout in layouts if layout.holds(value)), NHWC)
            self.values[node] = TensorType(tuple(value.shape), value.dtype, layout.name)
            self.strides[node] = value.stride() if is_plain(value) else ()
        elif node.meta.get("from_shapes"):
            self.values[node] = value
        made, given = _memories(value), _memories([self.env[x] for x in node.all_input_nodes])
        if made and made <= given:
            self.views.add(node)
        return value


def _memories(value: Any) -> set[int]:
    return {memory_of(tensor) for tensor in tensors_in(value) if is_plain(tensor)}
