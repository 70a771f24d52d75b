"""Gives a floating graph its 8-bit values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from sparsify.ir.quantisation import Quantisation
from sparsify.passes.any_layout import FREE
from sparsify.passes.nodes import example
from sparsify.quantising.placing import Placement, Placer, readers_of
from sparsify.runtime import functions
from sparsify.runtime.operations import operation
from sparsify.runtime.partition import CAPTURABLE

_MOST_STEM_CHANNELS = 8


def convert_values(
    placer: Placer,
    placement: Placement,
    ranges: Mapping[fx.Node, Quantisation],
    dtypes: Mapping[fx.Node, torch.dtype],
) -> None:
    """Puts in the conversions. `dtypes` are those that the values had."""
    operands = {node: node.args for node in placement.layers}
    for value in sorted(placement.made | placement.converted):
        form, readers = ranges[value], sorted(readers_of(value))
        held = value if value in placement.made else None
        if placement.is_stored(value) and value not in placement.made:
            held = _conversion(functions.quantise, value, value.next, form, form.dtype)
        for reader in readers:
            is_layer = reader in placement.layers
            is_input = is_layer and operands[reader][0] is value
            if is_input and held is None and reads_floats(placer, reader):
                continue
            if is_input or (reader in placement.made and not is_layer):
                if held is None or value in placer.volatile:
                    held = _conversion(functions.quantise, value, reader, form, form.dtype)
                if is_input:
                    reader.update_arg(0, held)
                else:
                    reader.replace_input_with(value, held)
            if not placement.is_stored(value) or (reader in placement.made and not is_layer):
                continue
            assert held is not None
            if is_layer and value not in operands[reader][1:]:
                continue
            given = held
            if not placer.takes_bytes(reader, value, placement.layers):
                # Each reader has its own, which a flow then fuses.
                given = _conversion(functions.dequantise, held, reader, form, dtypes[value])
                given.meta["example"] = example(value)
            if is_layer:
                reader.update_arg(1, given)
            else:
                reader.replace_input_with(value, given)
    for node in placement.made:
        if operation(node) == "restore":
            node.update_arg(2, None)
        elif operation(node) == "interpolate":
            node.target = functions.interpolate
        elif operation(node) in ("pad", "pad_beyond") and ranges[node].zero_point:
            node.target, node.args, node.kwargs = _padding_with(node, ranges[node].zero_point)
        if (like := example(node)) is not None:
            node.meta["example"] = _like(like, ranges[node].dtype)
    part = placer.part
    for node in part.graph.find_nodes(op="call_function", target=functions.fake_quantise):
        x = node.all_input_nodes[0]
        node.replace_all_uses_with(x if node in placement.made else _rounded(node, dtypes[node]))
        part.graph.erase_node(node)
    quantisers = part.graph.find_nodes(op="call_function", target=functions.quantise)
    for node in quantisers:
        node.meta[FREE] |= all(user.meta.get(FREE) for user in node.users)
    if quantisers or placement.layers:
        assert part.convention is not None
        part.convention = replace(part.convention, fixes_dtypes=True, hides_grad_mode=True)


def quantisation_of(quantiser: fx.Node) -> Quantisation:
    """It has a fake quantiser's steps, and at least its range."""
    scale, least, most = quantiser.args[1:]
    assert isinstance(scale, float) and isinstance(least, int) and isinstance(most, int)
    if least < 0 and least >= -128 and most <= 127:
        return Quantisation(scale, 0, torch.int8)
    return Quantisation(scale, -least, torch.uint8)


def _padding_with(node: fx.Node, byte: int) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    if operation(node) == "pad_beyond":
        return node.target, (*node.args, byte), {}
    kwargs = {key: value for key, value in node.kwargs.items() if key == "pad"}
    return node.target, node.args[:2], {**kwargs, "value": byte}


def _rounded(quantiser: fx.Node, dtype: torch.dtype) -> fx.Node:
    """The same by conversions, which flows and tapes know."""
    x, form = quantiser.all_input_nodes[0], quantisation_of(quantiser)
    held = _conversion(functions.quantise, x, quantiser, form, form.dtype)
    return _conversion(functions.dequantise, held, quantiser, form, dtype)


def reads_floats(placer: Placer, node: fx.Node) -> bool:
    """A stem's kernel quantises as it reads."""
    layer = placer.layer(node)
    return layer.form == "conv2d" and layer.geometry.in_channels <= _MOST_STEM_CHANNELS


def add_call(function: Any, args: tuple[Any, ...], before: fx.Node, like: Any) -> fx.Node:
    """Of one of sparsify's functions, which takes any strides."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    known = args[0].meta
    node.meta = {
        "module": known.get("module", ""),
        "example": like,
        "is_squeezed": known.get("is_squeezed", False),
        FREE: known.get(FREE, False),
        **dict.fromkeys(("on_device", "from_values", CAPTURABLE), True),
        **dict.fromkeys(("from_shapes", "writes_all"), False),
    }
    return node


def _conversion(
    function: Any, value: fx.Node, before: fx.Node, form: Quantisation, dtype: torch.dtype
) -> fx.Node:
    like = _like(value.meta["example"], dtype)
    return add_call(function, (value, form.scale, form.zero_point, dtype), before, like)


def _like(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=dtype, device="meta")
