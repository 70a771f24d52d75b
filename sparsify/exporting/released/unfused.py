"""A fusion one layer at a time, for the calls that its kernel does not take."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparsify.ir.regions import ConvChain, ConvEpilogue, GlobalPool, Region, SqueezeExcite
from sparsify.kernels.max_pool import max_pool

RunLayer = Callable[[str, Tensor, Tensor | None], Tensor]  # from a role, an input and a residual


def run_apart(
    fusion: Region, run: RunLayer, vectors: Tensor | None, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """`fusion.reference`, in the layers' own dtypes."""

    def through(role: str, x: Tensor, position: int = -1) -> Tensor:
        layer = getattr(fusion, role)
        return run(role, x, inputs[position] if layer.has_residual else None) if layer else x

    x = inputs[0]
    match fusion:
        case ConvEpilogue():
            results = _finish(fusion, through("layer", x, 1), vectors, inputs[-1])
        case ConvChain(body=body, tail=tail):
            residual = through("shortcut", inputs[-1]) if body.has_residual else None
            x = run("body", through("head", x, 1), residual)
            results = [x, through("tail", x)] if tail else [x]
        case SqueezeExcite():
            x = through("depthwise", x)
            gates = through("expand", through("reduce", x.mean((2, 3), keepdim=True)))
            results = [through("project", x * gates)]
        case GlobalPool():
            results = [through("classifier", x.mean((2, 3), keepdim=True))]
        case _:
            raise NotImplementedError(type(fusion).__name__)
    return [result.to(fusion.out_dtype) for result in results]


def _finish(
    fusion: ConvEpilogue, x: Tensor, vectors: Tensor | None, addend: Tensor
) -> list[Tensor]:
    epilogue, pool = fusion.epilogue, fusion.epilogue.pool
    if epilogue.steps:
        # A folded norm's vectors may not fit a narrow dtype.
        x = x.to(torch.promote_types(epilogue.dtype, torch.float32))
        (x,) = replace(epilogue, pool=None, keeps_unpooled=True)(x, vectors, addend)
    x = x.to(epilogue.dtype)
    if pool is None:
        return [x]
    pooled = pool(x) if pool.is_average or not len(x) else max_pool(x, pool.window)
    return [x, pooled] if epilogue.keeps_unpooled else [pooled]
