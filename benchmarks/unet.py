"""The UNet of Ronneberger, Fischer and Brox (2015), with padding and batch norms."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _double_convolution(channels: int, filters: int) -> nn.Module:
    def unit(inputs: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, filters, 3, padding=1, bias=False)
        return [conv, nn.BatchNorm2d(filters), nn.ReLU(inplace=True)]

    return nn.Sequential(*unit(channels), *unit(filters))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512, 1024)) -> None:
        super().__init__()
        self.down = nn.ModuleList(_double_convolution(*w) for w in itertools.pairwise((3, *widths)))
        rising = list(itertools.pairwise(reversed(widths)))
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in rising)
        self.up = nn.ModuleList(_double_convolution(*pair) for pair in rising)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for upsample, block in zip(self.upsample, self.up, strict=True):
            x = block(torch.cat([skips.pop(), upsample(x)], 1))
        return self.head(x)
