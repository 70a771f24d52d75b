"""One report, in the model's own names, from all the pieces that dynamo has had compiled."""

import collections
import itertools
import re
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx, nn

from sparsify.capture.copying import unwrapped
from sparsify.dynamo.data import DATA
from sparsify.errors import SparsifyError
from sparsify.reporting.data import (
    Advice,
    GroupTrial,
    LayerReport,
    ModelTime,
    PythonPartReport,
    StepReport,
    by_gain,
    in_shares,
)
from sparsify.reporting.report import Report

Path = tuple[str, ...]


@dataclass(frozen=True)
class Origin:
    """Where an operation came from. After a graph break, dynamo knows only part of its path."""

    scope: Path
    weights: Sequence[int]  # positions among the piece's
    place: str  # in the source code

    @staticmethod
    def of(node: fx.Node, weights: Sequence[int]) -> "Origin":
        scopes = [str(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]
        words = re.split(r"[.\[\]'(),]+", scopes[-1] if scopes else "")
        scope = tuple(word for word in words if word.strip() not in ("", "getattr", "_modules"))
        return Origin(scope, weights, node.meta.get("stack_trace", ""))


@dataclass(frozen=True, eq=False)
class Entry:
    report: Report  # in which each operation has a made-up name
    origins: Mapping[str, Origin]
    weights: Sequence["weakref.ref[Tensor]"]
    options: Mapping[str, Any]


_entries: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(entry: Entry) -> Entry:
    """It is listed for as long as the caller holds it."""
    _entries[next(_numbers)] = entry
    return entry


def report_of(wrapper: object) -> Report | None:
    """None for what `torch.compile` has had nothing to do with."""
    if not isinstance(wrapper, nn.Module):
        return None
    names, options = _Names(unwrapped(wrapper)), _options_of(wrapper)
    latest: dict[object, tuple[Report, ModelTime]] = {}
    for entry in list(_entries.values()):
        if names.owns(entry) and (options is None or _are_same(options, entry.options)):
            report = names.rename(entry)
            places = [entry.origins[layer.name].place for layer in entry.report.layers[:1]]
            called = frozenset(layer.name for layer in report.layers)
            for time in report.model_times:
                latest[called, *places, time.batch_size] = report, time
    if not latest and options is not None:
        raise SparsifyError(
            "torch.compile has not had sparsify compile any layer for this model's present "
            'weights; pass backend="sparsify", and call the model in eval mode first'
        )
    return _merged(list(latest.values())) if latest else None


def _are_same(given: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    """Tensors of samples have no plain equality."""
    is_same_data = given.get(DATA) is own.get(DATA)
    return is_same_data and {**given, DATA: None} == {**own, DATA: None}


def _options_of(wrapper: nn.Module) -> Mapping[str, Any] | None:
    """Tells apart two wrappers of one model."""
    link = getattr(vars(wrapper).get("dynamo_ctx"), "callback", None)
    while link is not None and not hasattr(link, "compiler_fn"):
        link = getattr(link, "_torchdynamo_orig_backend", None)
    return None if link is None else getattr(link, "kwargs", {}).get("options", {})


class _Names:
    def __init__(self, model: nn.Module) -> None:
        self._owners: dict[int, list[Path]] = collections.defaultdict(list)
        self._modules = dict(model.named_modules())
        for name, module in self._modules.items():
            path = itertools.takewhile("parametrizations".__ne__, filter(None, name.split(".")))
            owner = tuple(path)
            plain = (value for value in vars(module).values() if isinstance(value, Tensor))
            for tensor in (*module.parameters(False), *module.buffers(False), *plain):
                self._owners[id(tensor)].append(owner)

    def owns(self, entry: Entry) -> bool:
        """Instances may share some weights, as a backbone, so one of them is not enough."""
        weights = [weight() for weight in entry.weights]
        parameters = [weight for weight in weights if isinstance(weight, nn.Parameter)]
        return all(id(weight) in self._owners for weight in parameters or weights)

    def rename(self, entry: Entry) -> Report:
        def renamed(layer: LayerReport) -> LayerReport:
            origin = entry.origins[layer.name]
            path = self._owner(entry, origin) or ()
            others = (self._beside(entry, entry.origins[n], origin, path) for n in layer.fused_with)
            # As in `compile`, the modules around a layer do not count as fused with it.
            fused = (".".join(other) for other in others if other != path[: len(other)])
            known = tuple(name for name in dict.fromkeys(fused) if name in self._modules)
            layer = layer.with_fusion(map(regrouped, layer.groups), layer.fusion_remarks)
            index = indices[layer.batch_size, layer.name, layer.call_index]
            return replace(layer, name=".".join(path), call_index=index, fused_with=known)

        def real(name: str) -> str:
            """Of a layer."""
            return ".".join(self._owner(entry, entry.origins[name]) or ())

        def regrouped(group: GroupTrial) -> GroupTrial:
            own = (
                replace(m, name=real(m.name)) if m.is_layer and m.name else m for m in group.members
            )
            return replace(group, members=tuple(own))

        def home(name: str) -> str:
            """Of a Python part: its own weights' module, or else the piece's first."""
            origins = filter(None, (entry.origins.get(name), *entry.origins.values()))
            return ".".join(next(filter(None, (self._owner(entry, o) for o in origins)), ()))

        def named(part: PythonPartReport) -> PythonPartReport:
            cause = re.sub(r" at pieces\.py:\d+", "", part.cause)  # no place in the user's code
            return PythonPartReport(home(part.name), cause)

        def placed(step: StepReport) -> StepReport:
            if step.kind == "layer":
                index = indices.get((step.batch_size, step.name, step.call_index), 0)
                layers = tuple(map(real, step.layers))
                return replace(step, name=layers[0], call_index=index, layers=layers)
            if step.kind == "python":
                return replace(step, name=home(step.name))
            if step.name not in entry.origins or not report.layers:
                return replace(step, name="")
            first = entry.origins[report.layers[0].name]
            path = self._beside(
                entry, entry.origins[step.name], first, self._owner(entry, first) or ()
            )
            return replace(step, name=name if (name := ".".join(path)) in self._modules else "")

        def advised(advice: Advice) -> Advice:
            is_python = advice.kind in ("unhook", "trace")
            return replace(advice, part=home(advice.part)) if is_python else advice

        # Each call of a shared layer has a name of its own in the piece.
        report, indices, calls = entry.report, {}, collections.Counter[tuple[int, str]]()
        for layer in report.layers:
            key = layer.batch_size, real(layer.name)
            indices[layer.batch_size, layer.name, layer.call_index] = calls[key]
            calls[key] += 1
        return replace(
            report,
            layers=list(map(renamed, report.layers)),
            python_parts=list(map(named, report.python_parts)),
            steps=list(map(placed, report.steps)),
            advice=list(map(advised, report.advice)),
        )

    def _owner(self, entry: Entry, origin: Origin) -> Path | None:
        weights = [entry.weights[index]() for index in origin.weights]
        weights.sort(key=lambda weight: not isinstance(weight, nn.Parameter))
        paths = next(filter(None, (self._owners.get(id(weight)) for weight in weights)), [])
        # A tied weight has several owners.
        return min(paths, key=lambda path: path[-1:] != origin.scope[-1:], default=None)

    def _beside(self, entry: Entry, origin: Origin, layer: Origin, path: Path) -> Path:
        """A module without weights is found from where it lies relative to the layer."""
        if (owner := self._owner(entry, origin)) is not None:
            return owner
        shared = max(n for n in range(len(layer.scope) + 1) if layer.scope[:n] == origin.scope[:n])
        return path[: max(0, len(path) - len(layer.scope) + shared)] + origin.scope[shared:]


def _merged(pieces: list[tuple[Report, ModelTime]]) -> Report:
    layers, times, steps, advice = [], [], [], []
    for size in sorted({time.batch_size for _, time in pieces}):
        own = [(report, time) for report, time in pieces if time.batch_size == size]
        calls: collections.Counter[str] = collections.Counter()
        found: list[StepReport] = []
        for report, _ in own:
            listed = [layer for layer in report.layers if layer.batch_size == size]
            layers += [replace(k, call_index=k.call_index + calls[k.name]) for k in listed]
            found += [
                replace(step, call_index=step.call_index + calls[step.name])
                if step.layers
                else step
                for step in report.steps
                if step.batch_size == size
            ]
            calls.update(layer.name for layer in listed)
        before = _total([time.source_microseconds for _, time in own])
        after = _total([time.compiled_microseconds for _, time in own])
        notes = [time.note for _, time in own if time.note]
        is_overruled = len(notes) == len(own) or after is None
        times.append(ModelTime(size, before, after, notes[0] if is_overruled else None))
        if after is not None:
            steps += in_shares(_with_one_overhead(found))
            advice += by_gain(one for r, _ in own for one in r.advice if one.batch_size == size)
    parts = list(dict.fromkeys(part for report, _ in pieces for part in report.python_parts))
    last = pieces[-1][0]
    distances = filter(None, (report.quantisation for report, _ in pieces))
    worst = max(distances, key=lambda own: own.relative_error, default=None)
    return Report(last.device, last.torch_version, layers, times, parts, steps, advice, worst)


def _with_one_overhead(steps: list[StepReport]) -> list[StepReport]:
    overheads = [step for step in steps if step.kind == "overhead"]
    total = sum(step.microseconds for step in overheads)
    others = [step for step in steps if step.kind != "overhead"]
    return others + [replace(step, microseconds=total) for step in overheads[:1]]


def _total(times: list[float | None]) -> float | None:
    return None if None in times else sum(filter(None, times))
