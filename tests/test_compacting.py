"""On a GPU, weights lie together and pin no memory that calibration has finished with."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import sparsify
from sparsify.support.spilling import is_on_host
from sparsify.support.storages import borrowed, relocate
from tests.helpers import assert_same, compile_checked, compiled_layers, module_of
from tests.kernels.harness import HAS_HOPPER


def test_relocated_tensors_keep_values_strides_and_sharing():
    whole = torch.randn(8, 6, 3, 3).contiguous(memory_format=torch.channels_last)
    tensors = [whole[2:].flatten(2), whole.detach()[1].view(torch.int32), torch.empty(0)]
    before = [(tensor.clone(), tensor.stride()) for tensor in tensors]
    memory = StorageWeakRef(whole.untyped_storage())
    del whole
    relocate(tensors)
    assert memory.expired()
    for tensor, (values, strides) in zip(tensors, before, strict=True):
        assert torch.equal(tensor, values) and tensor.stride() == strides
    assert tensors[0].untyped_storage().data_ptr() == tensors[1].untyped_storage().data_ptr()


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.gpu
@torch.no_grad()
def test_a_model_reserves_little_more_than_its_weights(tmp_path):
    layers = [(nn.Conv2d(512, 512, 3, padding=1), nn.BatchNorm2d(512)) for _ in range(20)]
    model = nn.Sequential(*(part for pair in layers for part in pair)).eval().cuda().half()
    x = torch.randn(1, 512, 4, 4, device="cuda").half()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    start = reserved()
    fast = compile_checked(model, x, kernels=["tiled"])
    assert reserved() - start < 1.3 * weights
    sparsify.save(fast, tmp_path / "model")
    start = reserved()
    loaded = sparsify.load(tmp_path / "model")
    assert reserved() - start < 1.3 * weights
    assert_same([fast(x), loaded(x)], [model(x), model(x)], 2e-2)


@pytest.mark.gpu
@torch.no_grad()
def test_a_weight_from_outside_the_model_stays_where_it_is():
    weight, x = torch.randn(64, 64, device="cuda"), torch.randn(8, 64, device="cuda")
    address = weight.data_ptr()
    model = module_of(lambda _, x: nn.functional.linear(x, weight))
    assert_same(compile_checked(model, x, kernels=["dense"])(x), model(x))
    assert weight.data_ptr() == address


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_HOPPER, reason="needs a kernel that packs its weights")
def test_weights_that_no_program_reads_wait_on_the_host_until_a_call_needs_them(tmp_path):
    layers = [nn.Conv2d(1024, 1024, 3, padding=1) for _ in range(4)]
    model = nn.Sequential(*layers).eval().cuda().half().requires_grad_(False)
    x = torch.randn(2, 1024, 4, 4, device="cuda").half()
    weights, expected = sum(parameter.nbytes for parameter in model.parameters()), model(x)
    start = reserved()
    fast = compile_checked(model, x, kernels=["patch"])
    assert reserved() - start < 1.3 * weights
    held = [layer.weight for layer in compiled_layers(fast)]
    assert all(map(is_on_host, held))
    assert all(torch.equal(w.cpu(), k.weight.cpu()) for w, k in zip(held, layers, strict=True))
    sparsify.save(fast, tmp_path / "model")
    assert_same([fast(x), sparsify.load(tmp_path / "model")(x)], [expected, model(x)], 2e-2)

    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    fast(ours).sum().backward()
    model(theirs).sum().backward()
    assert not any(map(is_on_host, held))
    torch.full((2 * weights,), 255, dtype=torch.uint8, device="cuda")  # over whatever was freed
    assert_same([fast(x), ours.grad], [expected, theirs.grad], 2e-2)


def test_a_block_that_is_borrowed_lives_as_long_as_any_tensor_in_it():
    owners = []

    def allocate(size):
        owners.append(weakref.ref(owner := torch.empty(size, dtype=torch.uint8)))
        vars(block := borrowed(owner.untyped_storage(), owner.device))["owner"] = owner
        return block

    tensors = [torch.arange(5.0), torch.arange(7)]
    relocate(tensors, allocate)
    del tensors[0]
    gc.collect()
    assert owners[0]() is not None and tensors[0].tolist() == list(range(7))
    tensors.clear()
    assert owners[0]() is None
