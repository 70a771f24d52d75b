"""Compiles with every possible fusion taken: on the GPU, or else in Triton's interpreter."""

import contextlib
from dataclasses import replace
from unittest import mock

import sparsify
from sparsify.calibration import contests, measuring, scheduling
from sparsify.calibration.grouping import Verdict
from sparsify.calibration.timer import Timer
from sparsify.ir.layer import Target
from tests.kernels.harness import HAS_GPU, HOPPER, triton_helpers

KERNELS = ["dense", "tiled", "depthwise"]


@contextlib.contextmanager
def as_on_a_gpu():
    """Layers keep the CPU's kernels, and fused kernels believe that they are on a GPU."""
    if HAS_GPU:
        yield
        return
    real = Target.of

    def pretended(device):
        return replace(real(device), capability=90, shared_memory=HOPPER.shared_memory)

    with (
        triton_helpers(),
        mock.patch.object(Target, "of", pretended),
        mock.patch.object(measuring, "building", lambda _: contextlib.nullcontext(lambda _: None)),
    ):
        yield


def _greedy_saving(verdict):
    """Larger groups win, provided that both sides passed their check."""
    proposal = verdict.bid.proposal
    is_sound = verdict.apart and verdict.best
    is_stem = proposal.layers and len(proposal.nodes) == 1
    return len(proposal.nodes) ** 2 + len(proposal.layers) if is_sound and not is_stem else 0.0


def compile_fused(model, example, saving=_greedy_saving, kernels=KERNELS, **options):
    """Call inside `as_on_a_gpu`."""
    offers = contests.fused_offers
    with (
        mock.patch.object(Verdict, "saving", property(saving)),
        mock.patch.object(scheduling, "_race", return_value=2.0),
        mock.patch.object(Timer, "sampler", return_value=lambda: 1.0),
        mock.patch.object(contests, "fused_offers", lambda *args: offers(*args)[-1:]),
    ):
        return sparsify.compile(model, example, kernels=kernels, cache=False, **options)


def schedules(fast):
    return [schedule for part in fast._root.parts for schedule in part.schedules.values()]


def groups(fast):
    """For each group: its kind, and its layers' names."""
    return [
        (type(plan.fusion).__name__, *(layer.name for layer in proposal.layers))
        for schedule in schedules(fast)
        for proposal, plan in schedule.groups
    ]
