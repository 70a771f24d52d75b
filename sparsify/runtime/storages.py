"""The memory behind strided tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its elements, and torch's own kernels compute with them."""
    has_own_kernels = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_array = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_array and not has_own_kernels


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share a storage."""
    return tensor.untyped_storage().data_ptr()


def laid_over(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    """`storage`, read as `like` reads its own."""
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


def with_bases(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each once. A view keeps its base alive, whatever becomes of its own data."""
    related = {id(t): t for tensor in tensors for t in (tensor, tensor._base) if t is not None}
    return list(related.values())
