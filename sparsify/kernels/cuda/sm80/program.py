"""The variants of convolve.cu."""

from dataclasses import dataclass

import torch

from sparsify.ir.quantisation import Format, Quantisation, dtype_of
from sparsify.kernels.cuda.finishing import Finish, Recipe
from sparsify.kernels.cuda.program import CudaProgram, read_source
from sparsify.kernels.cuda.sm80.tiling import Pass, Plan

_SOURCES = ("instructions.cu", "arguments.cu", "epilogue.cu", "convolve.cu")


def _item(table: list[int]) -> str:
    """An expression for `table[i]`. An array would not stay out of memory."""
    first, step = table[0], table[1] - table[0] if len(table) > 1 else 0
    others = [(i, value) for i, value in enumerate(table) if value != first + i * step]
    return "".join(f"i == {i} ? {value} : " for i, value in others) + f"{first} + i * {step}"


def _struct(name: str, plan: Plan, own: Pass, form: Format) -> str:
    """What convolve.cu calls a `Pass`."""
    taps, zero = sorted(own.across.taps), form.zero_point if isinstance(form, Quantisation) else 0
    numbers = {
        "PIXEL_BYTES": own.pixel_bytes,
        "COLUMN_BYTES": own.column_bytes,
        "PATCH_BYTES": own.patch_bytes,
        "PATCH_SLOTS": own.patch_slots(plan.stages),
        "PATCH_ROWS": len(own.rows),
        "STAGE_BYTES": own.stage_bytes(plan.mask),
        "STAGE_SLOTS": min(plan.stages, own.stage_count),
        "STRIDE_H": own.down.stride,
        "STRIDE_W": own.across.stride,
        "HALO": own.across.halo,
        "SWEEPS": own.sweeps,
        "TAPS": len(taps),
        "UNITS": len(own.offsets),
        "IS_UNSIGNED": dtype_of(form) == torch.uint8,
        "HAS_PADDING": zero != 0 and any(own.geometry.padding),  # that is not zero
    }
    tables = {
        "row": own.rows,
        "offset": own.offsets,
        "slide": own.slides,
        "left": [own.across.starts[phase] for phase, _ in taps],
        "shift": [shift for _, shift in taps],
    }
    lines = [f"static constexpr int {key} = {int(value)};" for key, value in numbers.items()]
    lines += [
        f"static DEVICE int {key}(int i) {{ return {_item(row)}; }}" for key, row in tables.items()
    ]
    return "\n".join([f"struct {name} {{", *lines, "};\n"])


@dataclass(frozen=True)
class Variant(CudaProgram):
    """No size of the layer or the image is part of it."""

    capability: int
    chip: int
    recipe: Recipe
    numbers: tuple[tuple[str, int], ...]
    passes: str

    @staticmethod
    def of(name: str, plan: Plan, finish: Finish) -> "Variant":
        tile, work, target = plan.tile, plan.work, plan.target
        names = ("banks", "rows", "filter_warps", "pixel_warps", "splits", "blocks")
        numbers = {
            **{name.upper(): getattr(tile, name) for name in names},
            "STAGES": plan.stages,
            "SPARSE": tile.is_sparse,
            "INT8": finish.is_integer,
            "HAS_CONFLICTS": plan.mask.has_conflicts,
            "HAS_GAPS": plan.mask.has_gaps,
            "HAS_SHORTCUT": work.shortcut is not None,
            "POOLS": work.pools,
            "KEEPS_UNPOOLED": work.keeps_unpooled,
            "IS_FLAT": work.is_flat,
        }
        layers = zip(
            ("Body", "Shortcut"), plan.passes, (finish.input, finish.shortcut), strict=False
        )
        passes = "".join(_struct(title, plan, own, form) for title, own, form in layers if form)
        gpu = target.capability, target.chip
        return Variant(name, finish.element, *gpu, finish.recipe, (*numbers.items(),), passes)

    def gpu(self) -> tuple[int, int]:
        return self.capability, self.chip

    def macros(self) -> dict[str, object]:
        return {"RECIPE": self.recipe, **{name: int(value) for name, value in self.numbers}}

    def template(self) -> str:
        return self.passes + "".join(read_source(__package__, name) for name in _SOURCES)
