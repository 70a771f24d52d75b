"""`torch.ops.sparsify.run`: a stretch of a compiled graph, run as the compiled model runs it."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.errors import SparsifyError, SparsifyWarning
from sparsify.exporting.description import read_description, strides_of, tensors_of
from sparsify.exporting.packing import run_packed
from sparsify.exporting.registering import SUBJECT, register_over_lists
from sparsify.exporting.substitutes import SUBSTITUTES, layer_shape
from sparsify.runtime.compacting import compact_weights
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.storage import container, limits
from sparsify.storage.graphs import read_graph
from sparsify.storage.layers import read_unpacked
from sparsify.storage.programs import read_programs
from sparsify.storage.values import read_value
from sparsify.support import private
from sparsify.support.modes import autocast_dtype
from sparsify.support.storages import memory_of

_UNCHANGED = contextlib.nullcontext()


class _Loaded:
    def __init__(self, text: str, buffers: list[Tensor]) -> None:
        document, device = read_description(text), buffers[0].device
        self._problems: list[str] = []
        with container.reading(SUBJECT):
            views = tensors_of(document, buffers)
            sizes, size = [view.nbytes for view in views], sum(b.nbytes for b in buffers)
            asked = sum(sizes) + limits.check_parts([document], sizes)
            limits.check_bytes(asked, limits.allowance(size))
            self._autocast, self._strides = _autocast_of(document), strides_of(document)
            tensors = [view.clone() for view in views]
            self._part = part = read_graph(
                document["nodes"], tensors, device, self._autocast, self._problems
            )
            read_programs(part, document["schedules"], self._problems)
        compact_weights(part)
        with part.warming_up(bool(document["cuda_graphs"])):
            self._constants = set(map(memory_of, part.buffers(recurse=False)))
        part.finish()

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        if problems := self._problems:
            self._problems = []
            message = f"{len(problems)} of {SUBJECT}'s kernel choices give way: {problems[0]}"
            warnings.warn(message, SparsifyWarning, stacklevel=1)
        with _under(self._autocast, self._part.device):
            results = self._part.runner_for(inputs)(*inputs)
        taken, own = {*map(memory_of, inputs), *self._constants}, []
        for result, strides in zip(results, self._strides, strict=True):
            # An op's results share no memory, with its arguments or with each other.
            own.append(strides.keep(result.clone() if memory_of(result) in taken else result))
            taken.add(memory_of(result))
        return own


def _autocast_of(document: dict[str, Any]) -> torch.dtype | None:
    dtype = read_value(document["autocast"], torch.device("cpu"))
    container.require(dtype is None or isinstance(dtype, torch.dtype), "its autocast is no dtype")
    return dtype  # type: ignore[no-any-return]


def _under(dtype: torch.dtype | None, device: torch.device) -> Any:
    """The autocast that the graph was compiled under, whatever the caller's is."""
    if autocast_dtype(device) == dtype:
        return _UNCHANGED
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def _real(inputs: list[Tensor], constants: list[Tensor], text: str) -> list[Tensor]:
    if not constants:
        raise RuntimeError("sparsify::run needs the program's buffers, and got none")
    return run_packed(text, constants, functools.partial(_Loaded, text), lambda own: own(inputs))


@functools.lru_cache(maxsize=64)
def _bare_graph(text: str, dtypes: tuple[torch.dtype, ...], device: torch.device) -> TracedPart:
    """With no values and no kernels."""
    document = read_description(text)
    with container.reading(SUBJECT), private.without_dispatch_modes():
        buffers = [torch.empty(limits.MOST_ELEMENTS, dtype=d, device="meta") for d in dtypes]
        entries = [{**entry, "plans": []} for entry in document["nodes"]]
        return read_graph(entries, tensors_of(document, buffers), device, None, [])


def _interpret(
    run_layer: Callable[..., Tensor], inputs: Sequence[Tensor], buffers: Sequence[Tensor], text: str
) -> list[Tensor]:
    """By torch's operations, so that fake tensors and autograd can follow."""
    document, device = read_description(text), buffers[0].device
    graph = _bare_graph(text, tuple(buffer.dtype for buffer in buffers), device).graph
    tensors, given, values = tensors_of(document, buffers), iter(inputs), dict[fx.Node, Any]()
    with _under(autocast := _autocast_of(document), device):
        for node, entry in zip(graph.nodes, document["nodes"], strict=True):
            args: Any
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            match entry["op"]:
                case "input":
                    values[node] = next(given)
                case "constant":
                    values[node] = tensors[entry["tensor"]]
                case "function":
                    values[node] = SUBSTITUTES.get(node.target, node.target)(*args, **kwargs)
                case "method":
                    values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
                case "layer":
                    layer = read_unpacked(entry, tensors, autocast)
                    layer.weight = tensors[entry["weight"]]  # not detached
                    layer.bias = None if entry["bias"] is None else tensors[entry["bias"]]
                    is_fused = isinstance(layer, FusedLayer)
                    values[node] = run_layer(layer, *args) if is_fused else layer(*args)
    return list(args[0])


def _fake(inputs: list[Tensor], constants: list[Tensor], text: str) -> list[Tensor]:
    def outline(layer: FusedLayer, x: Tensor, residual: Tensor | None = None) -> Tensor:
        shape = layer_shape(layer.name, layer.form, layer.geometry, x, residual)
        return x.new_empty(shape, dtype=layer.out_dtype)

    pairs = zip(
        _interpret(outline, inputs, constants, text),
        strides_of(read_description(text)),
        strict=True,
    )
    return [strides.empty(result.shape, result) for result, strides in pairs]


def _plain(inputs: list[Tensor], constants: list[Tensor], text: str) -> list[Tensor]:
    def plain(layer: FusedLayer, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if layer.formats:
            raise SparsifyError("no gradient passes through 8 bits; take it from the source model")
        return layer.by_torch(x, residual)

    return _interpret(plain, inputs, constants, text)


run = register_over_lists("run", _real, _fake, _plain)
