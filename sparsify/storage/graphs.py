"""A traced part to and from the file, over the allow-list of operations."""

import collections
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsify.errors import SparsifyError
from sparsify.runtime.convention import Convention, Parameters
from sparsify.runtime.layers import CompiledLayer, FusedLayer
from sparsify.runtime.memo import Memo, recall
from sparsify.runtime.naming import free_name
from sparsify.runtime.operations import FUNCTION_NAMES, FUNCTIONS, METHODS, unlisted_arguments
from sparsify.runtime.part import TracedPart
from sparsify.runtime.partition import CAPTURABLE
from sparsify.runtime.python_part import PythonPart
from sparsify.runtime.source_cache import Cache, remember
from sparsify.storage.caches import read_cache, write_cache
from sparsify.storage.container import are_whole, require
from sparsify.storage.layers import read_layer, write_layer
from sparsify.storage.tensors import TensorWriter, held_at
from sparsify.storage.values import (
    read_structure,
    read_value,
    slots_in,
    write_structure,
    write_value,
)

_HELPERS: dict[Any, type] = {recall: Memo, remember: Cache}
_IN_A_MEMO = ("input", "constant", "function", "method", "output")


def write_graph(part: TracedPart, tensors: TensorWriter) -> list[dict[str, Any]]:
    numbers = {node: number for number, node in enumerate(part.graph.nodes)}
    has_python = part.calls_python
    nodes = []
    for node in part.graph.nodes:
        entry = _write_target(part, node, tensors)
        if problem := _forbidden(entry, node.args, node.kwargs, has_python):
            raise SparsifyError(
                f"cannot save {problem}, which is not on the file format's allow-list; save the "
                "model as sparsify.compile returned it"
            )
        entry["args"] = write_value(list(node.args), part.device, numbers)
        entry["kwargs"] = {k: write_value(v, part.device, numbers) for k, v in node.kwargs.items()}
        entry["capturable"] = bool(node.meta.get(CAPTURABLE))
        nodes.append(entry)
    return nodes


def write_part(part: TracedPart, tensors: TensorWriter) -> dict[str, Any]:
    assert part.convention is not None
    return {
        "path": part.path,
        "convention": _write_convention(part.convention),
        "is_pure": part.is_pure,
        "may_restart": part.may_restart,
        "is_edited": part.is_edited,
        "prefers_source": [[size, choice] for (size,), choice in part.prefers_source.items()],
        "nodes": write_graph(part, tensors),
    }


def _write_target(part: TracedPart, node: fx.Node, tensors: TensorWriter) -> dict[str, Any]:
    if node.op in ("placeholder", "output"):
        return {"op": "input" if node.op == "placeholder" else "output"}
    if node.op == "call_method":
        return {"op": "method", "name": node.target}
    if callable(node.target):
        unlisted = f"{node.target.__module__}:{node.target.__name__}"
        return {"op": "function", "name": FUNCTION_NAMES.get(node.target, unlisted)}
    held = getattr(part, node.target)
    if isinstance(held, Tensor):
        return {"op": "constant", "tensor": tensors.add(held)}
    if isinstance(held, CompiledLayer):
        return {"op": "layer", **write_layer(held, tensors)}
    if isinstance(held, Memo):
        return {"op": "memo", "nodes": write_graph(held.body, tensors)}
    if isinstance(held, Cache):
        return {"op": "cache", **write_cache(held, part.device)}
    if not isinstance(held, PythonPart):
        raise SparsifyError(f"cannot save the {type(held).__name__} added to the graph; remove it")
    entry = {
        "op": "python",
        "path": held.path,
        "call": write_structure(held.arguments, part.device),
    }
    if held.result is not None:
        structure, kinds = held.result
        entry["result"] = [write_structure(structure, part.device), write_value(kinds, part.device)]
    return entry


def _forbidden(entry: dict[str, Any], args: Any, kwargs: Any, has_python: bool) -> str | None:
    """Both directions ask this, so that whatever is saved can be loaded."""
    op, name = entry["op"], entry.get("name")
    if (op == "function" and name not in FUNCTIONS) or (op == "method" and name not in METHODS):
        return f"the operation {name!r}"
    return unlisted_arguments(
        str(name).rpartition(".")[2] if op != "layer" else "", args, kwargs, has_python
    )


def read_part(
    data: dict[str, Any],
    tensors: list[Tensor],
    device: torch.device,
    python_module: Callable[[str], nn.Module],
    taken_names: Container[str],
    problems: list[str],
) -> TracedPart:
    convention = _read_convention(data["convention"], device)
    entries = data["nodes"]
    part = read_graph(
        entries, tensors, device, convention.autocast, problems, python_module, taken_names
    )
    require(len(part.graph.find_nodes(op="placeholder")) == len(convention.tensors), "bad inputs")
    (result,) = part.graph.output_node().args
    fits = slots_in(convention.result) == set(
        range(len(result) if isinstance(result, tuple) else 1)
    )
    require(fits, "a graph's outputs do not fit its result")
    part.path, part.convention = data["path"], convention
    part.is_pure, part.is_edited = bool(data["is_pure"]), bool(data.get("is_edited"))
    part.may_restart = bool(data.get("may_restart", part.is_pure))
    require(are_whole([size for size, _ in data["prefers_source"]], 1), "a batch size is bad")
    part.prefers_source = {(size,): bool(flag) for size, flag in data["prefers_source"]}
    return part


def read_graph(
    entries: list[dict[str, Any]],
    tensors: list[Tensor],
    device: torch.device,
    autocast: torch.dtype | None,
    problems: list[str],
    python_module: Callable[[str], nn.Module] | None = None,
    taken_names: Container[str] = (),
) -> TracedPart:
    graph = fx.Graph()
    nodes: list[fx.Node] = []
    held: dict[str, Any] = {}
    kinds = [entry["op"] for entry in entries]
    inputs, has_python = kinds.count("input"), "python" in kinds
    require(kinds[:inputs] == ["input"] * inputs, "bad inputs")
    require(kinds.count("output") == 1 and kinds[-1] == "output", "a graph has no single output")

    namesakes: collections.Counter[str] = collections.Counter()

    def hold(wish: str, value: Any) -> str:
        # Numbered here, since searching for a free number each time would take quadratic time.
        stem = free_name(wish, lambda name: False, taken_names)
        count = namesakes[stem]
        namesakes[stem] += 1
        name = free_name(f"{stem}_{count}" if count else stem, held.__contains__, taken_names)
        held[name] = value
        return name

    for entry in entries:
        args = tuple(read_value(entry["args"], device, nodes))
        kwargs = {key: read_value(value, device, nodes) for key, value in entry["kwargs"].items()}
        if problem := _forbidden(entry, args, kwargs, has_python):
            raise SparsifyError(
                f"the file uses {problem}, which is not on sparsify's allow-list; upgrade "
                "sparsify if a newer one saved it, and otherwise do not trust the file"
            )
        match entry["op"]:
            case "input":
                node = graph.placeholder(f"input_{len(nodes)}")
            case "output":
                (result,) = args
                node = graph.output(result)
            case "constant":
                node = graph.get_attr(hold("constant", held_at(tensors, entry["tensor"])))
            case "memo":
                is_flat = all(inner["op"] in _IN_A_MEMO for inner in entry["nodes"])
                require(is_flat, "a memo holds more than torch's operations")
                body = read_graph(entry["nodes"], tensors, device, autocast, problems)
                node = graph.get_attr(hold("memo", Memo(body)))
            case "cache":
                node = graph.get_attr(hold("cache", read_cache(entry, device)))
            case "function":
                node = graph.call_function(FUNCTIONS[entry["name"]], args, kwargs)
            case "method":
                require(args and isinstance(args[0], fx.Node), "a method has no owner")
                node = graph.call_method(entry["name"], args, kwargs)
            case "layer":
                layer = read_layer(entry, tensors, autocast, problems)
                _check_operands(layer, args, held)
                node = graph.call_module(hold(layer.name, layer), args)
            case op:
                require(op == "python", f"it holds the unknown kind of node {op!r}")
                require(python_module, "it calls Python code")
                assert python_module is not None
                call = read_structure(entry["call"], device)
                fits = slots_in(call) == set(range(len(args)))
                require(fits, "a Python part's arguments do not fit its call")
                returns = None
                if "result" in entry:
                    structure, tensor_kinds = entry["result"]
                    returns = read_structure(structure, device), read_value(tensor_kinds, device)
                python = PythonPart(entry["path"], python_module(entry["path"]), call, returns)
                node = graph.call_module(hold(python.path, python), args)
        _check_helpers(node, held)
        node.meta[CAPTURABLE] = bool(entry["capturable"]) and entry["op"] != "python"
        nodes.append(node)
    part = TracedPart(held, graph)
    part.device = device
    return part


def _check_helpers(node: fx.Node, held: dict[str, Any]) -> None:
    """A memo or a cache is the first operand of its own function, and of nothing else."""
    operands: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), operands.append)
    found = [held[str(n.target)] if n.op == "get_attr" else None for n in operands]
    if (wanted := _HELPERS.get(node.target)) is not None:
        is_first = bool(found) and node.args[:1] == (operands[0],) and isinstance(found[0], wanted)
        require(is_first, f"a {wanted.__name__} is missing")
        del found[0]
    require(not any(isinstance(v, Memo | Cache) for v in found), "a memo or a cache is misused")


def _check_operands(layer: CompiledLayer, args: tuple[Any, ...], held: dict[str, Any]) -> None:
    count = 1 + (isinstance(layer, FusedLayer) and layer.has_residual)
    fits = len(args) == count and all(isinstance(arg, fx.Node) for arg in args)
    require(fits, f"{layer.name!r} has bad operands")
    feeder = held[args[0].target] if args[0].op == "call_module" else None
    if (
        isinstance(feeder, FusedLayer)
        and isinstance(layer, FusedLayer)
        and feeder.form == layer.form
    ):
        fits = feeder.geometry.out_channels == layer.geometry.in_channels
        require(fits, f"{layer.name!r} does not fit the layer before it")


def _write_convention(convention: Convention) -> dict[str, Any]:
    device, parameters = convention.device, convention.parameters
    return {
        "positional": parameters.positional,
        "keyword_only": parameters.keyword_only,
        "defaults": {name: write_value(v, device) for name, v in parameters.defaults.items()},
        "arguments": write_structure(convention.arguments, device),
        "tensors": write_value(convention.tensors, device),
        "result": write_structure(convention.result, device),
        "autocast": write_value(convention.autocast, device),
        "fixes_dtypes": convention.fixes_dtypes,
        "hides_grad_mode": convention.hides_grad_mode,
    }


def _read_convention(data: dict[str, Any], device: torch.device) -> Convention:
    defaults = {name: read_value(value, device) for name, value in data["defaults"].items()}
    names = [*data["positional"], *data["keyword_only"]]
    require(all(type(name) is str for name in names), "a parameter has no name")
    arguments, kinds = (
        read_structure(data["arguments"], device),
        read_value(data["tensors"], device),
    )
    is_sound = all(list(map(type, kind)) == [int, torch.dtype, torch.device] for kind in kinds)
    fits = is_sound and slots_in(arguments) == set(range(len(kinds)))
    require(fits, "a graph's inputs do not fit its arguments")
    autocast = read_value(data["autocast"], device)
    require(autocast is None or isinstance(autocast, torch.dtype), "its autocast is no dtype")
    return Convention(
        Parameters(tuple(data["positional"]), tuple(data["keyword_only"]), defaults),
        arguments,
        tuple(map(tuple, kinds)),
        read_structure(data["result"], device),
        device,
        autocast,
        bool(data["fixes_dtypes"]),
        bool(data["hides_grad_mode"]),
    )
