"""How an op joins `torch.ops.sparsify`.

Saved programs name an op by its schema, so a released schema never changes. What may grow goes in
the description.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsify.support import private

SUBJECT = "the exported program"
_LIBRARY = torch.library.Library("sparsify", "DEF")

OverLists = Callable[[list[Tensor], list[Tensor], str], list[Tensor]]


def register(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    remember: Callable[..., None],
    backward: Callable[..., Any],
) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsify::{name}", fake, lib=_LIBRARY)
    torch.library.register_autograd(
        f"sparsify::{name}", backward, setup_context=remember, lib=_LIBRARY
    )
    return getattr(torch.ops.sparsify, name).default


def register_over_lists(name: str, real: OverLists, fake: OverLists, plain: OverLists) -> Any:
    """`plain` computes the same with torch's operations, for gradients."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.count, ctx.text = len(inputs[0]), inputs[2]
        ctx.save_for_backward(*inputs[0], *inputs[1])

    def backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
        needs, count = [*ctx.needs_input_grad[0], *ctx.needs_input_grad[1]], ctx.count
        # Views, so that a tensor which is passed twice gets each share once, and can go on to a
        # second derivative.
        with torch.enable_grad(), torch.autocast(gradients[0].device.type, enabled=False):
            held = zip(ctx.saved_tensors, needs, strict=True)
            tensors = [x.view_as(x) if is_needed else x.detach() for x, is_needed in held]
            results = plain(tensors[:count], tensors[count:], ctx.text)
            pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
        found = iter(
            torch.autograd.grad(
                [result for result, _ in pairs],
                [x for x in tensors if x.requires_grad],
                [gradient for _, gradient in pairs],
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        each = [next(found) if is_needed else None for is_needed in needs]
        return each[:count], each[count:], None

    schema = f"{name}(Tensor[] inputs, Tensor[] constants, str description) -> Tensor[]"
    op = register(schema, real, fake, remember, backward)
    for kind in ("CPU", "CUDA"):
        _add_shortcut(op, kind, real)
    return op


def _add_shortcut(op: Any, kind: str, real: OverLists) -> None:
    """With no gradient to record, a call need not go back through the dispatcher into Python."""
    key = getattr(torch.DispatchKey, f"Autograd{kind}")
    general = torch.library.get_kernel(op, key)

    def first(keys: Any, inputs: list[Tensor], constants: list[Tensor], text: str) -> Any:
        # Any other key below stands for a tracer, a mode or a subclass.
        if keys.remove(key).highestPriorityTypeId() == below and not private.is_in_forward_mode():
            tracks = torch.is_grad_enabled() and any(x.requires_grad for x in inputs + constants)
            if not tracks:
                return real(inputs, constants, text)
        return general.call_boxed(keys, inputs, constants, text)

    below = getattr(torch.DispatchKey, kind)
    _LIBRARY.impl(op, first, key.name, with_keyset=True)
