"""The memory behind strided tensors."""

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from sparsify.support import private

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALIGNMENT = 512  # bytes, as torch's own on a GPU


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its elements, and torch's own kernels compute with them."""
    has_own_kernels = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_array = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_array and not has_own_kernels


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share a storage."""
    return tensor.untyped_storage().data_ptr()


def address_of(tensor: Tensor) -> int:
    """`memory_of` for a tensor of any layout: 0 where there is no one storage."""
    return memory_of(tensor) if tensor.layout == torch.strided else 0


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def laid_over(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    """`storage`, read as `like` reads its own."""
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


def with_bases(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each once. A view keeps its base alive, whatever becomes of its own data."""
    related = {id(t): t for tensor in tensors for t in (tensor, tensor._base) if t is not None}
    return list(related.values())


def borrowed(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    """The same memory, as `device`'s. It keeps nothing alive."""
    return private.storage_at(storage.data_ptr(), device, storage.nbytes())  # type: ignore[no-any-return]


def relocate(
    tensors: Iterable[Tensor], allocate: Callable[[int], torch.UntypedStorage] | None = None
) -> None:
    """Moves them into one new block of their device, sharing memory as they did."""
    sharers: dict[int, list[Tensor]] = {}
    for tensor in with_bases(tensors):
        if address := address_of(tensor):
            sharers.setdefault(address, []).append(tensor)
    if not (old := [group[0].untyped_storage() for group in sharers.values()]):
        return
    starts = [0, *itertools.accumulate(s.nbytes() + -s.nbytes() % _ALIGNMENT for s in old)]
    size = starts.pop()
    block = allocate(size) if allocate else torch.UntypedStorage(size, device=old[0].device)
    new = [
        block[i : i + storage.nbytes()].copy_(storage)
        for i, storage in zip(starts, old, strict=True)
    ]
    if block.is_cuda:  # any stream may read them next
        torch.cuda.current_stream(block.device).synchronize()
    for group, storage in zip(sharers.values(), new, strict=True):
        for tensor in group:
            tensor.data = laid_over(storage, tensor)


def version_of(value: object) -> int:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def same_tensor(first: Tensor, second: Tensor) -> bool:
    """Bit for bit, so that NaN equals itself."""
    with private.without_torch_function():
        kinds = [(t.shape, t.dtype, t.device, t.requires_grad) for t in (first, second)]
        if kinds[0] != kinds[1] or not (is_plain(first) and is_plain(second)):
            return False
        order = sorted(range(first.dim()), key=first.stride, reverse=True)
        pair = [t.detach().resolve_conj().resolve_neg().permute(order) for t in (first, second)]
        if all(
            t.is_contiguous() and t.nbytes % 8 == t.storage_offset() == 0 < t.nbytes for t in pair
        ):
            # torch compares one element at a time.
            return torch.equal(*(t.as_strided((t.numel(),), (1,)).view(torch.int64) for t in pair))
        return torch.equal(*map(as_bits, pair))


def as_bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS.get(tensor.itemsize, tensor.dtype))


def axis_order(x: Tensor) -> tuple[int, ...]:
    """Outermost first. `Tensor.dim_order` would import sympy, which takes some 35 MB."""
    return tuple(sorted(range(x.dim()), key=lambda a: (x.stride(a), x.shape[a]), reverse=True))
