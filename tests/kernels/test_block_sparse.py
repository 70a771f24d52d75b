"""What `block_sparse` finds in a mask, and that it stores and visits nothing else."""

from dataclasses import replace

import pytest
import torch

from sparsify.errors import Refusal
from sparsify.ir.layer import Geometry
from sparsify.kernels.triton.block_sparse import KERNEL
from sparsify.kernels.triton.block_sparse.packing import MAX_TAPS, pack_tiles, pack_vectors
from tests.kernels.harness import HAS_GPU, make_problem, random_mask

SAME_3X3 = Geometry(128, 128, (3, 3), padding=(1, 1, 1, 1))


def pruned(geometry, size, block, density=0.2, dtype=torch.float16, **options):
    mask = random_mask(geometry.weight_shape, density, block)
    return make_problem(KERNEL, geometry, size, dtype, mask=mask, **{"integers": True, **options})


@pytest.mark.parametrize("block", [(64, 64), (32, 32), (16, 16), (128, 32), (64, 1), (32, 1)])
def test_the_shape_of_the_blocks_is_found(block):
    configs = pruned(SAME_3X3, (32, 28, 28), block, 0.15).configs(KERNEL)
    assert max((c.filters, 1 if c.gathers else c.depth) for c in configs) == block


@pytest.mark.parametrize("gathers", [False, True])
def test_packing_holds_every_weight_once_and_no_empty_step(gathers):
    shape = (40, 27, 2, 3)
    weight = torch.randn(shape) * random_mask(shape, 0.3, (16, 1 if gathers else 8))
    weight[16:32] = 0
    steps = (pack_vectors if gathers else pack_tiles)(weight, 16, 8)
    assert steps.weight.flatten(1).any(1).all()
    columns = (
        steps.columns.view(-1, 8) if gathers else steps.columns[:, None] + (torch.arange(8) << 8)
    )
    assert len(columns) == len(steps.weight) + 1
    rebuilt = torch.zeros(48, 32, 2, 3)
    for group, rows in enumerate(rebuilt.split(16)):
        for step in range(*steps.first_steps[group : group + 2]):
            for column, values in zip(columns[step].tolist(), steps.weight[step].T, strict=True):
                if column != MAX_TAPS:
                    rows[:, column >> 8, column & 15, column >> 4 & 15] += values
    assert torch.equal(rebuilt[:40, :27], weight)


@pytest.mark.parametrize("block", [(64, 64), (64, 1)])
@pytest.mark.parametrize("stride", [1, 2])
def test_every_config_of_a_large_batch_is_exact(block, stride):
    geometry = replace(SAME_3X3, stride=(stride, stride))
    problem = pruned(geometry, (256, 28, 28), block, has_residual=True)
    for size in [(8, 4, 5)] + [(3, 9, 7), (32, 28, 28)] * HAS_GPU:
        operands = problem.operands(size)
        for blocks in problem.configs(KERNEL):
            out = problem.run(KERNEL, blocks, *operands)
            assert blocks.layout.holds(out)
            assert torch.equal(out.double(), problem.expected(*operands))


def test_a_column_that_only_fills_a_step_reads_nothing():
    mask = torch.zeros(64, 256, 1, 1, dtype=torch.bool)
    mask[:, 5::16] = True
    problem = make_problem(KERNEL, Geometry(256, 64), (8, 1, 1), mask=mask)
    x, _ = problem.operands()
    x[:, 0] = torch.nan
    assert problem.run(KERNEL, problem.configs(KERNEL)[0], x, None).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(64, 64), (64, 1)])
def test_tf32_rounds_to_nearest(block):
    problem = pruned(
        SAME_3X3, (8, 7, 7), block, dtype=torch.float32, integers=False, allow_tf32=True
    )
    operands = problem.operands()
    expected = problem.expected(*operands)
    error = problem.run(KERNEL, problem.configs(KERNEL)[0], *operands) - expected
    assert error.norm() < 4e-4 * expected.norm()


@pytest.mark.parametrize(
    ("geometry", "reason"),
    [
        (SAME_3X3, "only 0% of the vectors"),
        (replace(SAME_3X3, groups=2), "groups=1, got 2"),
        (Geometry(8, 8, (1, 16)), "got 8x1x16"),
    ],
)
def test_refusals_name_the_value(geometry, reason):
    with pytest.raises(Refusal, match=reason):
        pruned(geometry, (1, 20, 20), (1, 1)).configs(KERNEL)
