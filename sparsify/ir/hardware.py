"""What each generation of NVIDIA's GPUs can do, and a way to run one's kernels on a newer one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from sparsify.errors import SparsifyError

RESERVED_SHARED_BYTES = 1024  # by the driver, for each block


@dataclass(frozen=True)
class Features:
    example: str  # a card of this kind, which stands for it where there is none
    processors: int = 1  # of that card
    shared_kib: int = 1  # of a multiprocessor, for all its blocks
    has_sparse_cores: bool = True  # `mma.sp` and `cp.async`, and all that Triton's kernels need
    has_wgmma: bool = False  # with the copy engine and clusters
    overlaps_launches: bool = False  # a kernel may start while the one before it ends

    @property
    def shared_memory(self) -> int:
        """The most bytes that one block may use."""
        return 1024 * self.shared_kib - RESERVED_SHARED_BYTES


# By compute capability: 86 for sm_86.
FEATURES = {
    80: Features("an A100", 108, 164),
    86: Features("an A10", 72, 100),
    87: Features("a Jetson AGX Orin", 16, 164),
    89: Features("an L40S", 142, 100),
    90: Features("an H100", 132, 228, has_wgmma=True, overlaps_launches=True),
    100: Features("a B200", 148, 228, overlaps_launches=True),
    120: Features("an RTX 5090", 170, 100, overlaps_launches=True),
}
_OLDER = Features("an older card, or another vendor's", has_sparse_cores=False)
_held: list[int] = []


def features_of(capability: int) -> Features:
    """A card that the table lacks counts as the one before it, but `wgmma` is Hopper's alone."""
    known = [
        other
        for other, features in FEATURES.items()
        if other == capability or (other < capability and not features.has_wgmma)
    ]
    return FEATURES[max(known)] if known else _OLDER


def architecture_name(capability: int) -> str:
    return f"sm_{capability}" if capability else "another vendor's"


def require_known(capability: int) -> None:
    if capability not in FEATURES:
        known = ", ".join(map(str, FEATURES))
        raise SparsifyError(f"the capability must be one of {known}, got {capability}")


def can_stand_in(own: int, capability: int) -> bool:
    """Whether a GPU of capability `own` can run the kernels of a card of `capability`."""
    wanted, features = features_of(capability), features_of(own)
    is_roomy = wanted.shared_kib <= features.shared_kib
    return own == capability or (own > capability and is_roomy and not wanted.has_wgmma)


@contextlib.contextmanager
def held_to(capability: int | None) -> Iterator[None]:
    """Inside, in every thread, a newer GPU keeps to that card's instructions and shared memory.

    It is for trying kernels without their card. NVIDIA's own libraries cannot be held.
    """
    if capability is None:
        yield
        return
    require_known(capability)
    _held.append(capability)
    try:
        yield
    finally:
        _held.pop()


def acting_capability(own: int) -> int:
    """What a GPU of capability `own` passes for."""
    return _held[-1] if _held and can_stand_in(own, _held[-1]) else own


def shared_percent(capability: int, own: int) -> int:
    """Of its shared memory, what a GPU of capability `own` may use when it passes for another."""
    return 100 * features_of(capability).shared_kib // features_of(own).shared_kib
