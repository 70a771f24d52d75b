"""The memory behind strided tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sparsify.support import private

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
