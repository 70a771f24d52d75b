"""A small picture of a weight's mask, as text that fits in the report's data.

The weight is drawn as a matrix: a row for each filter, and a column for each tap and input channel,
channels innermost, as the patterns count them. A thumbnail has two views of it: the whole, where a
cell's shade is its share of non-zeros, and the first corner, where a cell is one weight.
"""

import base64
import re
import struct
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_ROWS, _COLUMNS = 32, 64
_WHOLE_BITS, _CORNER_BITS = 4, 1
_THUMBNAIL = re.compile(r"([1-9][0-9]?)x([1-9][0-9]?):([A-Za-z0-9+/=]+):([A-Za-z0-9+/=]+)")


@dataclass(frozen=True)
class Views:
    """Shades from 0, all zeros, to 1, none."""

    whole: np.ndarray
    corner: np.ndarray


def thumbnail(weight: Tensor) -> str:
    if weight.dim() < 2 or not weight.numel() or weight.is_meta:
        return ""
    mask = (weight.detach() != 0).movedim(1, -1).flatten(1)
    corner = mask[:_ROWS, :_COLUMNS]
    rows, columns = corner.shape
    shares = torch.nn.functional.adaptive_avg_pool2d(mask[None].float(), (rows, columns))[0]
    # The first and last shades are exact, so that a blank cell has no weights at all.
    darkest = 2**_WHOLE_BITS - 1
    shades = (shares * darkest).round().clamp(1, darkest - 1)
    shades = torch.where(shares > 1 - 1e-6, darkest, shades) * (shares > 0)
    return f"{rows}x{columns}:{_encoded(shades, _WHOLE_BITS)}:{_encoded(corner, _CORNER_BITS)}"


def views(picture: str) -> Views | None:
    """None for anything that `thumbnail` did not write."""
    if not (match := _THUMBNAIL.fullmatch(picture)):
        return None
    shape = int(match[1]), int(match[2])
    try:
        return Views(
            _decoded(match[3], _WHOLE_BITS, shape), _decoded(match[4], _CORNER_BITS, shape)
        )
    except ValueError:
        return None


def as_png(shades: np.ndarray) -> bytes:
    """A stencil: as opaque as each cell is full, so that a page can colour it."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows, columns = shades.shape
    lines = np.zeros((rows, 1 + 2 * columns), np.uint8)  # a filter byte, then grey and alpha
    lines[:, 2::2] = (shades * 255).round()
    header = b"IHDR" + struct.pack(">IIBBBBB", columns, rows, 8, 4, 0, 0, 0)
    chunks = (header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def _encoded(shades: Tensor, bits: int) -> str:
    cells = shades.to(torch.uint8).cpu().numpy().reshape(-1, 1)
    return base64.b64encode(np.packbits(np.unpackbits(cells, axis=1)[:, -bits:]).tobytes()).decode()


def _decoded(text: str, bits: int, shape: tuple[int, int]) -> np.ndarray:
    digits = np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8))
    cells = digits[: shape[0] * shape[1] * bits].reshape(*shape, bits)
    return cells @ 2 ** np.arange(bits)[::-1] / (2**bits - 1)
