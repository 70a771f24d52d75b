import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import sparsify
from sparsify.support import private
from tests.cases import block, image
from tests.helpers import assert_same
from tests.ranks import run_ranks


def played(device):
    script = Path(__file__).with_name("sharing_rank.py")
    return [json.loads(printed.splitlines()[-1]) for printed in run_ranks(2, script, device)]


@pytest.fixture(scope="module")
def ranks():
    return played("cpu")


def work(ranks, scene):
    """How many layers each rank measured, and how often it timed the whole model."""
    return [(rank[scene]["layers"], rank[scene]["timings"]) for rank in ranks if scene in rank]


@pytest.mark.parametrize(("scene", "layers"), [("together", 2), ("refit", 1), ("slow", 2)])
def test_one_rank_measures_and_all_agree(ranks, scene, layers):
    assert sorted(work(ranks, scene)) == [(0, 0), (layers, 1)]
    assert ranks[0][scene]["report"] == ranks[1][scene]["report"]
    assert not ranks[0][scene]["warnings"] + ranks[1][scene]["warnings"]


@pytest.mark.gpu
def test_an_nccl_group_shares_without_a_collective():
    ranks = played("cuda")
    for scene, layers in (("together", 2), ("refit", 1)):
        test_one_rank_measures_and_all_agree(ranks, scene, layers)


def test_the_decision_to_prefer_the_source_is_shared(ranks):
    assert work(ranks, "source") == [(0, 0), (2, 1)]
    assert [rank["source"]["prefers_source"] for rank in ranks] == [True, True]


def test_ranks_need_not_compile_the_same_model_or_any(ranks):
    assert work(ranks, "different") == [(2, 1), (2, 1)]
    assert work(ranks, "alone") == [(2, 1)]


@pytest.mark.parametrize(("scene", "survivor"), [("fails", 1), ("dies", 0)])
def test_another_rank_takes_over(ranks, scene, survivor):
    assert work(ranks, scene) == [(2, 1)] and not ranks[survivor][scene]["warnings"]


def test_a_rank_that_outlasts_the_timeout_is_overtaken_and_says_so(ranks):
    assert work(ranks, "stuck") == [(2, 1), (2, 1)]
    (warning,) = ranks[0]["stuck"]["warnings"]
    assert "chose its kernels by itself" in warning and not ranks[1]["stuck"]["warnings"]


def test_a_store_that_is_gone_only_warns(monkeypatch):
    class Gone(dist.Store):
        def check(self, keys):
            raise dist.DistNetworkError("Connection reset by peer")

    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(private, "default_store", lambda gone=Gone(): gone)  # noqa: B008
    model, x = block().eval(), image()
    with pytest.warns(sparsify.SparsifyWarning, match="cannot be reached"), torch.no_grad():
        assert_same(sparsify.compile(model, x)(x), model(x))
