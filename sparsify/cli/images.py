"""A folder of images, as batches with a library's own preprocessing."""

import importlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.calibration.data import BATCH_SIZE
from sparsify.errors import SparsifyError, one_line

Preprocessing = Callable[[Any], Tensor]
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm")
_WANTED_SAMPLES = 400
_MOST_VIEWS = 4
_LEAST_CROP = 0.6  # of each side


def image_files(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    if files := sorted(p for p in found if p.is_file() and not p.name.startswith(".")):
        return files
    raise SparsifyError(f"{folder} holds no image; name a folder of {', '.join(_SUFFIXES)} files")


def timm_preprocessing(model: nn.Module) -> Preprocessing:
    data = importlib.import_module("timm.data")
    return data.create_transform(**data.resolve_model_data_config(model))


def torchvision_preprocessing(name: str, weights: object) -> Preprocessing:
    known = importlib.import_module("torchvision.models").get_model_weights(name)
    return known.verify(weights or "DEFAULT").transforms()


@dataclass(frozen=True)
class Images:
    """The first view of an image is the whole of it. Others are crops, every other one flipped."""

    files: Sequence[Path]
    preprocessing: Preprocessing
    views: int = 1

    @staticmethod
    def for_calibration(files: Sequence[Path], preprocessing: Preprocessing) -> "Images":
        views = min(_MOST_VIEWS, math.ceil(_WANTED_SAMPLES / len(files)))
        return Images(files, preprocessing, views)

    def __len__(self) -> int:
        return self.views * math.ceil(len(self.files) / BATCH_SIZE)

    def __iter__(self) -> Iterator[Tensor]:
        draws, count = random.Random(0), len(self) // self.views
        for view in range(self.views):
            for start in range(count):  # each batch is spread over a folder sorted by class
                batch = [self._read(file, view, draws) for file in self.files[start::count]]
                if len({sample.shape for sample in batch}) > 1:
                    yield from (sample[None] for sample in batch)
                else:
                    yield torch.stack(batch)

    def _read(self, file: Path, view: int, draws: random.Random) -> Tensor:
        pillow = importlib.import_module("PIL.Image")
        try:
            with pillow.open(file) as opened:
                image = opened.convert("RGB")
        except (OSError, ValueError, pillow.DecompressionBombError) as error:
            raise SparsifyError(f"cannot read {file} ({one_line(error)}); remove it") from error
        if view:
            share = draws.uniform(_LEAST_CROP, 1)
            width, height = (math.ceil(share * side) for side in image.size)
            left, top = (
                draws.randint(0, image.width - width),
                draws.randint(0, image.height - height),
            )
            image = image.crop((left, top, left + width, top + height))
        if view % 2:
            image = image.transpose(pillow.Transpose.FLIP_LEFT_RIGHT)
        return self.preprocessing(image)
