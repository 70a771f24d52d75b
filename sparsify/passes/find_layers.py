"""Replaces each convolution or matrix product that has a constant weight with a layer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.ir.layer import FLOATING_DTYPES, Geometry
from sparsify.ir.phases import Transposition
from sparsify.passes.aliasing import Aliasing
from sparsify.passes.context import Context
from sparsify.passes.nodes import TRANSPOSITION, arguments, constant, example, integers
from sparsify.reporting.patterns import pattern_of
from sparsify.runtime.convention import Convention
from sparsify.runtime.functions import is_channels_last
from sparsify.runtime.layers import PLAIN_FORMS, CompiledLayer, FusedLayer, PlainConvolution
from sparsify.runtime.naming import free_name
from sparsify.runtime.operations import LAYER_OPERATIONS, is_in_place, operation
from sparsify.runtime.part import TracedPart

_OPERANDS = {"input": None, "weight": None, "bias": None}


def find_layers(part: TracedPart, context: Context) -> None:
    """Leaves the source's weight and bias in each layer's meta, for folding at full precision."""
    assert part.convention is not None
    aliasing = Aliasing(part)
    twins: dict[tuple[int, int, str], CompiledLayer] = {}
    for node in list(part.graph.nodes):
        form, out = operation(node), example(node)
        call = _call(node, form) if form in LAYER_OPERATIONS and node.meta["on_device"] else None
        if call is None or out is None or out.dtype not in FLOATING_DTYPES:
            continue
        x, weight, bias = (call.pop(name) for name in _OPERANDS)
        origin = weight.meta.get("origin") if isinstance(weight, fx.Node) else None
        weight, has_bias, bias = constant(part, weight), bias is not None, constant(part, bias)
        if weight is None or not weight.numel() or example(x) is None:
            continue
        if has_bias and (bias is None or bias.dim() != 1):
            continue
        forces_channels_last = weight.dim() == 4 and is_channels_last(weight)
        key = (id(weight), id(bias), form)
        owners = context.weight_owners.get(origin, [])
        name = node.meta["module"] if node.meta["module"] in owners or not owners else owners[0]
        if form in ("mm", "matmul", "addmm"):
            form, weight = "linear", weight.T if weight.dim() == 2 else weight
        extra = call.get("output_padding")
        if transposition := _transposition(form, x, weight, call):
            form, groups = form.replace("_transpose", ""), call["groups"]
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
            # As with padding, constant channels add less to some pixels than to others.
            call = {"stride": 1, "padding": 1, "dilation": 1, "groups": groups}
        layer = _layer(name, form, weight, call, out.dtype, part.convention, context)
        if layer is None:
            continue
        if isinstance(layer, FusedLayer) and bias is not None and len(bias) != len(weight):
            continue  # a bias that broadcasts
        # Calls of one layer share its weights until a norm is folded into one of them.
        twin = twins.setdefault(key, layer)
        layer.set_weights(*((weight, bias) if twin is layer else (twin.weight, twin.bias)))
        layer.sparsity = 1 - int(torch.count_nonzero(weight)) / weight.numel()
        layer.pattern = pattern_of(weight)
        target = free_name(name, lambda taken: hasattr(part, taken), context.source_names)
        part.add_module(target, layer)
        with part.graph.inserting_before(node):
            new = part.graph.create_node(
                "call_module", target, (x,), name=free_name(name, lambda _: False)
            )
        new.meta = {**node.meta, "weights": (weight, bias), "channels_last": forces_channels_last}
        aliasing.replace(node, new)
        if transposition:
            new.meta |= {TRANSPOSITION: transposition, "output_padding": extra}


def _call(node: fx.Node, form: str) -> dict[str, Any] | None:
    if "transpose" in form:
        return arguments(
            node, **_OPERANDS, stride=1, padding=0, output_padding=0, groups=1, dilation=1
        )
    if form.startswith("conv"):
        return arguments(node, **_OPERANDS, stride=1, padding=0, dilation=1, groups=1)
    if form == "addmm":
        call = arguments(node, bias=None, input=None, weight=None)
        return None if is_in_place(node) else call
    return arguments(node, **_OPERANDS)


def _transposition(
    form: str, x: fx.Node, weight: Tensor, options: dict[str, Any]
) -> Transposition | None:
    """None for other forms, and where ordinary layers cannot compute it."""
    images, rank = example(x), weight.dim() - 2
    if "transpose" not in form or rank > 2 or type(options["groups"]) is not int:
        return None
    if images is None or images.dim() != weight.dim() or x.meta["is_squeezed"]:
        return None
    geometry, extra = _geometry(weight, options), options["output_padding"]
    if geometry and isinstance(extra, list | tuple) and len(extra) == rank:
        # What `output_size=` computes is taken at its largest, and the rest is cropped.
        axes = zip(extra, geometry.stride[-rank:], geometry.dilation[-rank:], strict=True)
        extra = [s - 1 if isinstance(e, fx.Node) and s > d else e for e, s, d in axes]
    extra = integers(extra, rank)
    return Transposition.of(geometry, (0, *extra)[-2:]) if geometry and extra else None


def _layer(
    name: str,
    form: str,
    weight: Tensor,
    options: dict[str, Any],
    dtype: torch.dtype,
    convention: Convention,
    context: Context,
) -> CompiledLayer | None:
    if fx.node.map_arg(options, lambda node: None) != options:
        return None  # its stride or padding is computed at run time
    if form in PLAIN_FORMS:
        plain = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
        return PlainConvolution(name, form, dtype, plain)
    if form == "linear":
        geometry = Geometry(weight.shape[1], weight.shape[0]) if weight.dim() == 2 else None
    else:
        geometry = _geometry(weight, options)
    if geometry is None:
        return None
    return FusedLayer(name, form, context.dtype or dtype, geometry, convention.autocast)


def _geometry(weight: Tensor, options: dict[str, Any]) -> Geometry | None:
    rank = weight.dim() - 2
    stride, dilation = (integers(options[name], rank) for name in ("stride", "dilation"))
    padding = options["padding"]
    before = integers(0 if isinstance(padding, str) else padding, rank)
    if stride is None or dilation is None or before is None:
        return None
    sides = [(amount, amount) for amount in before]
    if padding == "same":
        spans = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        sides = [(span // 2, span - span // 2) for span in spans]
    flat = (1,) * (2 - rank)  # Conv1d is an image of one row
    padding = (sides[0] if rank == 2 else (0, 0)) + sides[-1]
    window: Any = (flat + tuple(weight.shape[2:]), flat + stride, padding, flat + dilation)
    groups = options["groups"]
    return replace(Geometry(weight.shape[1] * groups, weight.shape[0], *window), groups=groups)
