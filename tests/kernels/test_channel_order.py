"""The search for an order of input channels that suits 2:4."""

import pytest
import torch

from sparsify.errors import SparsifyError
from sparsify.kernels.cuda.ordering import channel_order, relative_work
from tests.kernels.harness import random_mask


def test_work_runs_from_one_at_two_four_to_two_when_dense():
    mask = torch.ones(128, 64, 3, 3, dtype=torch.bool)
    assert relative_work(mask) == 2
    mask[:, ::2] = False
    assert relative_work(mask) == 1
    mask[64:] = False
    assert relative_work(mask) == 0.5


def test_a_sparse_mask_loses_every_conflict():
    mask = random_mask((128, 128, 3, 3), 0.06)
    assert relative_work(mask) > 1.2
    assert relative_work(mask[:, channel_order(mask)]) == 1


def test_conflicts_that_cannot_go_are_herded_together():
    mask = random_mask((64, 128, 1, 1), 0.02)
    mask[0, torch.randperm(128)[:72]] = True
    assert relative_work(mask) == 2
    assert relative_work(mask[:, channel_order(mask)]) == 1.25


def test_one_order_serves_several_layers():
    masks = [random_mask((64, 96, 3, 3), 0.05), random_mask((200, 96), 0.07)]
    order = channel_order(masks)
    assert [relative_work(mask[:, order]) for mask in masks] == [1, 1]


@pytest.mark.parametrize("channels", [1, 3, 8, 19, 70])
@pytest.mark.parametrize("density", [0.0, 0.15, 1.0])
def test_the_order_is_a_permutation_that_gains_or_changes_nothing(channels, density):
    mask = random_mask((10, channels, 1, 3), density)
    order = channel_order(mask)
    assert sorted(order.tolist()) == list(range(channels))
    gains = relative_work(mask[:, order]) < relative_work(mask)
    assert gains or order.tolist() == list(range(channels))


def test_the_search_repeats_itself_and_leaves_the_rng_alone():
    mask = random_mask((64, 64, 3, 3), 0.12)
    state = torch.get_rng_state()
    order = channel_order(mask)
    assert torch.equal(order, channel_order(mask))
    assert torch.equal(state, torch.get_rng_state())


def test_masks_must_share_their_channels():
    with pytest.raises(SparsifyError, match=r"\[8, 12\]"):
        channel_order([torch.ones(4, 8), torch.ones(4, 12)])
