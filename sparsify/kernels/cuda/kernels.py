"""`two_four` and `patch`: Hopper's own where there is `wgmma`, and sm_80's on any other card."""

from sparsify.kernels.contract import Kernel
from sparsify.kernels.cuda import sm80
from sparsify.kernels.cuda.family import Family, either
from sparsify.kernels.cuda.sm90 import patch, two_four


def _for_any_card(family: Family, *on_hopper: Kernel) -> list[Kernel]:
    elsewhere = family.kernel(), family.finished(), family.stacked()
    return [
        either(*pair, lambda region: region.target.features.has_wgmma)
        for pair in zip(elsewhere, on_hopper, strict=True)
    ]


TWO_FOUR, *FUSED_TWO_FOUR = _for_any_card(
    sm80.TWO_FOUR, two_four.KERNEL, two_four.CONV_EPILOGUE, two_four.CONV_CHAIN
)
PATCH, *FUSED_PATCH = _for_any_card(sm80.PATCH, patch.KERNEL, patch.CONV_EPILOGUE, patch.CONV_CHAIN)
