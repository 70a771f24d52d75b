"""A convolution, a learned threshold and a max-pool, which become one kernel on a GPU."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsify

INPUT_SHAPE = (32, 8, 32, 32)


class ThresholdPool(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(8, 64, 3, padding=1)
        self.threshold = nn.Parameter(0.02 * torch.randn(1, 64, 1, 1))
        self.classifier = nn.Linear(16384, 16)

    def forward(self, x: Tensor) -> Tensor:
        with torch.cuda.nvtx.range("features") if x.is_cuda else contextlib.nullcontext():
            x = F.max_pool2d(torch.maximum(self.conv(x) * 0.1, self.threshold), 2)
        with torch.cuda.nvtx.range("classifier") if x.is_cuda else contextlib.nullcontext():
            return self.classifier(x.view(x.size(0), -1))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = ThresholdPool().to(device).eval(), torch.randn(INPUT_SHAPE, device=device)
    with torch.no_grad(), torch.autocast(device):
        fast = sparsify.compile(model, x)
        print(sparsify.report(fast))
        print(f"Largest difference from the source: {(fast(x) - model(x)).abs().max():.1e}")


if __name__ == "__main__":
    main()
