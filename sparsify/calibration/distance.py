"""How far a pruned or quantised model's outputs lie from its source's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sparsify.runtime.rehearsal import Rehearsal
from sparsify.support.example import Example
from sparsify.support.structure import tensors_in


@dataclass(frozen=True)
class Distance:
    relative_error: float  # the RMS of the difference over the RMS of the dense outputs
    agreement: float | None  # of a classifier: the share of samples with the same top class


def outputs_of(
    model: nn.Module, calls: Iterable[Example], rehearse: Rehearsal | None = None
) -> list[list[Tensor]]:
    rehearse, found = rehearse or Rehearsal(model), []
    for call in calls:
        with rehearse(), torch.no_grad():
            tensors = tensors_in(call.run(model))
            found.append([t.to("cpu", torch.float64, copy=True) for t in _scores_among(tensors)])
    return found


def distance(actual: Iterable[list[Tensor]], expected: Iterable[list[Tensor]]) -> Distance:
    """An output that has changed its shape, as a list of detections may, counts as lost."""
    error = energy = 0.0
    agreements = []
    for ours, theirs in zip(actual, expected, strict=True):
        for index, wanted in enumerate(theirs):
            is_alike = index < len(ours) and ours[index].shape == wanted.shape
            own, counts = ours[index] if is_alike else torch.zeros_like(wanted), wanted.isfinite()
            error += float((own - wanted)[counts].square().sum())
            energy += float(wanted[counts].square().sum())
            if len(theirs) == 1 and wanted.dim() == 2 and wanted.shape[1] > 1:
                agreements += (own.argmax(1) == wanted.argmax(1)).tolist()
    relative = math.sqrt(error / energy) if energy else math.inf if error else 0.0
    share = sum(agreements) / len(agreements) if agreements else None
    return Distance(math.inf if math.isnan(relative) else relative, share)


def _scores_among(tensors: list[Tensor]) -> list[Tensor]:
    """Labels and indices count only where the model gives nothing else."""
    return [tensor for tensor in tensors if tensor.is_floating_point()] or tensors
