"""Watches the source model run, and notes each layer's result after each step that may be fused.

This shares nothing with capture or the passes, so it also checks them.
"""

import collections
import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsify.ir.activations import ACTIVATIONS
from sparsify.runtime.layers import CompiledLayer
from sparsify.runtime.operations import JOINS, LAYER_OPERATIONS

Stage = frozenset[str]  # the kinds of step that have followed a layer
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "true_divide")
_KINDS = {
    "batch_norm": "norm",
    **dict.fromkeys(("affine", "residual", "branches"), "arithmetic"),
    **{side + name: "arithmetic" for name in _ARITHMETIC for side in ("", "r", "i")},
    **dict.fromkeys((*ACTIVATIONS, "relu6"), "activation"),
}
_PERMUTES = ("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis")
_QUANTISERS = ("fake_quantize_per_tensor_affine", "quantize_per_tensor", "dequantize_per_tensor")
_MOST_STEPS = 16


def stage_of(layer: CompiledLayer) -> Stage:
    return frozenset(_KINDS[name] for name in layer.fused_operations if name in _KINDS)


@dataclass(frozen=True)
class Step:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor


@dataclass(frozen=True)
class Value:
    """What a layer and some steps after it gave."""

    stage: Stage
    steps: tuple[Step, ...]
    tensor: Tensor  # with its axes in the layer's order, whatever permuted them since

    def compute_again(self) -> Tensor:
        first, *rest = self.steps
        old, new = first.result, first.function(*first.args, **first.kwargs)
        for step in rest:
            args = [new if value is old else value for value in step.args]
            kwargs = {key: new if value is old else value for key, value in step.kwargs.items()}
            old, new = step.result, step.function(*args, **kwargs)
        return new


@dataclass(frozen=True)
class _Trail:
    name: str
    values: list[Value]  # of the call that the trail starts from
    stage: Stage
    steps: tuple[Step, ...]
    axes: tuple[int, ...]  # which of the layer's each axis is by now
    channels: slice = field(default_factory=lambda: slice(None))  # its own, once concatenated

    def permuted(self, step: Step) -> "_Trail":
        marked = torch.empty(self.axes, device="meta")  # each axis is told by its length
        axes = tuple(step.function(marked, *step.args[1:], **step.kwargs).shape)
        return replace(self, steps=(*self.steps, step), axes=axes)

    def unpermuted(self, tensor: Tensor) -> Tensor:
        tensor = tensor.movedim(tuple(range(len(self.axes))), self.axes)
        return tensor if self.channels == slice(None) else tensor[:, self.channels]


class _Follower(TorchFunctionMode):
    def __init__(self, model: nn.Module, layers: Iterable[CompiledLayer]) -> None:
        super().__init__()
        self.calls: dict[str, list[list[Value]]] = collections.defaultdict(list)
        self.running = [""]
        self._wanted: dict[str, set[Stage]] = collections.defaultdict(set)
        for layer in layers:
            self._wanted[layer.name].add(stage_of(layer))
        self._owners: dict[int, list[str]] = collections.defaultdict(list)
        for path, module in model.named_modules():
            for weight in module.parameters(recurse=False):
                self._owners[id(weight)].append(path)
        # By a tensor's id, which stays its own because the last step of each trail holds it.
        self._trails: dict[int, list[_Trail]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if isinstance(result, Tensor) and (operation in LAYER_OPERATIONS or operation in _KINDS):
            self._note(operation, Step(func, tuple(args), kwargs or {}, result))
        elif func is F.multi_head_attention_forward:
            for weight, step in _projections(args, kwargs or {}, result[0]):
                self._note("linear", step, weight)
        elif operation in JOINS and args and isinstance(args[0], list | tuple):
            self._join(args[0], Step(func, tuple(args), kwargs or {}, result))
        elif operation in _QUANTISERS and (trails := self._trails.get(id(args[0]))):
            step = Step(func, tuple(args), kwargs or {}, result)
            self._trails[id(result)] = [replace(t, steps=(*t.steps, step)) for t in trails]
        elif operation in _PERMUTES and args and (trails := self._trails.get(id(args[0]))):
            step = Step(func, tuple(args), kwargs or {}, result)
            self._trails[id(result)] = [trail.permuted(step) for trail in trails]
        return result

    def _join(self, operands: Sequence[Tensor], step: Step) -> None:
        """A norm or an activation of a concatenation may have moved to the layers before it."""
        axis = step.kwargs.get("dim", (*step.args[1:], 0)[0])
        if axis not in (1, -3) or any(x.dim() != 4 for x in operands):
            return
        ends = itertools.accumulate(x.shape[1] for x in operands)
        self._trails[id(step.result)] = [
            replace(trail, steps=(*trail.steps, step), channels=slice(end - x.shape[1], end))
            for x, end in zip(operands, ends, strict=True)
            for trail in self._trails.get(id(x), ())
            if trail.axes == (0, 1, 2, 3) and trail.channels == slice(None)
        ]
        if not self._trails[id(step.result)]:
            del self._trails[id(step.result)]

    def _note(self, operation: str, step: Step, projection: Tensor | None = None) -> None:
        """`projection` is the parameter that a step inside an attention has its weight from."""
        operands = {id(v): v for v in (*step.args, *step.kwargs.values()) if isinstance(v, Tensor)}
        if operation in LAYER_OPERATIONS:
            owners = [
                path for key in (*operands, id(projection)) for path in self._owners.get(key, ())
            ]
            names = dict.fromkeys([self.running[-1], *owners])
            axes = tuple(range(step.result.dim()))
            trails = [_Trail(name, [], frozenset(), (step,), axes) for name in names]
            for trail in trails:
                self.calls[trail.name].append(trail.values)
            if projection is not None and len(axes) == 3:  # the layer may have the batch first
                trails += [replace(trail, axes=(1, 0, 2)) for trail in trails]
        else:
            trails = [
                replace(t, stage=t.stage | {_KINDS[operation]}, steps=(*t.steps, step))
                for key, operand in operands.items()
                for t in self._trails.get(key, ())
                if operand.shape == step.result.shape
                and "activation" not in t.stage
                and len(t.steps) < _MOST_STEPS
            ]
        # A value that is used twice joins itself again, and one trail from each call is enough.
        distinct = {(id(t.values), t.stage, t.axes): t for t in trails}.values()
        trails = [t for t in distinct if any(t.stage <= stage for stage in self._wanted[t.name])]
        self._trails.pop(id(step.result), None)
        if trails:
            self._trails[id(step.result)] = trails
        if arrived := [trail for trail in trails if trail.stage in self._wanted[trail.name]]:
            tensor = step.result.clone()  # the next step may be in place
            for trail in arrived:
                trail.values.append(Value(trail.stage, trail.steps, trail.unpermuted(tensor)))


def _projections(args: Any, kwargs: Any, result: Tensor) -> Iterator[tuple[Tensor, Step]]:
    """The Linears inside an attention, with their parameters. Neighbours may be one layer."""
    call = inspect.signature(F.multi_head_attention_forward).bind(*args, **kwargs).arguments
    inputs, size = [call[name] for name in ("query", "key", "value")], call["embed_dim_to_check"]
    is_packed, biases = not call.get("use_separate_proj_weight"), call["in_proj_bias"]
    for first, last in itertools.combinations(range(4), 2):
        if last - first == 1 or (
            is_packed and all(map(inputs[first].is_set_to, inputs[first:last]))
        ):
            rows = slice(first * size, last * size)
            held = call["in_proj_weight" if is_packed else f"{'qkv'[first]}_proj_weight"]
            bias = None if biases is None else biases[rows]
            operands = inputs[first], held[rows] if is_packed else held, bias
            yield held, Step(F.linear, operands, {}, F.linear(*operands))
    weight = call["out_proj_weight"]
    identity = torch.eye(size, dtype=weight.dtype, device=weight.device)
    unprojected = {"out_proj_weight": identity, "out_proj_bias": None, "training": False}
    attended, _ = F.multi_head_attention_forward(**{**call, **unprojected})
    yield weight, Step(F.linear, (attended, weight, call["out_proj_bias"]), {}, result)


@contextlib.contextmanager
def following(
    model: nn.Module, layers: Iterable[CompiledLayer]
) -> Iterator[dict[str, list[list[Value]]]]:
    """Yields, by a layer's name and for each of its calls, the values that a layer may equal."""
    follower = _Follower(model, layers)
    paths = {module: path for path, module in model.named_modules()}

    def enter(module: nn.Module, args: Any) -> None:
        follower.running.append(paths[module])

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        follower.running.pop()

    with contextlib.ExitStack() as stack:
        for module in paths:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
        with follower:
            yield follower.calls
