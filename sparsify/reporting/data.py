"""What calibration found."""

import importlib
import os
from dataclasses import asdict, dataclass, replace
from typing import Any

from sparsify.errors import SparsifyError
from sparsify.files import user_path, write_for_user

_FORMATS = {".json": "as_json", ".csv": "as_csv", ".md": "as_markdown", ".txt": "as_text"}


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
    sparsity_gain: float  # dense's time over the choice's, if the choice skips zeros; otherwise 1
    reason: str
    faster_pattern: str | None  # of `sparsify.prune`, where the layer runs with dense weights
    trials: tuple[Trial, ...]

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
class Report:
    device: str
    torch_version: str
    layers: list[LayerReport]
    model_times: list[ModelTime]
    python_parts: list[PythonPartReport]

    def to_dict(self) -> dict[str, Any]:
        return _listed(asdict(self))

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "Report":
        def layer(entry: dict[str, Any]) -> LayerReport:
            fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in entry.items()}
            return LayerReport(**{**fields, "trials": tuple(Trial(**t) for t in entry["trials"])})

        return Report(
            data["device"],
            data["torch_version"],
            [layer(entry) for entry in data["layers"]],
            [ModelTime(**entry) for entry in data["model_times"]],
            [PythonPartReport(**entry) for entry in data["python_parts"]],
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the format that the file's suffix names."""
        target = user_path(path)
        if target.suffix.lower() not in _FORMATS:
            raise SparsifyError(
                f"cannot tell a report's format from {target.name!r}; end the name with one of "
                f"{', '.join(_FORMATS)}"
            )
        write_for_user(target, self._render(target.suffix.lower()).encode())

    def _render(self, suffix: str) -> str:
        return str(importlib.import_module(f"{__package__}.{_FORMATS[suffix]}").render(self))

    def __repr__(self) -> str:
        return self._render(".txt")


def percent(share: float) -> str:
    """Never rounds a layer that still has weights up to 100%."""
    return f"{share:.0%}" if share < 0.985 or share == 1 else f"{min(share, 0.999):.1%}"


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in value.items()}
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value
