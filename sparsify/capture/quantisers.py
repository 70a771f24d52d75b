"""Freezes the fake quantisers of torch.ao and torchao, so that a trace can follow them."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.errors import SparsifyError

_SIGNS = ("fake_quant_enabled", "scale", "zero_point", "activation_post_process")


def is_fake_quantised(model: nn.Module) -> bool:
    """By modules, or by the operators that converting an exported model leaves."""
    graphs = (getattr(module, "graph", None) for module in model.modules())
    targets = (
        node.target for graph in graphs if isinstance(graph, torch.fx.Graph) for node in graph.nodes
    )
    has_operators = any(str(target).startswith("quantized_decomposed.") for target in targets)
    return has_operators or any(map(_is_quantiser, model.modules()))


def freeze_quantisers(model: nn.Module) -> None:
    """Of a copy. Their observers stop, and their hooks become part of `forward`."""
    for path, module in model.named_modules():
        if _is_quantiser(module):
            seen = getattr(module.activation_post_process, "min_val", None)
            is_observing = bool(getattr(module, "observer_enabled", 0))
            if is_observing and seen is not None and not (seen.numel() and seen.isfinite().all()):
                raise SparsifyError(
                    f"the fake quantiser {path!r} has seen no data, so it has no scale; run the "
                    "model on real samples first, or compile the model without quantisers"
                )
            module.forward = functools.partial(_fake_quantise, module)
        if isinstance(module, torch.fx.GraphModule) and any(map(_is_quantiser, module.children())):
            _stop_counting(module)
        hooks = module._forward_hooks
        # It always comes first, so the user's hooks see what they did.
        if (
            hooks
            and getattr(hooks[key := next(iter(hooks))], "__name__", "") == "_observer_forward_hook"
        ):
            del hooks[key]
            module.forward = functools.partial(_with_quantiser, module, module.forward)


def _stop_counting(module: torch.fx.GraphModule) -> None:
    """Exported for training, its norms go on counting batches in eval mode, to no effect."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.add_.Tensor):
        if str(node.args[0].target).endswith("num_batches_tracked") and not node.users:
            module.graph.erase_node(node)
    module.recompile()


def _is_quantiser(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in _SIGNS)


def _fake_quantise(quantiser: Any, x: Tensor) -> Tensor:
    if not quantiser.fake_quant_enabled[0]:
        return x
    scale, zero_point = quantiser.scale.float(), quantiser.zero_point.float().round().int()
    limits = quantiser.quant_min, quantiser.quant_max
    if scale.numel() == 1:
        return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, *limits)
    return torch.fake_quantize_per_channel_affine(x, scale, zero_point, quantiser.ch_axis, *limits)


def _with_quantiser(module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module.activation_post_process(forward(*args, **kwargs))
