"""Gradients through compiled kernels: the backward pass runs the dense graph again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsify.support.modes import autocast_dtype

Function = Callable[..., tuple[Any, ...]]


class Recomputed(torch.autograd.Function):
    """`fast` and `dense` must be pure, take the same operands, and return separate tensors."""

    @staticmethod
    def forward(
        context: Any, fast: Function, dense: Function, needs_grad: Sequence[bool], *operands: Any
    ) -> tuple[Tensor, ...]:
        tensors = [value if isinstance(value, Tensor) else None for value in operands]
        context.save_for_backward(*tensors)
        context.numbers = [None if isinstance(value, Tensor) else value for value in operands]
        device = next(tensor.device for tensor in tensors if tensor is not None)
        context.dense, context.autocast = dense, (device.type, autocast_dtype(device))
        context.set_materialize_grads(False)
        # Autograd would forbid writing to a result that is a view.
        results = tuple(result.detach() for result in fast(*operands))
        context.mark_non_differentiable(
            *(result for result, needs in zip(results, needs_grad, strict=True) if not needs)
        )
        return results

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        kind, dtype = context.autocast
        needs, is_differentiated = context.needs_input_grad[3:], torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(kind, dtype, enabled=dtype is not None):
            # Through views, no gradient reaches an operand's hooks or history twice.
            operands = [
                number if tensor is None else tensor.view_as(tensor)
                for tensor, number in zip(context.saved_tensors, context.numbers, strict=True)
            ]
            results = context.dense(*operands)
        pairs = [(r, grad) for r, grad in zip(results, given, strict=True) if grad is not None]
        found = iter(
            torch.autograd.grad(
                [result for result, _ in pairs],
                [operand for operand, need in zip(operands, needs, strict=True) if need],
                [grad for _, grad in pairs],
                allow_unused=True,
                create_graph=is_differentiated,
            )
        )
        return None, None, None, *(next(found) if need else None for need in needs)
