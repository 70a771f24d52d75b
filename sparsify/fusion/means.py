"""Recognises a global average pool, and the reshaping around it, however they are spelt."""

from dataclasses import dataclass
from typing import Any

from torch import fx

from sparsify.fusion.proposal import sole_user
from sparsify.passes.nodes import arguments, integers
from sparsify.runtime.operations import is_in_place, operation

_ALL = slice(None)


@dataclass(frozen=True)
class Path:
    """Nodes in a row, after which each image is one number for each channel."""

    nodes: tuple[fx.Node, ...]
    rank: int

    @property
    def end(self) -> fx.Node:
        return self.nodes[-1]


def read_mean(node: fx.Node) -> tuple[fx.Node, Path] | None:
    """The images that `node` averages, from before any change of layout for its sake."""
    name, rank = operation(node), 0
    if name == "adaptive_avg_pool2d" and (call := arguments(node, input=None, output_size=None)):
        rank = 4 if integers(call["output_size"], 2) == (1, 1) else 0
    elif name == "mean" and (call := arguments(node, input=None, dim=None, keepdim=False)):
        is_spatial = {axis % 4 for axis in integers(call["dim"], 2) or ()} == {2, 3}
        rank = (4 if call["keepdim"] else 2) if is_spatial and type(call["keepdim"]) is bool else 0
    if not rank or call is None or not isinstance(images := call["input"], fx.Node):
        return None
    if operation(images) == "restore" and sole_user(images) is node:
        return images.all_input_nodes[0], Path((images, node), rank)
    return images, Path((node,), rank)


def reshaped(path: Path, channels: int | None = None) -> Path:
    """`path`, and every node after it that keeps one number for each image and channel."""
    while (reader := sole_user(path.end)) and reader.args[:1] == (path.end,):
        rank = _rank_after(reader, path.rank, channels)
        if rank is None or is_in_place(reader):
            break
        path = Path((*path.nodes, reader), rank)
    return path


def _rank_after(node: fx.Node, rank: int, channels: int | None) -> int | None:
    name, rest = operation(node), node.args[1:]
    if name in ("restore", "contiguous"):
        return rank
    if name == "flatten" and (call := arguments(node, input=None, start_dim=0, end_dim=-1)):
        return 2 if call["start_dim"] == 1 and call["end_dim"] in (-1, rank - 1) else None
    if name in ("squeeze", "unsqueeze") and len(rest) == 1 and type(axis := rest[0]) is int:
        longer = rank + (name == "unsqueeze")
        return rank + (1 if name == "unsqueeze" else -1) if axis % longer >= 2 else None
    if name == "getitem" and rank == 2:
        return 4 if rest[0] in ((_ALL, _ALL, None, None), (..., None, None)) else None
    if name in ("view", "reshape") and not node.kwargs:
        shape: Any = rest[0] if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest
        keeps = len(shape) >= 2 and _names_batch_and_channels(shape[0], shape[1], channels)
        return len(shape) if keeps and tuple(shape[2:]) in ((), (1, 1)) else None
    return None


def _names_batch_and_channels(first: Any, second: Any, channels: int | None) -> bool:
    if first == -1:
        return second == channels or _axis_asked(second) == 1
    return _axis_asked(first) == 0 and (second in (-1, channels) or _axis_asked(second) == 1)


def _axis_asked(size: Any) -> Any:
    """Which of some tensor's sizes this is."""
    name = operation(size) if isinstance(size, fx.Node) else ""
    if name == "len":
        return 0
    is_item = name == "getitem" and operation(size.args[0]) in ("size", "getattr")
    return size.args[1] if is_item or (name == "size" and len(size.args) == 2) else None
