"""What `sparsify::group` is told of its work, from text. Its kernels are only hints."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsify.exporting.released.layer_ops import DESCRIPTION_VERSION, SUBJECT
from sparsify.ir.activations import ACTIVATIONS, Activation
from sparsify.ir.epilogues import Epilogue, Pool, Step, Window
from sparsify.ir.layer import DTYPE_NAMES, Layer, Target
from sparsify.ir.regions import (
    ConvChain,
    ConvEpilogue,
    GlobalPool,
    Region,
    Shape,
    ShapeMismatch,
    SqueezeExcite,
    TensorType,
    Weights,
)
from sparsify.kernels.layouts import LAYOUTS
from sparsify.runtime.groups import Ranks
from sparsify.storage import container, limits
from sparsify.storage.container import are_whole, require
from sparsify.storage.layers import read_geometry
from sparsify.storage.values import read_value

VERSION = 1
# Each kind's name in a description, and the roles of its layers in order.
KINDS: dict[str, tuple[type[Region], tuple[str, ...]]] = {
    "finished": (ConvEpilogue, ("layer",)),
    "stacked": (ConvChain, ("head", "body", "shortcut", "tail")),
    "excited": (SqueezeExcite, ("depthwise", "reduce", "expand", "project")),
    "averaged": (GlobalPool, ("classifier",)),
}
_READ_MEANS = ("reduce", "expand", "classifier")
_STEPS = ("scale", "shift", "maximum", "minimum", "slope", "add", "activation")
_MOST_STEPS = 64
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

_CPU = torch.device("cpu")
_NOWHERE = Target("meta", "meta")

Size = tuple[int, int]  # of the first input: its batch, and the elements of one image


class Hint(NamedTuple):
    inputs: tuple[TensorType, ...]
    kernel: str
    config: Any


@dataclass(frozen=True, eq=False)
class Description:
    region: Region  # for no device, so it answers only for shapes and dtypes
    ranks: Ranks
    layers: dict[str, str]  # by role, as `sparsify::layer` takes them
    hints: dict[Size, Hint | None]  # None where the layers run apart

    def split(self, constants: Sequence[Tensor]) -> tuple[dict[str, Weights], Tensor | None]:
        """Each role's weight and bias, and the vectors of the steps."""
        region, rest = self.region, iter(constants)
        steps = region.epilogue.steps if isinstance(region, ConvEpilogue) else ()
        count = sum(1 + layer.has_bias for layer in region.layers) + bool(steps)
        if len(constants) != count:
            raise RuntimeError(
                f"this sparsify::group takes {count} constants, got {len(constants)}"
            )
        weights = {
            role: (next(rest), next(rest) if layer.has_bias else None)
            for role, layer in zip(self.layers, region.layers, strict=True)
        }
        vectors = next(rest, None)
        if vectors is not None and vectors.shape != (len(steps), self._channels):
            raise RuntimeError(
                f"this sparsify::group takes {len(steps)} vectors of {self._channels} channels, "
                f"got {tuple(vectors.shape)}"
            )
        return weights, vectors

    def result_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        """Or raises `ShapeMismatch`. The batch is the first input's, and nothing is asked of it."""
        ranks = [2 if self.ranks.takes_rows else 4] * len(self.region.inputs)
        if [len(shape) for shape in shapes] != ranks:
            raise ShapeMismatch
        images = [(1, *map(int, shape[1:]), 1, 1)[:4] for shape in shapes]
        end = 2 if self.ranks.gives_rows else 4
        return [(shapes[0][0], *shape[1:end]) for shape in self.region.output_shapes(*images)]

    @functools.cached_property
    def _channels(self) -> int:
        return self.region.output_shapes(*(o.shape for o in self.region.inputs))[0][1]


def size_of(shape: Shape) -> Size:
    return shape[0], math.prod(shape[1:])


def resized(
    region: Region, inputs: tuple[TensorType, ...], describe: Callable[[str, Any], Layer]
) -> Region:
    """For other inputs, with each layer as `describe(role, its input's size)` has it."""
    shape, layers = inputs[0].shape, dict[str, Any]()
    for role in _layers_by_role(region):
        read = inputs[-1].shape if role == "shortcut" else shape
        size = (read[0], 1, 1) if role in _READ_MEANS else (read[0], read[2], read[3])
        layers[role] = describe(role, size)
        if role not in ("shortcut", *_READ_MEANS):
            shape = layers[role].output_shape
    return replace(region, inputs=inputs, **layers)


@functools.lru_cache(maxsize=1024)
def read_description(text: str) -> Description:
    with container.reading(SUBJECT):
        entry = container.from_text(text)
        container.check_version(entry["version"], VERSION, SUBJECT)
        require(entry["kind"] in KINDS, f"a group is of the unknown kind {entry['kind']!r}")
        kind, roles = KINDS[entry["kind"]]
        require(entry["layers"].keys() <= set(roles), "a group has a layer that its kind cannot")
        layers = {role: entry["layers"][role] for role in roles if role in entry["layers"]}
        parts: dict[str, Any] = dict.fromkeys(roles)
        parts |= {role: _read_layer(layer) for role, layer in layers.items()}
        if kind is ConvEpilogue:
            parts["epilogue"] = _read_epilogue(entry["epilogue"])
        region = kind(_read_operands(entry["inputs"]), _NOWHERE, **parts)
        ranks = Ranks(bool(entry["takes_rows"]), bool(entry["gives_rows"]))
        require(_is_sound(region, ranks), "a group's layers and inputs do not fit its kind")
        if len(entry["plans"]) > limits.MOST_PLANS:
            raise container.PastLimit(
                f"a group has over {limits.MOST_PLANS} plans; compile for fewer batch sizes"
            )
        hints = dict(_read_hint(plan, region) for plan in entry["plans"])
        require(hints, "a group has no plan")
        texts = {
            role: container.to_text({**layer, "version": DESCRIPTION_VERSION})
            for role, layer in layers.items()
        }
    return Description(region, ranks, texts, hints)


def _layers_by_role(region: Region) -> dict[str, Layer]:
    values = {field.name: getattr(region, field.name) for field in fields(region)}
    return {role: value for role, value in values.items() if isinstance(value, Layer)}


def _read_layer(entry: dict[str, Any]) -> Layer:
    require(entry["form"] in ("conv2d", "linear"), f"{entry['name']!r} cannot be in a group")
    return Layer(
        read_geometry(entry["geometry"], entry["name"]),
        (1, 1, 1),
        _DTYPES[entry["dtype"]],
        _NOWHERE,
        _read_activation(entry["activation"]),
        has_bias=bool(entry["has_bias"]),
        has_residual=bool(entry["has_residual"]),
        is_linear=entry["form"] == "linear",
    )


def _read_activation(data: Any) -> Activation:
    name, alpha, beta = read_value(data, _CPU)
    require(name in ACTIVATIONS, f"a group has the unknown activation {name!r}")
    return Activation(name, float(alpha), float(beta))


def _read_epilogue(entry: dict[str, Any]) -> Epilogue:
    if len(entry["steps"]) > _MOST_STEPS:
        raise container.PastLimit(f"a group has over {_MOST_STEPS} steps; export the model again")
    steps = tuple(Step(name, _read_activation(data)) for name, data in entry["steps"])
    for step in steps:
        is_known = step.operation in _STEPS
        is_known &= bool(step.activation) == (step.operation == "activation")
        require(is_known, f"a group has the unknown step {step.operation!r}")
    pool = None if entry["pool"] is None else _read_pool(entry["pool"])
    return Epilogue(_DTYPES[entry["dtype"]], steps, pool, bool(entry["keeps_unpooled"]))


def _read_pool(entry: dict[str, Any]) -> Pool:
    pairs = [tuple(entry[key]) for key in ("kernel_size", "stride", "padding", "dilation")]
    size, stride, padding, dilation = pairs
    window = Window(size, stride, padding, dilation, bool(entry["ceil_mode"]))
    require(
        all(len(pair) == 2 and are_whole(pair) for pair in pairs)
        and min(size + stride + dilation) > 0
        and max(size + stride + dilation) <= limits.MOST_REACH
        and all(2 * padding[axis] <= size[axis] for axis in (0, 1))
        and (not entry["is_average"] or window == Window(size, stride, (0, 0), (1, 1), False)),
        "a group has an impossible pool",
    )
    return Pool(window, bool(entry["is_average"]))


def _read_operands(entries: list[Any]) -> tuple[TensorType, ...]:
    for shape, _, _ in entries:
        limits.check_shape(shape, list(range(4)), "a group's input")
    return tuple(
        TensorType(tuple(s), _DTYPES[dtype], LAYOUTS[name].name) for s, dtype, name in entries
    )


def _read_hint(entry: dict[str, Any], region: Region) -> tuple[Size, Hint | None]:
    size = tuple(entry["size"])
    limits.check_shape(size, [0, 1], "a group's plan")
    require(min(size) > 0, "a group's plan has no size")
    if entry["kernel"] is None:
        return size, None
    inputs = _read_operands(entry["inputs"])
    is_alike = [o.dtype for o in inputs] == [o.dtype for o in region.inputs]
    require(is_alike and _result_shapes(region, inputs), "a plan does not fit its group")
    return size, Hint(inputs, str(entry["kernel"]), entry["config"])


def _result_shapes(region: Region, inputs: Sequence[TensorType]) -> list[Shape]:
    try:
        return region.output_shapes(*(operand.shape for operand in inputs))
    except ShapeMismatch:
        return []


def _is_sound(region: Region, ranks: Ranks) -> bool:
    """What each kind's docstring promises its kernels, which check none of it."""

    def is_product(layer: Layer | None) -> bool:
        return layer is None or (layer.geometry.is_pointwise and layer.geometry.groups == 1)

    roles, typed = _layers_by_role(region), region.inputs
    residuals = [role for role, layer in roles.items() if layer.has_residual]
    count = 1 + len(residuals)
    linear = {role for role, layer in roles.items() if layer.is_linear}
    fits = linear <= {*_READ_MEANS, *["layer"] * ranks.takes_rows}
    fits &= all(is_product(roles.get(role)) for role in (*_READ_MEANS, *linear, "tail", "project"))
    fits &= set(residuals) <= {"layer", "head", "body", "project"}
    match region:
        case ConvEpilogue(layer=layer, epilogue=epilogue):
            addends = sum(step.operation == "add" for step in epilogue.steps)
            makes_first = bool(layer or epilogue.steps or not epilogue.keeps_unpooled)
            fits &= addends <= 1 and makes_first and bool(epilogue.pool or epilogue.keeps_unpooled)
            typed, count = region.inputs[1:count], count + addends
        case ConvChain(head=head, body=body, shortcut=shortcut, tail=tail) if body:
            fits &= all(layer.geometry.groups == 1 for layer in region.layers)
            fits &= not (head or tail) or is_product(body)
            if shortcut:
                g = shortcut.geometry
                fits &= g.kernel_size == (1, 1) and not (any(g.padding) or shortcut.activation)
                fits &= body.has_residual
        case SqueezeExcite(depthwise=depthwise, reduce=reduce, expand=expand) if reduce and expand:
            fits &= depthwise is None or depthwise.geometry.is_depthwise
        case _:
            fits &= isinstance(region, GlobalPool)
    fits &= len({o.dtype for o in typed} | {layer.dtype for layer in region.layers}) <= 1
    if not (fits and len(region.inputs) == count):
        return False
    results = _result_shapes(region, region.inputs)
    rows = [o.shape for o in region.inputs] * ranks.takes_rows + results * ranks.gives_rows
    return bool(results) and all(shape[2:] == (1, 1) for shape in rows)
