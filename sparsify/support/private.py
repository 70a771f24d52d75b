"""Every private name of torch that sparsify uses, each looked up when it is first needed.

So a version of torch that lacks one loses only the feature that needs it.
"""

import pkgutil
from typing import Any

import torch

from sparsify.errors import SparsifyError

NAMES = {
    # Modes and transforms
    "are_transforms_active": "torch._C._are_functorch_transforms_active",
    "is_jit_tracing": "torch._C._is_tracing",
    "dispatch_mode_count": "torch._C._len_torch_dispatch_stack",
    "dispatch_mode_at": "torch._C._get_dispatch_stack_at",
    "push_dispatch_mode": "torch._C._push_on_torch_dispatch_stack",
    "pop_dispatch_mode": "torch._C._pop_torch_dispatch_stack",
    "without_dispatch_modes": "torch.utils._python_dispatch._disable_current_modes",
    "function_mode_count": "torch._C._len_torch_function_stack",
    "function_mode_at": "torch._C._get_function_stack_at",
    "DeviceMode": "torch.utils._device.DeviceContext",
    "without_subclasses": "torch._C.DisableTorchFunctionSubclass",
    "without_torch_function": "torch._C.DisableTorchFunction",
    "OpOverload": "torch._ops.OpOverload",
    "global_hooks": "torch.nn.modules.module._global_forward_hooks",
    "global_pre_hooks": "torch.nn.modules.module._global_forward_pre_hooks",
    "default_store": "torch.distributed.distributed_c10d._get_default_store",
    # Memory
    "copy_each": "torch._foreach_copy_",
    "lazy_clone": "torch._lazy_clone",
    "is_copy_on_write": "torch._C._is_cow_tensor",
    "data_address": "torch._C._data_address",
    "storage_use_count": "torch._C._storage_Use_Count",
    "storage_at": "torch._C._construct_storage_from_data_pointer",
    "extension_path": "torch._C.__file__",
    # CUDA
    "current_raw_stream": "torch._C._cuda_getCurrentRawStream",
    "clear_cublas_workspaces": "torch._C._cuda_clearCublasWorkspaces",
    "begin_allocating_to_pool": "torch._C._cuda_beginAllocateCurrentThreadToPool",
    "end_allocating_to_pool": "torch._C._cuda_endAllocateToPool",
    "release_pool": "torch._C._cuda_releasePool",
    # The public function drops a reference to each of its arguments, which in time frees them.
    "memory_snapshot": "torch.cuda.memory._snapshot",
    "cuda_sleep": "torch.cuda._sleep",
    "addmm_activation": "torch._addmm_activation",
    # oneDNN
    "onednn_pack_linear": "torch.ops.mkldnn._reorder_linear_weight",
    "onednn_pack_convolution": "torch.ops.mkldnn._reorder_convolution_weight",
    "onednn_linear": "torch.ops.mkldnn._linear_pointwise",
    "onednn_convolution": "torch.ops.mkldnn._convolution_pointwise",
    # What `torch.save` names
    "layout_by_name": "torch.serialization._get_layout",
    "rebuild_tensor": "torch._utils._rebuild_tensor",
    "rebuild_tensor_v2": "torch._utils._rebuild_tensor_v2",
    "rebuild_tensor_v3": "torch._utils._rebuild_tensor_v3",
    "rebuild_sparse_tensor": "torch._utils._rebuild_sparse_tensor",
    "rebuild_quantized_tensor": "torch._utils._rebuild_qtensor",
    # Export
    "pytree": "torch.utils._pytree",
    "check": "torch._check",
    "assert_async": "torch._assert_async",
    "assert_scalar": "torch.ops.aten._assert_scalar.default",
}


class Missing(SparsifyError, AttributeError):
    """This version of torch has no such name."""


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        globals()[name] = value = pkgutil.resolve_name(NAMES[name])
    except (AttributeError, ImportError):
        raise Missing(
            f"this needs {NAMES[name]}, which torch {torch.__version__} lacks; upgrade sparsify, "
            "or install a version of torch that it supports"
        ) from None
    return value


def is_in_forward_mode() -> bool:
    """Whether forward-mode derivatives are being taken."""
    return torch.autograd.forward_ad._current_level >= 0
