import pytest
import torch
import torch.nn.functional as F

from sparsify.errors import Refusal
from sparsify.ir.primitives import Opaque
from sparsify.runtime.describing import describe
from sparsify.support.storages import memory_of
from tests.dataflows import FLOWS, described, inputs_for, interpreted, traced
from tests.helpers import assert_same


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", FLOWS)
def test_a_description_holds_for_other_values(name, layout):
    body = traced(FLOWS[name])
    description = described(body, inputs_for(name, layout=layout))
    assert not any(isinstance(step.op, Opaque) for step in description.flow.steps)
    inputs = inputs_for(name, layout=layout)
    assert_same(interpreted(description, inputs), body(*inputs), 1e-5)


def test_outputs_share_memory_as_they_did():
    inputs = inputs_for("view_out")
    first, second, third = interpreted(described(traced(FLOWS["view_out"]), inputs), inputs)
    assert memory_of(first) == memory_of(second) != memory_of(third) == memory_of(inputs[0])


def test_what_has_no_spelling_is_called():
    def function(x, y):
        return (x.flip(1) @ y.transpose(2, 3)).max(1)[0] + (x > 0).sum(), x.size(1)

    body, inputs = traced(function), inputs_for("")
    description = described(body, inputs_for(""))
    assert_same(interpreted(description, inputs), body(*inputs))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, y: x.relu_() + y, "writes to an input"),
        (lambda x, y: F.relu(x[0], True) + y, "writes to an input"),
        (lambda x, y: ((z := x + y)[0].relu_(), z * 2)[1], "another view"),
        (lambda x, y: (x + y).view(torch.int32), "cannot be described"),
        (lambda x, y: (x + y).as_strided((2,), (3,)), "cannot be described"),
    ],
)
def test_what_is_not_pure_is_refused_and_still_answered(function, reason):
    body, inputs = traced(function), inputs_for("")
    expected = body(*[x.clone() for x in inputs])
    returned, refusal = describe(body, inputs)
    assert isinstance(refusal, Refusal) and reason in str(refusal)
    assert_same(returned, expected)
