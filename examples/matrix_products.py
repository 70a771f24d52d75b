"""Two `torch.mm` calls with constant weights. Each becomes a layer, and they stay two."""

import argparse

import torch
from torch import Tensor, nn

import sparsify

WIDTH = 2048


class MatrixProducts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.second = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return torch.mm(torch.mm(x, self.first), self.second)


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=4096 if has_gpu else 16)
    device, dtype = ("cuda", torch.float16) if has_gpu else ("cpu", torch.float32)
    model = MatrixProducts().to(device, dtype).eval()
    x = torch.randn(parser.parse_args().batch_size, WIDTH, device=device, dtype=dtype)
    fast = sparsify.compile(model, x)
    print(sparsify.report(fast))
    with torch.no_grad():
        print(f"Largest difference from the source: {(fast(x) - model(x)).abs().max():.1e}")


if __name__ == "__main__":
    main()
