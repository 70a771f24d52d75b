"""What `verify` and `benchmark` return."""

from dataclasses import asdict, dataclass
from typing import Any

from sparsify.errors import SparsifyError
from sparsify.reporting.data import plain
from sparsify.reporting.text import call_name, figure, page, ratio, shape, table, wrapped


@dataclass(frozen=True)
class LayerError:
    """One call of a layer, with what is fused into it. Errors are None if it has no source."""

    name: str
    call_index: int
    kernel: str
    output_shape: tuple[int, ...]
    max_error: float | None
    rms_error: float | None
    problem: str | None


@dataclass(frozen=True, repr=False)
class Verification:
    max_error: float | None
    rms_error: float | None
    tolerance: float
    layer_tolerance: float
    layers: list[LayerError]
    problem: str | None
    notes: list[str]

    @property
    def passed(self) -> bool:
        return self.problem is None

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **plain(asdict(self))}

    def __repr__(self) -> str:
        verdict = "Passed." if self.passed else f"Failed: {self.problem}."
        whole = (
            f"Whole model: RMS error {figure(self.rms_error, '.1e')}, largest "
            f"{figure(self.max_error, '.1e')}. An RMS of {self.tolerance:.1e} is allowed, and "
            f"{self.layer_tolerance:.1e} in one layer."
        )
        rows = [
            [
                call_name(layer.name, layer.call_index),
                layer.kernel,
                shape(layer.output_shape),
                figure(layer.rms_error, ".1e"),
                figure(layer.max_error, ".1e"),
                "DIFFERS" if layer.problem else "ok",
            ]
            for layer in self.layers
        ]
        header = ["layer", "kernel", "output", "RMS error", "largest", "result"]
        layers = table(header, rows, [*header[:3], "result"])
        return page(wrapped([verdict, whole]), layers, wrapped(self.notes))


class VerificationError(SparsifyError):
    """The models differ. `verification` has every layer's error."""

    verification: Verification


@dataclass(frozen=True)
class LayerTime:
    """One call of a layer. The source's time covers the operations that are fused into it."""

    name: str
    call_index: int
    kernel: str
    input_shape: tuple[int, ...]
    source_microseconds: float | None
    compiled_microseconds: float


@dataclass(frozen=True, repr=False)
class Benchmark:
    device: str
    batch_size: int
    source_microseconds: float | None
    compiled_microseconds: float
    layers: list[LayerTime]
    notes: list[str]

    @property
    def speedup(self) -> float | None:
        return ratio(self.source_microseconds, self.compiled_microseconds)

    def to_dict(self) -> dict[str, Any]:
        return {"speedup": self.speedup, **plain(asdict(self))}

    def __repr__(self) -> str:
        before, after = self.source_microseconds, self.compiled_microseconds
        result = f"{after:,.0f} us"
        if before:
            result = f"{before:,.0f} us before, {result} after, {before / after:.2f}x the speed"
        header = ["layer", "kernel", "input", "before us", "after us", "speed"]
        rows = [
            [
                call_name(layer.name, layer.call_index),
                layer.kernel,
                shape(layer.input_shape),
                figure(layer.source_microseconds),
                figure(layer.compiled_microseconds),
                figure(ratio(layer.source_microseconds, layer.compiled_microseconds), ".2f", "x"),
            ]
            for layer in self.layers
        ]
        whole = wrapped([f"Batch {self.batch_size} on {self.device}: {result}."])
        return page(whole, table(header, rows, header[:3]), wrapped(self.notes))
