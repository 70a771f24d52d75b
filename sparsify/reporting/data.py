"""What calibration found."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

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
    is_reordered: bool  # its input channels, to fit 2:4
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
    mask_picture: str = ""  # from `masks.thumbnail`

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


@dataclass(frozen=True)
class PythonPartReport:
    name: str
    cause: str


@dataclass(frozen=True, repr=False)
class Findings:
    """A report's data, which the formats render."""

    device: str
    torch_version: str
    layers: list[LayerReport]
    model_times: list[ModelTime]
    python_parts: list[PythonPartReport]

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
        return report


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
