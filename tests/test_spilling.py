"""Weights that kernels have replaced leave the process's memory."""

import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import sparsify
from sparsify.runtime import part
from sparsify.support.spilling import spill


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.view(-1, 64).t()], ids=["own", "view"])
def test_spilling_keeps_the_values_and_frees_the_memory(view):
    tensor = view(torch.randn(256, 256))
    values, memory = tensor.clone(), StorageWeakRef(tensor.untyped_storage())
    spill([tensor])
    assert memory.expired() and torch.equal(tensor, values)


def test_a_compiled_model_holds_only_its_packed_weights(monkeypatch):
    model = nn.Sequential(
        nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.Flatten(), nn.Linear(64, 512)
    ).eval()
    sparsify.prune(model, 0.9)
    release, memories = part.TracedPart.finish, []

    def watched(fast):
        weights = [layer.weight for _, layer in fast.layers()]
        weights += [fast.source.module[index].weight for index in (0, 3)]
        memories.extend(StorageWeakRef(weight.untyped_storage()) for weight in weights)
        release(fast)

    monkeypatch.setattr(part.TracedPart, "finish", watched)
    fast = sparsify.compile(model, torch.randn(1, 64, 3, 3), kernels=["csr"], cache=False)
    gc.collect()
    assert fast._root.source is not None and [memory.expired() for memory in memories] == [True] * 4
