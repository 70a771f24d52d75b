"""`sparsify layer`."""

import warnings
from dataclasses import replace
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

from sparsify.calibration.bench import Bench
from sparsify.cli import options
from sparsify.cli.layer_results import as_data, as_text, best_of_each, refused
from sparsify.cli.options import misused, option
from sparsify.cli.output import Output, say
from sparsify.cli.ptx import as_assembly, listings_of
from sparsify.cli.racing import Race, Result
from sparsify.cli.targets import in_8_bits, offers, target_for
from sparsify.errors import SparsifyError, SparsifyWarning
from sparsify.ir.hardware import held_to
from sparsify.ir.layer import DTYPE_NAMES, Geometry, Layer, Target, mask_digest, tf32_allowed
from sparsify.kernels.triton import tiled
from sparsify.kernels.triton.tiled.space import Tile
from sparsify.options import check_kernels
from sparsify.pruning import prune
from sparsify.reporting.data import plain
from sparsify.reporting.text import page, shape
from sparsify.support.modes import working_on

_TILE_SIDES = (16, 32, 64, 128, 256)
_MOST_STAGES = 4
_HOPPER = 90


def _size(*names: str, help: str, least: int = 1) -> Any:
    return typer.Option(*names, min=least, metavar="INT", help=help, show_default=False)


def layer(
    channels: Annotated[int, _size("-C", "--channels", help="Input channels, or features.")],
    filters: Annotated[int, _size("-K", "--filters", help="Output channels, or features.")],
    batch: Annotated[int, _size("-N", "--batch", help="Images, or rows; 1 by default.")] = 1,
    height: Annotated[int, _size("-H", "--height", help="Of the image; 1 by default.")] = 1,
    width: Annotated[int | None, _size("-W", "--width", help="H by default.")] = None,
    rows: Annotated[int, _size("-R", "--filter-height", help="1 by default.")] = 1,
    columns: Annotated[int | None, _size("-S", "--filter-width", help="R by default.")] = None,
    stride: Annotated[int, _size("--stride", help="1 by default.")] = 1,
    padding: Annotated[
        int | None, _size("--padding", least=0, help="Half the filter by default.")
    ] = None,
    dilation: Annotated[int, _size("--dilation", help="1 by default.")] = 1,
    groups: Annotated[int, _size("--groups", help="1 by default.")] = 1,
    sparsity: Annotated[
        str | None, option("--sparsity", metavar="SHARE", help="Of zeros: 0.9 or 90%.")
    ] = None,
    pattern: options.Pattern = None,
    block: options.Block = None,
    dtype: Annotated[
        str | None,
        option("--dtype", metavar="DTYPE", help="fp16, bf16, fp32 or int8; fp16 on a GPU."),
    ] = None,
    out_dtype: Annotated[
        str | None, option("--out-dtype", metavar="DTYPE", help="fp32 keeps the sums unrounded.")
    ] = None,
    tile: Annotated[
        str | None,
        option("--tile", metavar="MxNxK", help="For tiled: pixels, filters and terms of a step."),
    ] = None,
    kernels: options.Kernels = None,
    device: options.Device = None,
    capability: options.Capability = None,
    every_config: Annotated[
        bool, option("--all", help="List every config, and not only each kernel's best.")
    ] = False,
    ptx: Annotated[
        bool, option("--ptx", help="Print the generated PTX; without a GPU, by default for sm_90.")
    ] = False,
    as_json: options.Json = False,
) -> Output:
    """Check and time one convolution or matrix product on every kernel.

    With H, W, R and S left at 1, it is the product of an NxC and a CxK matrix.
    """
    place = options.device(device)
    card = options.capability(capability) or (_HOPPER if ptx and place.type != "cuda" else None)
    with held_to(card):
        target = target_for(place, card)
        can_run = target == Target.of(place)
    element = options.dtype(dtype, "--dtype", "int8") or (
        torch.float16 if target.kind == "cuda" else torch.float32
    )
    result_dtype = options.dtype(out_dtype, "--out-dtype", "int8") or element
    if result_dtype not in (element, torch.float32):
        raise misused("--out-dtype", f"it must be fp32 or the inputs' {DTYPE_NAMES[element]}")
    names = check_kernels(options.names(kernels))[0]
    pruning = options.pruning(sparsity, pattern, block, "--sparsity")
    window, size = (rows, columns or rows), (batch, height, width or height)
    down, across = (dilation * (taps - 1) // 2 if padding is None else padding for taps in window)
    sides = (down, down, across, across)
    geometry = Geometry(channels, filters, window, (stride,) * 2, sides, (dilation,) * 2, groups)
    wanted = _describe(geometry, size, element, target)
    on_gpu = wanted if target.kind == "cuda" else replace(wanted, target=Target.example(_HOPPER))
    own_tile = None if tile is None else _tile(tile, on_gpu, names)
    if own_tile and target.kind != "cuda":
        raise SparsifyError(
            "--tile is for the tiled kernel, which needs a CUDA GPU, and this runs on the CPU; "
            "add --ptx to see the code that it would run"
        )

    with held_to(card), working_on(place):
        bench = _bench(wanted, _weight(geometry, pruning).to(place), result_dtype)
        found, refusals = offers(bench, names)
        if own_tile is not None and tiled.KERNEL in found:
            found[tiled.KERNEL] = [own_tile]
        if can_run:
            results = Race(bench, result_dtype).run(found)
        else:
            say("note", f"nothing here runs the kernels of {target.name}, so nothing is timed")
            results = [Result(kernel, config) for kernel in found for config in found[kernel]]
        if target.chip and any(kernel.name == "dense" for kernel in found):
            say("note", "dense is NVIDIA's library, which still uses all that this GPU has")
        listings: dict[str, str] = {}
        if ptx:
            best = {r.kernel: [r.config] for r in best_of_each(results) if r.microseconds}
            listings, without = listings_of(bench, {**found, **best}, result_dtype)
            if not can_run:  # otherwise their results say what became of them
                results, refusals = [], refusals | without
    data = as_data(bench, result_dtype, results if every_config else best_of_each(results))
    data["results"] += [refused(name, why) for name, why in refusals.items()]
    faults = [result.rejected for result in results if result.is_faulty]
    failure = next(iter(faults), None)
    if not failure and not (listings if ptx else any(not r.rejected for r in results)):
        reasons = "; ".join(dict.fromkeys(entry["rejected"] or "" for entry in data["results"]))
        failure = f"no kernel {'has PTX for' if ptx else 'runs'} this layer: {reasons}"
    text = page(as_text(data) if results else "", *as_assembly(listings))
    return Output(text, plain({**data, "ptx": listings}), as_json, failure)


def _describe(
    geometry: Geometry, size: tuple[int, int, int], dtype: torch.dtype, target: Target
) -> Layer:
    if geometry.in_channels % geometry.groups or geometry.out_channels % geometry.groups:
        raise misused("--groups", f"{geometry.groups} must divide both C and K")
    if min(geometry.output_size(*size[1:])) < 1:
        padded = shape(geometry.padded_size(*size[1:]))
        raise misused("-R", f"the filter is larger than the padded image of {padded}")
    is_linear = size[1:] == (1, 1) and geometry.is_pointwise and geometry.groups == 1
    tf32 = dtype == torch.float32 and target.kind == "cuda" and tf32_allowed(is_linear)
    return Layer(geometry, size, dtype, target, is_linear=is_linear, allow_tf32=tf32)


def _tile(text: str, layer: Layer, kernels: tuple[str, ...]) -> Tile:
    m, n, k = options.sizes(text, "--tile", "128x128x64", count=3)
    if not {m, n, k} <= set(_TILE_SIDES):
        raise misused("--tile", f"each side must be a power of two from 16 to 256, got {text}")
    if tiled.KERNEL.name not in kernels:
        raise misused("--tile", "it is for tiled, which --kernels leaves out")
    stage, room = (m + n) * k * layer.dtype.itemsize, layer.target.shared_memory
    if stage > room:
        raise misused(
            "--tile",
            f"{text} needs {stage // 1024} KiB of shared memory, and {layer.target.name} has "
            f"{room // 1024}",
        )
    return Tile(m, n, k, 4 if m * n <= 128 * 64 else 8, min(_MOST_STAGES, room // stage))


def _weight(geometry: Geometry, pruning: dict[str, Any] | None) -> Tensor:
    filters, channels, rows, columns = geometry.weight_shape
    values = torch.randn(geometry.weight_shape, generator=torch.Generator().manual_seed(0))
    values /= geometry.filter_length**0.5
    if pruning is None:
        return values
    holder = nn.Conv2d(channels, filters, (rows, columns), bias=False, device="meta")
    holder.weight = nn.Parameter(values)
    # `prune` spares the filters of a model's last layer.
    if pruning["pattern"] == "channel":
        holder.last = nn.Linear(1, 1)
    with warnings.catch_warnings(action="ignore", category=SparsifyWarning):
        prune(holder, **pruning)
    if not hasattr(holder, "weight_mask"):
        raise SparsifyError(
            f"a {shape(values.shape)} weight cannot take the pattern {pruning['pattern']}; 2:4 "
            "needs channels in fours, and --block must divide K and C several times"
        )
    return holder.weight.detach()


def _bench(layer: Layer, weight: Tensor, out_dtype: torch.dtype) -> Bench:
    weight = weight.contiguous(memory_format=torch.channels_last)
    if layer.dtype == torch.int8:
        return in_8_bits(Bench.of(layer, weight, None), out_dtype)
    weight = weight.to(layer.dtype)
    return Bench.of(replace(layer, mask_digest=mask_digest(weight)), weight, None)
