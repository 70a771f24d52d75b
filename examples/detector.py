"""Prunes a small one-stage detector, and runs it at several letterboxed sizes from one file.

Like most detectors, it keeps its grid of anchors for as long as the image's size stays the same.
"""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsify


def unit(channels: int, filters: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), nn.SiLU())


class Stage(nn.Module):
    """Halves the image, and works on half of the channels."""

    def __init__(self, channels: int, filters: int, has_head: bool) -> None:
        super().__init__()
        self.has_head = has_head
        self.down = unit(channels, filters, stride=2)
        self.branch = unit(filters // 2, filters // 2)

    def forward(self, x: Tensor) -> Tensor:
        kept, worked = self.down(x).chunk(2, 1)
        return torch.cat([kept, worked + self.branch(worked)], 1)


class Detector(nn.Module):
    """For each anchor, a box's corners in pixels and then a score for each class."""

    def __init__(self, classes: int = 4, width: int = 16) -> None:
        super().__init__()
        self.stem = unit(3, width, stride=2)
        self.stages = nn.ModuleList(Stage(width << i, 2 * width << i, i > 0) for i in range(3))
        self.merge = unit(12 * width, 4 * width, size=1)
        self.heads = nn.ModuleList(nn.Conv2d(n * width, 4 + classes, 1) for n in (4, 8))
        self.strides = (8, 16)
        self.image_size: torch.Size | None = None

    def place_anchors(self, levels: list[Tensor]) -> None:
        centres, scales = [], []
        for level, stride in zip(levels, self.strides, strict=True):
            like = {"device": level.device, "dtype": level.dtype}
            rows, columns = (torch.arange(size, **like) + 0.5 for size in level.shape[2:])
            centres.append(torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1))
            scales.append(torch.full_like(centres[-1][:1], stride))
        self.centres, self.scales = torch.cat(centres, 1), torch.cat(scales, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, features = self.stem(images), []
        for stage in self.stages:
            x = stage(x)
            if stage.has_head:
                features.append(x)
        fine, coarse = features
        levels = [self.merge(torch.cat([fine, F.interpolate(coarse, scale_factor=2)], 1)), coarse]
        if self.image_size != images.shape[2:]:
            self.place_anchors(levels)
            self.image_size = images.shape[2:]
        maps = (head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True))
        raw = torch.cat(list(maps), 2)
        before, after = F.softplus(raw[:, :4]).chunk(2, 1)
        boxes = torch.cat([self.centres - before, self.centres + after], 1) * self.scales
        return torch.cat([boxes, raw[:, 4:].sigmoid()], 1)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Detector().to(device).eval()
    sparsify.prune(model.stages, 0.9)
    fast = sparsify.compile(model, torch.rand(1, 3, 160, 160, device=device))
    print(sparsify.report(fast))

    with tempfile.TemporaryDirectory() as folder:
        sparsify.save(fast, path := Path(folder, "detector.sparsify"))
        loaded = sparsify.load(path)  # with none of the code above

    for height, width in (160, 160), (96, 160), (160, 128):
        images = torch.rand(1, 3, height, width, device=device)
        with torch.no_grad():
            found, expected = loaded(images), model(images)
        difference = (found - expected).abs().max().item()
        print(f"{height}x{width}: {found.shape[2]} anchors, largest difference {difference:.2g}")
