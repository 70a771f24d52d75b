"""Compiles with every possible region taken: on the GPU, or else in Triton's interpreter."""

import contextlib
from dataclasses import replace
from unittest import mock

import sparsify
from sparsify.calibration import accounting, measuring, whole_model
from sparsify.calibration import programs as calibrating
from sparsify.calibration.grouping import MeasuredProposal
from sparsify.calibration.timer import Timer
from sparsify.fusion import propose
from sparsify.ir.layer import Target
from sparsify.ir.regions import LoneLayer
from sparsify.runtime.operations import operation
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
        # There is no CUDA graph to record, and each run in the interpreter is dear.
        mock.patch.object(whole_model, "_WARM_CALLS", 0),
        mock.patch.object(accounting, "_ROUNDS", 1),
        mock.patch.object(measuring, "building", lambda _: contextlib.nullcontext(lambda _: None)),
    ):
        yield


def _greedy_saving(fusion):
    """Larger groups win, and those with a layer first, if both sides passed their check."""
    proposal = fusion.sized.proposal
    is_sound = fusion.unfused and fusion.best
    is_stem = proposal.layers and len(proposal.nodes) == 1
    saving = len(proposal.nodes) ** 2 if proposal.layers else len(proposal.nodes) / 8
    return saving + len(proposal.layers) if is_sound and not is_stem else 0.0


def compile_fused(model, example, saving=_greedy_saving, kernels=KERNELS, **options):
    """Call inside `as_on_a_gpu`."""
    offers = measuring.choices_for

    def last_if_fused(region, *rest):
        return offers(region, *rest)[0 if isinstance(region, LoneLayer) else -1 :]

    with (
        mock.patch.object(MeasuredProposal, "saving", property(saving)),
        mock.patch.object(calibrating, "_race", return_value=2.0),
        mock.patch.object(Timer, "sampler", return_value=lambda: 1.0),
        mock.patch.object(measuring, "choices_for", last_if_fused),
    ):
        return sparsify.compile(model, example, kernels=kernels, cache=False, **options)


def programs(fast):
    return [program for part in fast._root.parts for program in part.programs.values()]


def groups(fast):
    """For each group: its kind, and its layers' names."""
    return [
        (type(step.plan.region).__name__, *(layer.name for layer in proposal.layers))
        for part in fast._root.parts
        for program in part.programs.values()
        for step in program.fused
        for proposal in propose(part)
        if proposal.nodes == step.nodes
    ]


def flows(fast):
    """For each generated step: its operations."""
    steps = (step for program in programs(fast) for step in program.flows)
    return [" ".join(map(operation, sorted(step.nodes))) for step in steps]
