"""Which candidates are not worth building. Each costs a compiler's run, and most never win."""

from collections.abc import Sequence

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.regions import ConvChain, LoneLayer, Region

# From timing the candidates on the layers of many networks: past these, a kernel hardly ever won.
_MANY_PIXELS = 1024
_VERY_MANY_PIXELS = 4096
_WIDE = 64
_WIDE_BODY = 512
_DENSEST_FOR_CSR = 0.02


def how_many(kernel: str, rivals: set[str], region: Region, masks: Sequence[Tensor]) -> int | None:
    """Of a kernel's configs, likeliest first; None for all. Raises `Refusal` for none."""
    if kernel == "dense" and region.has_int8 and len(rivals) > 1:
        raise Refusal("dense is not timed in 8 bits, where it only stands in for other kernels")
    if "patch" not in rivals:
        return None
    layers = region.layers
    is_large = all(layer.output_pixels >= _MANY_PIXELS for layer in layers)
    untimed = f"{kernel} is not timed, since patch is faster on a layer this large"
    if (
        kernel == "csr"
        and is_large
        and masks[0].count_nonzero() > _DENSEST_FOR_CSR * masks[0].numel()
    ):
        raise Refusal(
            f"{untimed} with under {1 - _DENSEST_FOR_CSR:.0%} zeros; force it with kernels="
        )
    if kernel == "two_four" and isinstance(region, ConvChain) and (region.head or region.tail):
        # A narrow stack waits on its pixels, and a shortcut's leave no room for rings of weights.
        is_heavy = region.tail and region.body.geometry.out_channels >= _WIDE_BODY
        if region.shortcut or not (is_large and is_heavy):
            raise Refusal(
                "two_four is not timed, since patch is faster here; force it with kernels="
            )
        return 1
    if kernel != "tiled":
        return None
    sides = [side for k in layers for side in (k.geometry.in_channels, k.geometry.out_channels)]
    is_product = isinstance(region, LoneLayer) and layers[0].geometry.kernel_size == (1, 1)
    if is_large and all(side >= _WIDE and side % 8 == 0 for side in sides):
        # Other widths leave part of patch's tiles empty, which tells where the tiles are few.
        is_even = all(side.bit_count() == 1 for side in sides)
        if is_even or not is_product or layers[0].output_pixels >= _VERY_MANY_PIXELS:
            if not region.target.features.has_wgmma:  # timed there only by holding a Hopper to it
                return 2
            raise Refusal(f"{untimed}; force it with kernels=")
        return 3
    # Where `patch` reuses its input, `tiled` seldom wins.
    is_narrow = isinstance(region, LoneLayer) and max(sides) < _WIDE  # most of patch's tile is idle
    return None if is_product else 2 if is_narrow else 1
