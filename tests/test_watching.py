"""Noticing writes to tensors, also those that leave no version."""

import ctypes
import itertools

import pytest
import torch

from sparsify.runtime import watching
from sparsify.runtime.watching import Contents, Marks, Watch
from sparsify.support import private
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
            watcher = Contents([tensor])
            assert not watcher.touched([tensor])
            tensor[index] += 1
            assert watcher.touched([tensor])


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
            watcher = screen(tensors)
            assert position not in watcher.touched(tensors)
            tensor.data[index] = -1
            assert position in watcher.touched(tensors)
    watcher = screen(tensors)
    tensors[0].data = tensors[0] + 1
    assert 0 in watcher.touched(tensors)


def test_a_kernel_that_takes_the_address_counts_as_a_write():
    weight = torch.ones(4)
    marks = Marks([weight])
    ctypes.memset(weight.data_ptr(), 0, 4)
    assert weight[0] == 0 and marks.touched([weight])


@pytest.mark.parametrize("way", ["version", "alias", "gradient", "inference"])
def test_kernels_that_write_without_asking_are_seen(monkeypatch, way):
    """As a GPU's foreach and fused ones do."""
    monkeypatch.setattr(watching, "_asks_before_writing", lambda tensor: False)
    with torch.inference_mode(way == "inference"):
        weight = torch.ones(8)[:4]
    watch = Watch([weight])
    watch.settle([weight], may_mark=True)
    assert watch.has_marks == (way != "inference")
    alias = weight.data if way == "alias" else None
    if way == "gradient":
        weight.grad = torch.ones(4)
    assert watch.holds([weight])
    ctypes.memset(private.data_address(weight if alias is None else alias), 0, 4)
    if way == "version":
        torch.autograd.graph.increment_version(weight)
    assert weight[0] == 0 and not watch.holds([weight])
