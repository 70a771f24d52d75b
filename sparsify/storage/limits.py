"""What a document may ask for. All of it is counted before anything is unpacked."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from sparsify.errors import SparsifyError
from sparsify.storage.container import PastLimit, are_whole, require
from sparsify.storage.layers import checked_size, read_geometry
from sparsify.storage.tensors import held_at, stored_bytes

MOST_PARTS = 4096
MOST_NODES = 50_000
MOST_TENSORS = 100_000
MOST_PLANS = 256  # of one layer; also tuned inputs and batch sizes
MOST_AXES = 32
MOST_ELEMENTS = 2**34  # of a weight, or of a layer's or the model's input or output
MOST_REACH = 2**16  # padding, stride and dilation

_BASE_BYTES = 1 << 30
_BYTES_PER_FILE_BYTE = 1024
_MOST_DEFAULT_BYTES = 64 << 30
_BYTES_PER_PLAN = 1 << 20  # stands for the time that building and checking any plan takes
_LARGEST_WHOLE_BORDER_BYTES = 32 << 20
_BYTES_PER_NODE = 1 << 13
_PRODUCTS_PER_BYTE = 256  # prices the arithmetic of checking a plan


def allowance(file_bytes: int, max_bytes: Any = None) -> int:
    """The memory that a file of this size may ask for."""
    if max_bytes is None:
        return min(_BASE_BYTES + _BYTES_PER_FILE_BYTE * file_bytes, _MOST_DEFAULT_BYTES)
    if not are_whole([max_bytes], 1):
        raise SparsifyError(f"max_bytes must be a positive whole number, got {max_bytes!r}")
    return int(max_bytes)


def check_bytes(asked: int, allowed: int) -> None:
    if asked > allowed:
        raise PastLimit(
            f"loading it asks for {asked:,} bytes of memory, and at most {allowed:,} are allowed; "
            "if you trust it, pass a larger max_bytes to sparsify.load"
        )


def check_document(document: dict[str, Any], stored: dict[str, Tensor]) -> int:
    """Holds the document to the fixed limits, and returns the bytes that loading it asks for."""
    parts, index = document["parts"], document["tensors"]
    _at_most(len(parts) + len(document["python_parts"]), MOST_PARTS, "parts")
    check_counts(parts, index)
    _at_most(len(document["tuned_inputs"]), MOST_PLANS, "tuned inputs")
    _at_most(len(document["report"]["model_times"]), MOST_PLANS, "batch sizes")
    for part in parts:
        _at_most(len(part["prefers_source"]), MOST_NODES, "batch sizes")
    for inputs in document["tuned_inputs"]:
        for shape, order in inputs:
            check_shape(shape, order, "a tuned input")

    sizes = []
    for number, entry in enumerate(index):
        require(f"{number}.values" in stored, f"tensor {number} has no values")
        sizes.append(stored_bytes(entry, stored[f"{number}.values"]))
    cloned = (n for part in document["python_parts"] for n in part["state"].values())
    return sum(sizes) + sum(held_at(sizes, n) for n in cloned) + check_parts(parts, sizes)


def check_counts(parts: Sequence[dict[str, Any]], index: Sequence[dict[str, Any]]) -> None:
    memos = (node for part in parts for node in part["nodes"] if node["op"] == "memo")
    _at_most(sum(len(graph["nodes"]) for graph in (*parts, *memos)), MOST_NODES, "nodes")
    _at_most(len(index), MOST_TENSORS, "tensors")
    for number, entry in enumerate(index):
        check_shape(entry["shape"], entry["order"], f"tensor {number}")


def check_parts(parts: Sequence[dict[str, Any]], tensor_bytes: Sequence[int]) -> int:
    layers = [node for part in parts for node in part["nodes"] if node["op"] == "layer"]
    schedules = sum(_check_schedules(part, tensor_bytes) for part in parts)
    return check_layers(layers, tensor_bytes) + schedules


def _check_schedules(part: dict[str, Any], tensor_bytes: Sequence[int]) -> int:
    """Each schedule is a copy of the graph, and each group packs and checks its layers again."""
    schedules, nodes, asked = part.get("schedules", []), part["nodes"], 0
    _at_most(len(schedules), MOST_PLANS, "schedules")
    for schedule in schedules:
        _at_most(len(schedule["groups"]) + len(schedule["joins"]), len(nodes), "groups and joins")
        asked += _BYTES_PER_NODE * len(nodes)
        for group in schedule["groups"]:
            for shape, _, _ in group["inputs"]:
                check_shape(shape, list(range(4)), "a group's input")
                asked += 8 * math.prod(shape[1:])
            members = (held_at(nodes, number, "node") for number in group["nodes"])
            weights = (held_at(tensor_bytes, m["weight"]) for m in members if m["op"] == "layer")
            asked += _BYTES_PER_PLAN + sum(weights)
    return asked


def check_layers(layers: Iterable[dict[str, Any]], tensor_bytes: Sequence[int]) -> int:
    """The same for layers: what their plans keep, and the most that checking one takes."""
    kept = passing = 0
    for entry in layers:
        name, weight_bytes = repr(entry["name"]), held_at(tensor_bytes, entry["weight"])
        kept += weight_bytes
        if "geometry" not in entry:
            for key in ("padding", "stride", "dilation", "output_padding"):
                reach = entry["options"].get(key, 0)
                for number in _listed(reach):
                    if isinstance(number, int):
                        _at_most(number, MOST_REACH, f"pixels of {key} in {name}")
            continue
        g = read_geometry(entry["geometry"], entry["name"])
        for key in ("padding", "stride", "dilation"):
            _at_most(max(getattr(g, key)), MOST_REACH, f"pixels of {key} in {name}")
        _at_most(len(entry["plans"]), MOST_PLANS, f"plans for {name}")
        for plan in entry["plans"]:
            size = plan["size"]
            is_sound = are_whole(size, 1) and len(size) == 3 and min(g.output_size(*size[1:])) > 0
            require(is_sound, f"a plan of {name} has a bad size")
            outputs = math.prod(g.output_shape(*size))
            inputs = size[0] * g.in_channels * math.prod(g.padded_size(*size[1:]))
            _at_most(max(inputs, outputs), MOST_ELEMENTS, f"elements in a plan of {name}")

            batch, *image = checked_size(g, tuple(size))
            pixels = batch * math.prod(g.output_size(*image))
            padded = batch * g.in_channels * math.prod(g.padded_size(*image))
            # A few float64 copies of the input and output, and torch unfolds the input.
            scratch = 32 * (padded + pixels * g.out_channels) + 8 * pixels * g.filter_length
            products = pixels * math.prod(g.weight_shape)
            kept += _BYTES_PER_PLAN + weight_bytes + products // _PRODUCTS_PER_BYTE + scratch // 16
            if entry["border"] is not None:
                area = math.prod(g.output_size(*size[1:]))
                kept += max(
                    4 * area * g.out_channels, min(4 * outputs, _LARGEST_WHOLE_BORDER_BYTES)
                )
                doubles = area * (g.out_channels + math.prod(g.kernel_size))
                scratch = max(scratch, 16 * (doubles + math.prod(g.padded_size(*size[1:]))))
            passing = max(passing, scratch)
    return kept + passing


def check_shape(shape: Any, order: Any, subject: str) -> None:
    require(are_whole(shape), f"{subject} has a bad shape")
    _at_most(len(shape), MOST_AXES, f"axes in {subject}")
    _at_most(math.prod(max(1, size) for size in shape), MOST_ELEMENTS, f"elements in {subject}")
    is_order = are_whole(order) and sorted(order) == list(range(len(shape)))
    require(is_order, f"{subject}'s order of axes does not fit its shape")


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return value.get("tuple", ())
    return value if isinstance(value, list) else [value]


def _at_most(count: int, most: int, things: str) -> None:
    if count > most:
        shown = f"{count:,}" if count < 10**18 else "over 10^18"
        raise PastLimit(
            f"it has {shown} {things[:200]}, and at most {most:,} are allowed; compile a smaller "
            "model, or for smaller inputs"
        )
