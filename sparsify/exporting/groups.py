"""Which groups a program runs, and the module that stands for one while it is traced."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from sparsify.exporting.group_description import Size, read_description, size_of, write_description
from sparsify.exporting.group_op import group
from sparsify.fusion.proposal import Proposal
from sparsify.fusion.schedule import Schedule
from sparsify.ir.regions import ShapeMismatch
from sparsify.runtime.groups import GroupPlan
from sparsify.runtime.layers import nearest
from sparsify.runtime.part import TracedPart


def described_groups(part: TracedPart, size: Size) -> dict[Proposal, tuple[str, Tensor | None]]:
    """Those of the schedule nearest to `size`, each with its description and its vectors."""
    schedules = {key: s for key, s in part.schedules.items() if isinstance(s, Schedule)}
    if not schedules:
        return {}
    chosen, described = nearest(schedules, size), {}
    for proposal, plan in schedules[chosen].groups:
        fusion = plan.fusion
        own = size_of(fusion.inputs[0].shape)
        plans: dict[Size, GroupPlan | None] = {own: plan}
        for key, schedule in schedules.items():
            other = next((p for q, p in schedule.groups if q.nodes == proposal.nodes), None)
            if other is not None and _dtypes(other) == _dtypes(plan):
                plans.setdefault(size_of(other.fusion.inputs[0].shape), other)
            else:  # the group's input is taken to grow as the part's does
                batch, elements = (max(1, own[i] * key[i] // chosen[i]) for i in (0, 1))
                plans.setdefault((batch, elements), None)
        text = write_description(fusion, proposal.ranks, proposal.layers, plans)
        described[proposal] = text, proposal.build(fusion.inputs, fusion.out_dtype)[1]
    return described


def _dtypes(plan: GroupPlan) -> list[Any]:
    return [plan.fusion.out_dtype, *(operand.dtype for operand in plan.fusion.inputs)]


class ExportedGroup(nn.Module):
    """Called as `Group` is. Its layers hold the weights, under the names that they have unfused.

    `apart` is the nodes themselves, which are traced instead if the inputs do not fit the op.
    """

    vectors: Tensor | None

    def __init__(
        self,
        description: str,
        vectors: Tensor | None,
        layers: Sequence[nn.Module],
        apart: Callable[..., Any],
    ) -> None:
        super().__init__()
        self.description, self.apart = description, apart
        self.layers = tuple(layers)  # not as children: they are the graph's
        self.register_buffer("vectors", vectors)

    def forward(self, *values: Any) -> Any:
        inputs = list(values[: len(read_description(self.description).fusion.inputs)])
        if not self._fit(inputs):
            return self.apart(*values)
        held = [tensor for layer in self.layers for tensor in (layer.weight, layer.bias)]
        return group(inputs, [t for t in (*held, self.vectors) if t is not None], self.description)

    def _fit(self, inputs: list[Any]) -> bool:
        # sympy is slow to import.
        from torch.fx.experimental.symbolic_shapes import free_symbols, guard_or_false

        description = read_description(self.description)
        for x, operand in zip(inputs, description.fusion.inputs, strict=True):
            if not isinstance(x, Tensor) or free_symbols(x.shape[1:]):
                return False
            if (x.dtype, x.device) != (operand.dtype, inputs[0].device):
                return False
        try:
            description.result_shapes([x.shape for x in inputs])
        except ShapeMismatch:
            return False
        return all(guard_or_false(x.shape[0] == inputs[0].shape[0]) for x in inputs[1:])
