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
from sparsify.errors import SparsifyError
from sparsify.reporting.data import LayerReport, ModelTime, PythonPartReport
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
        if names.owns(entry) and options in (None, entry.options):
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
            fusion = layer.fusion and re.sub(r"\w+", lambda word: real(word[0]), layer.fusion)
            return replace(layer, name=".".join(path), fused_with=known, fusion=fusion)

        def real(word: str) -> str:
            origin = entry.origins.get(word)
            return word if origin is None else ".".join(self._owner(entry, origin) or ())

        def named(part: PythonPartReport) -> PythonPartReport:
            """After its own weights' module, or else the piece's first."""
            origins = filter(None, (entry.origins.get(part.name), *entry.origins.values()))
            owners = (self._owner(entry, origin) for origin in origins)
            cause = re.sub(r" at pieces\.py:\d+", "", part.cause)  # no place in the user's code
            return PythonPartReport(".".join(next(filter(None, owners), ())), cause)

        layers, parts = map(renamed, entry.report.layers), map(named, entry.report.python_parts)
        return replace(entry.report, layers=list(layers), python_parts=list(parts))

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
    layers, times = [], []
    for size in sorted({time.batch_size for _, time in pieces}):
        own = [(report, time) for report, time in pieces if time.batch_size == size]
        calls: collections.Counter[str] = collections.Counter()
        for layer in (x for report, _ in own for x in report.layers if x.batch_size == size):
            layers.append(replace(layer, call_index=calls[layer.name]))
            calls[layer.name] += 1
        before = _total([time.source_microseconds for _, time in own])
        after = _total([time.compiled_microseconds for _, time in own])
        notes = [time.note for _, time in own if time.note]
        is_overruled = len(notes) == len(own) or after is None
        times.append(ModelTime(size, before, after, notes[0] if is_overruled else None))
    parts = list(dict.fromkeys(part for report, _ in pieces for part in report.python_parts))
    return replace(pieces[-1][0], layers=layers, model_times=times, python_parts=parts)


def _total(times: list[float | None]) -> float | None:
    return None if None in times else sum(filter(None, times))
