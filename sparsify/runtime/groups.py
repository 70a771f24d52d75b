"""The module that stands in a program for several nodes which run as one fused kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.ir.layer import tf32_allowed
from sparsify.ir.regions import ShapeMismatch
from sparsify.kernels.contract import Plan
from sparsify.runtime.joins import Slot


@dataclass(frozen=True)
class Ranks:
    """Kernels see images. A Linear's rows are images of one pixel."""

    takes_rows: bool = False
    gives_rows: bool = False


class Group(nn.Module):
    """Takes the region's inputs, and then whatever else its nodes read, such as sizes.

    `unfused` is those nodes themselves. It answers every call that the kernel was not made for.
    """

    def __init__(self, plan: Plan, ranks: Ranks, unfused: Callable[..., Any]) -> None:
        super().__init__()
        self.plan = plan
        self.ranks = ranks
        self.unfused = unfused
        self._tf32_flags = {layer.is_linear for layer in plan.region.layers if layer.allow_tf32}

    def forward(self, *values: Any, into: Slot | None = None) -> Sequence[Tensor]:
        plan, ranks = self.plan, self.ranks
        inputs = list(values[: len(plan.region.inputs)])
        if not self._may_run(inputs):
            return self.unfused(*values)
        if ranks.takes_rows:
            inputs = [x[:, :, None, None] for x in inputs]
        # Any sizes that the nodes read were taken for those of the batch and the channels.
        if any(type(v) is int and v not in inputs[0].shape[:2] for v in values[len(inputs) :]):
            return self.unfused(*values)
        try:
            shapes = plan.region.output_shapes(*[x.shape for x in inputs])
        except ShapeMismatch:
            return self.unfused(*values)
        out = None if into is None else into(shapes[0], plan.region.out_dtype, inputs[0])
        results = plan.kernel.run(plan.packed, inputs, out)
        return [result.flatten(1) for result in results] if ranks.gives_rows else results

    def _may_run(self, inputs: list[Any]) -> bool:
        rank, tracks = 2 if self.ranks.takes_rows else 4, torch.is_grad_enabled()
        return all(map(tf32_allowed, self._tf32_flags)) and all(
            isinstance(x, Tensor)
            and (x.dim(), x.dtype, x.device) == (rank, operand.dtype, inputs[0].device)
            and not (tracks and x.requires_grad)
            for x, operand in zip(inputs, self.plan.region.inputs, strict=True)
        )

    def extra_repr(self) -> str:
        return f"{self.plan.kernel.name} {self.plan.config}"
