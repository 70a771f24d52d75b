"""Two 5x5 convolutions. At batch 4096 their output has more than 2^31 elements."""

import argparse

import torch
from torch import nn

import sparsify

IMAGE_SHAPE = (3, 64, 64)


def wide_filters() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 128, 5, padding=2), nn.Conv2d(128, 128, 5, padding=2))


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=256 if has_gpu else 1)
    device, dtype = ("cuda", torch.float16) if has_gpu else ("cpu", torch.float32)
    model = wide_filters().to(device, dtype).eval()
    x = torch.randn(parser.parse_args().batch_size, *IMAGE_SHAPE, device=device, dtype=dtype)
    fast = sparsify.compile(model, x)
    print(sparsify.report(fast))
    with torch.no_grad():
        print(f"Largest difference from the source: {(fast(x) - model(x)).abs().max():.1e}")


if __name__ == "__main__":
    main()
