"""What calibration found."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from sparsify.reporting.reading import LARGEST, InvalidReport, read

_MOST_AXES = 5


@dataclass(frozen=True)
class Trial:
    """One kernel on one layer: its time, or why it has none."""

    kernel: str
    microseconds: float | None
    rejected: str | None
    config: str = ""


@dataclass(frozen=True)
class Member:
    """A layer or an operation in a fused group. The layer that the entry is about has no name."""

    is_layer: bool
    name: str | None


@dataclass(frozen=True)
class GroupTrial:
    """A fused kernel against its members run apart.

    It "runs" the layer, or "follows" it. Or it was turned down: it "loses", or "overlaps" with
    groups that gain more.
    """

    outcome: Literal["runs", "follows", "loses", "overlaps"]
    kernel: str
    members: tuple[Member, ...]
    microseconds: float
    unfused_microseconds: float

    def __str__(self) -> str:
        start = {
            "runs": "",
            "follows": "then ",
            "loses": "not fused, because it does not pay: ",
            "overlaps": "not fused, because its neighbours fuse to more gain: ",
        }[self.outcome]
        runner = self.kernel if any(member.is_layer for member in self.members) else "one pass"
        names = ("this layer" if m.name is None else m.name for m in self.members)
        return (
            f"{start}{runner} runs {' + '.join(names)} in {self.microseconds:,.1f} us, "
            f"against {self.unfused_microseconds:,.1f} apart"
        )


@dataclass(frozen=True)
class LayerReport:
    """One call of a convolution or Linear, at one batch size."""

    name: str
    call_index: int
    batch_size: int
    operation: str
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    sparsity: float
    fused_with: tuple[str, ...]
    fused_operations: tuple[str, ...]
    removed_channels: int  # dead ones; `weight_shape` is what remains
    removed_filters: int
    is_reordered: bool  # its channels, to fit 2:4 or in place of a shuffle
    kernel: str
    config: str
    microseconds: float | None
    sparsity_gain: float  # what skipping zeros gains over the best kernel that does not
    reason: str
    faster_pattern: str | None  # of `sparsify.prune`, where the layer runs with dense weights
    trials: tuple[Trial, ...]
    floor_microseconds: float | None = None  # the least that the device's limits allow
    floor_limit: str | None = None  # "arithmetic" or "memory"
    floor_share: float | None = None  # the floor over the time
    tiles: int | None = None
    empty_tile_share: float | None = None
    waves: float | None = None
    fusion: str | None = None  # the kernel that runs it together with other layers, or why none
    pattern: str = ""  # of the source's zeros
    mask_picture: str = ""  # from `masks.thumbnail`
    groups: tuple[GroupTrial, ...] = ()
    fusion_remarks: tuple[str, ...] = ()
    precision: str = ""  # of its weight, such as "fp16" or "int8"
    int8_error: float | None = None  # the relative RMS error that 8 bits add, or would
    why_floating: str | None = None  # although 8 bits were asked for

    def with_fusion(self, groups: Iterable[GroupTrial], remarks: Iterable[str]) -> "LayerReport":
        groups, remarks = tuple(groups), tuple(remarks)
        sentence = "; ".join([*map(str, groups), *remarks]) or None
        return replace(self, fusion=sentence, groups=groups, fusion_remarks=remarks)

    def with_floor(self, microseconds: float | None) -> "LayerReport":
        """A measured time proves that the device allows it, so no floor is higher."""
        if microseconds is None or not self.microseconds:
            return self
        floor = min(microseconds, self.microseconds)
        return replace(self, floor_microseconds=floor, floor_share=floor / self.microseconds)

    def run_by_dense(self, reason: str) -> "LayerReport":
        """This entry, once its choice has been overruled."""
        return replace(
            self, kernel="dense", config="", microseconds=None, sparsity_gain=1.0, reason=reason
        )


@dataclass(frozen=True)
class ModelTime:
    """Wall time for one call. Both are None if the compiled model failed its check."""

    batch_size: int
    source_microseconds: float | None
    compiled_microseconds: float | None
    note: str | None = None  # why the source model runs instead, if it does
    overruled_microseconds: float | None = None  # of the compiled model, if that was too slow


@dataclass(frozen=True)
class QuantisationReport:
    """How far the 8-bit model's results lie from the source's."""

    relative_error: float  # the RMS of the difference, over the source's, in the worst output
    agreement: float | None  # of a classifier: the share of samples with the same top class
    calibrated_samples: int  # 0 where the ranges are the model's own, or an earlier compile's
    judged_samples: int
    judged_on: Literal["held out", "data", "example"]

    @property
    def tolerance(self) -> float:
        """The relative RMS error that other samples should stay within."""
        return max(0.05, 3 * self.relative_error)

    def __str__(self) -> str:
        samples = f"{self.judged_samples:,} sample{'s' * (self.judged_samples != 1)}"
        where = {
            "held out": f"{samples} held out of the data",
            "data": f"the data's {samples}, too few to hold any out",
            "example": "the example, since there was no data",
        }[self.judged_on]
        same = "" if self.agreement is None else f", and {self.agreement:.0%} keep their top class"
        error = f"{self.relative_error:.1%}"
        return f"In 8 bits the results differ from the source's by {error} on {where}{same}."


@dataclass(frozen=True)
class PythonPartReport:
    name: str
    cause: str


@dataclass(frozen=True)
class StepReport:
    """A part of the time of one call of the model.

    "overhead" is what no other step explains, and "source" the source model where it runs instead.
    """

    batch_size: int
    kind: Literal["layer", "operation", "python", "overhead", "source"]
    microseconds: float
    name: str = ""  # of the first layer, or of the module whose code it is
    call_index: int = 0  # of that layer
    layers: tuple[str, ...] = ()
    operations: tuple[str, ...] = ()
    share: float = 0.0
    floor_microseconds: float | None = None

    def with_floor(self, microseconds: float | None) -> "StepReport":
        """A measured time proves that the device allows it, so no floor is higher."""
        floor = None if microseconds is None else min(microseconds, self.microseconds)
        return replace(self, floor_microseconds=floor)


def in_shares(steps: list[StepReport]) -> list[StepReport]:
    """The slowest first, each with its share of them all."""
    total = sum(step.microseconds for step in steps) or 1.0
    shared = [replace(step, share=step.microseconds / total) for step in steps]
    return sorted(shared, key=lambda step: -step.microseconds)


@dataclass(frozen=True)
class Advice:
    """Something that the user could do next, and an estimate of what it would save."""

    batch_size: int
    kind: Literal["dtype", "prune", "unhook", "trace", "cuda_graphs"]
    saved_microseconds: float
    pattern: str | None = None  # with `amount`, the arguments of `sparsify.prune`
    amount: float | None = None
    layers: int = 0  # how many would run faster
    part: str = ""  # that stays Python


def by_gain(advice: Iterable[Advice]) -> list[Advice]:
    """The largest first, with all that asks for the same thing added up."""
    sums: dict[Advice, Advice] = {}
    for one in (one for one in advice if one.saved_microseconds > 0):
        key = replace(one, saved_microseconds=0.0, layers=0)
        old = sums.get(key, key)
        saved = old.saved_microseconds + one.saved_microseconds
        sums[key] = replace(old, saved_microseconds=saved, layers=old.layers + one.layers)
    return sorted(sums.values(), key=lambda one: -one.saved_microseconds)


@dataclass(frozen=True, repr=False)
class Findings:
    """A report's data, which the formats render."""

    device: str
    torch_version: str
    layers: list[LayerReport]
    model_times: list[ModelTime]
    python_parts: list[PythonPartReport]
    steps: list[StepReport] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)
    quantisation: QuantisationReport | None = None

    def to_dict(self) -> dict[str, Any]:
        return plain(asdict(self))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Checks every value, since a report may come from anyone's file."""
        report: Self = read(cls, data, "report")
        sizes = {time.batch_size for time in report.model_times}
        if len(sizes) < len(report.model_times):
            raise InvalidReport.at("report.model_times", "repeats a batch size")
        for index, layer in enumerate(report.layers):
            if problem := _contradiction(layer, sizes):
                raise InvalidReport.at(f"report.layers[{index}]", problem)
        for name, entries in (("steps", report.steps), ("advice", report.advice)):
            if not sizes.issuperset(entry.batch_size for entry in entries):
                raise InvalidReport.at(f"report.{name}", "has a batch size that model_times lacks")
        if any(step.share > 1 for step in report.steps):
            raise InvalidReport.at("report.steps", "has a share over 1")
        # Release 0.1.0 let a floor lie above the time.
        layers = [
            k.with_floor(k.floor_microseconds) if (k.floor_share or 0) > 1 else k
            for k in report.layers
        ]
        return replace(report, layers=layers)


def _contradiction(layer: LayerReport, batch_sizes: set[int]) -> str | None:
    if layer.batch_size not in batch_sizes:
        return f"is for batch {layer.batch_size}, which model_times lacks"
    if max(layer.sparsity, layer.empty_tile_share or 0) > 1:
        return "has a share over 1"
    if len(layer.weight_shape) > _MOST_AXES or not 0 < math.prod(layer.weight_shape) < LARGEST:
        return "has an impossible weight_shape"
    return None


def percent(share: float) -> str:
    """Never rounds a layer that still has weights up to 100%."""
    return f"{share:.0%}" if share < 0.985 or share == 1 else f"{min(share, 0.999):.1%}"


def plain(value: Any) -> Any:
    """What JSON can hold: lists for tuples, and None for a number that is not finite."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value
