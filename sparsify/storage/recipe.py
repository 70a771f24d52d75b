"""How a model was compiled: all that `refit` needs besides the new weights."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, Self

import torch

from sparsify.calibration.identity import Architecture
from sparsify.errors import SparsifyError, one_line
from sparsify.kernels import KERNEL_NAMES
from sparsify.options import Options, check_cache
from sparsify.storage.container import Damaged, require
from sparsify.storage.saved_example import SavedExample
from sparsify.support.cache import Entries

_DTYPES = {str(dtype): dtype for dtype in (None, torch.float16, torch.bfloat16, torch.float32)}
_DEEPEST_MEASUREMENT = 8
SIGNS_OF_DAMAGE = (
    *(ArithmeticError, AttributeError, Damaged, LookupError),
    *(RuntimeError, TypeError, ValueError),
)


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    options: Options
    autocast: torch.dtype | None
    architecture: Architecture
    example: SavedExample | None  # None if a file could not hold it
    measurements: Entries
    is_from_a_file: bool = False  # so its measurements may be anything

    def to_dict(self) -> dict[str, Any]:
        """As JSON, with neither the example's values nor any path."""
        example, options = None, self.options
        with contextlib.suppress(SparsifyError):
            example = self.example and self.example.to_dict()
        return {
            "batch_sizes": list(options.batch_sizes),
            "dtype": str(options.dtype),
            "kernels": list(options.kernels),
            "is_forced": options.is_forced,
            "every_branch": options.every_branch,
            "cuda_graphs": options.cuda_graphs,
            "uses_default_cache": options.cache is not None and options.cache == check_cache(True),
            "autocast": str(self.autocast),
            "architecture": dict(self.architecture),
            "example": example,
            "measurements": dict(self.measurements),
        }

    @staticmethod
    def from_dict(data: Any) -> "Recipe":
        """Raises SparsifyError, but only leaves out an unusable example or measurement."""
        try:
            options, autocast = _read_options(data), _DTYPES[data["autocast"]]
            architecture = dict(data["architecture"].items())
            texts = (*architecture, *architecture.values())
            require(all(type(text) is str for text in texts), "a module has no description")
            measurements = {k: v for k, v in data["measurements"].items() if _is_plausible(v)}
        except SIGNS_OF_DAMAGE as error:
            raise SparsifyError(
                f"the record of how the model was compiled is damaged ({one_line(error)}); "
                "copy or save the model again"
            ) from error
        example = None
        with contextlib.suppress(SparsifyError, *SIGNS_OF_DAMAGE):
            example = SavedExample.from_dict(data["example"])
        return Recipe(options, autocast, architecture, example, measurements, is_from_a_file=True)

    def __reduce__(self) -> Any:
        return Recipe.from_dict, (self.to_dict(),)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # nothing in it ever changes


def _read_options(data: Any) -> Options:
    sizes = data["batch_sizes"]
    require(bool(sizes) and all(type(n) is int and n > 0 for n in sizes), "a bad batch size")
    return Options(
        tuple(sorted(set(sizes))),
        torch.int8 if data["dtype"] == str(torch.int8) else _DTYPES[data["dtype"]],
        tuple(name for name in KERNEL_NAMES if name in list(data["kernels"])) or ("dense",),
        is_forced=bool(data["is_forced"]),
        cuda_graphs=bool(data["cuda_graphs"]),
        cache=check_cache(bool(data["uses_default_cache"])),
        progress=None,
        every_branch=bool(data.get("every_branch")),
    )


def _is_plausible(value: Any, depth: int = _DEEPEST_MEASUREMENT) -> bool:
    """Times, indices and sentences, in lists and tables."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_plausible(item, depth - 1) for item in items)
    if isinstance(value, int | float):
        return 0 <= value < math.inf
    return value is None or isinstance(value, str)
