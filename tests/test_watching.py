"""Noticing writes to tensors, also those that leave no version."""

import ctypes
import itertools

import pytest
import torch

from sparsify.dynamo.watching import Contents, Marks, Watch
from tests.kernels.harness import GPU_OR_INTERPRETER, triton_helpers


def test_one_watcher_does_not_hide_a_write_from_another(device):
    weight = torch.full((4,), torch.nan, device=device)
    address, watch = weight.data_ptr(), Watch([weight])
    watch.settle([weight], may_mark=True)
    weight.data[0] = torch.nan
    assert watch.holds([weight])
    weight.data[0] = 1
    Marks([weight])
    assert not watch.holds([weight]) and weight.data_ptr() == address


@pytest.fixture(params=[Marks, Contents])
def screen(request):
    with triton_helpers(), torch.device(GPU_OR_INTERPRETER if request.param is Contents else "cpu"):
        yield request.param


def test_the_last_word_and_the_last_byte_of_a_long_tensor_are_compared():
    weight = torch.ones(20_001, dtype=torch.half, device=GPU_OR_INTERPRETER)
    for tensor, index in itertools.product((weight, weight[1:]), (8191, 8192, -2, -1)):
        with triton_helpers():
            watching = Contents([tensor])
            assert not watching.touched([tensor])
            tensor[index] += 1
            assert watching.touched([tensor])


def test_a_write_to_any_element_of_any_layout_is_seen(screen):
    tensors = [
        torch.rand(2, 3, 2, 1).contiguous(memory_format=torch.channels_last),
        torch.rand(3, 3).half()[1:, ::2],
        torch.tensor(3),
        torch.ones(0, 2),
        torch.tensor([torch.nan, 2]),
    ]
    for position, tensor in enumerate(tensors):
        for index in itertools.product(*map(range, tensor.shape)):
            watching = screen(tensors)
            assert position not in watching.touched(tensors)
            tensor.data[index] = -1
            assert position in watching.touched(tensors)
    watching = screen(tensors)
    tensors[0].data = tensors[0] + 1
    assert 0 in watching.touched(tensors)


def test_a_kernel_that_takes_the_address_counts_as_a_write():
    weight = torch.ones(4)
    marks = Marks([weight])
    ctypes.memset(weight.data_ptr(), 0, 4)
    assert weight[0] == 0 and marks.touched([weight])
