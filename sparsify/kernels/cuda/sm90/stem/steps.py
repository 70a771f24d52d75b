"""All that a stem does to its sums, as one chain of steps and a last rounding."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Step
from sparsify.ir.regions import Constants, ConvEpilogue
from sparsify.kernels.cuda.finishing import BYTES, ROWS, Finish


def _is_folded(region: ConvEpilogue) -> bool:
    """With no step in between, the rounding takes the activation, and one scale does for all."""
    return region.out_dtype in BYTES and not region.epilogue.steps


def last_rounding(region: ConvEpilogue) -> Finish:
    finish = Finish.of(region.layers[0], epilogue=region.epilogue)
    return finish if _is_folded(region) else replace(finish, activation=Activation())


def steps_of(region: ConvEpilogue) -> tuple[Step, ...]:
    (layer,), epilogue = region.layers, region.epilogue
    if _is_folded(region):
        return Step("scale"), Step("shift")
    first, last = ([Step("scale")] if form else [] for form in (layer.formats, epilogue.output))
    return (*first, Step("shift"), Step("activation", layer.activation), *epilogue.steps, *last)


def vectors_of(region: ConvEpilogue, constants: Constants, filters: int) -> Tensor:
    """A row for each step, padded to `filters`."""
    (layer,), epilogue = region.layers, region.epilogue
    finish = last_rounding(region)
    if not _is_folded(region):
        finish = replace(finish, output=torch.float32)
    table = dict(zip(ROWS, finish.vectors(constants, filters), strict=True))
    scale, bias = table["scale"], table["bias"]
    if _is_folded(region):
        return torch.stack([scale, bias])
    rows = [scale, bias, bias] if layer.formats else [bias, bias]  # the activation's is not read
    if constants.vectors is not None and epilogue.steps:
        rows += F.pad(constants.vectors.to(bias), (0, filters - layer.geometry.out_channels))
    if epilogue.output:
        rows.append(torch.full_like(bias, 1 / epilogue.output.scale))
    return torch.stack(rows)
