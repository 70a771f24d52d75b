"""Changes layout, dtype and padding in one pass; torch's strided copy reads uncoalesced."""

import math

from torch import Tensor

from sparsify.kernels.triton.launch import ceil_div, launch, next_power_of_two
from sparsify.kernels.triton.scaling import Numbers

_TILE = 2048


def copy_padded(x: Tensor, out: Tensor, top: int, left: int, order: str, numbers: Numbers) -> None:
    """Writes all of `out`, which is dense in `order`: `x` at (top, left), and zeros around it."""
    batch, channels = x.shape[:2]
    stride_n, stride_c, stride_h, stride_w = x.stride()
    if stride_c == 1 and channels > 1:
        run, vector = "c", math.gcd(8, channels, stride_n, stride_h, stride_w)
    elif stride_n == 1 and batch > 1:
        run, vector = "n", math.gcd(8, batch, stride_c, stride_h, stride_w)
    else:
        run, vector = "", 1
    _, out_channels, out_height, out_width = out.shape
    transposes = run == "c" or order == "NHWC"
    block_c = min(next_power_of_two(out_channels), 32 if transposes else 8)
    block_pixels = min(_TILE // block_c, 512)
    launch(
        "sparsify.kernels.triton.programs:copy_padded",
        ceil_div(out_channels, block_c) * ceil_div(batch * out_height * out_width, block_pixels),
        (x, out, numbers, *x.shape, *x.stride(), *out.shape[1:], top, left),
        {
            "SOURCE_RUN": run,
            "SOURCE_VECTOR": vector,
            "OUT_ORDER": order,
            "OUT_VECTOR": math.gcd(8, {"NHWC": out_channels, "CHWN": batch}.get(order, 1)),
            "BLOCK_C": block_c,
            "BLOCK_PIXELS": block_pixels,
        },
        overlap=True,
    )
