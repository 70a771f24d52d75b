"""`csr` on ResNet-50's 3x3 layers at batch 32, beside the best that cuDNN does."""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.models import pruned_resnet50
from benchmarks.timing import print_table
from sparsify.calibration.bench import Bench
from sparsify.calibration.timer import Timer
from sparsify.kernels import csr
from sparsify.kernels.activations import Activation
from sparsify.kernels.layer import Geometry, Layer, Target
from sparsify.kernels.layouts import CHWN, NCHW, NHWC

# One layer of each shape, and the side of its input.
LAYERS = {
    "layer1.1.conv2": 56,
    "layer2.0.conv2": 56,
    "layer2.1.conv2": 28,
    "layer3.0.conv2": 28,
    "layer3.1.conv2": 14,
    "layer4.0.conv2": 14,
    "layer4.1.conv2": 7,
}
BATCH = 32


@torch.no_grad()
def main(masks: Path | None) -> None:
    cases = {
        "strict fp32, 90%": (pruned_resnet50(masks).cuda(), torch.float32),
        "fp16, 99%": (pruned_resnet50(None, 0.99).cuda(), torch.float16),
    }
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        times = [
            [_race(model.get_submodule(name), side, dtype) for name, side in LAYERS.items()]
            for model, dtype in cases.values()
        ]
    rows = [[name] for name in (*LAYERS, "Geometric mean")]
    for case in times:
        for row, (cudnn, alone, converted) in zip(rows, case, strict=False):
            row += [f"{cudnn:.1f}", f"{cudnn / alone:.2f}x", f"{cudnn / converted:.2f}x"]
        means = [statistics.geometric_mean(t[0] / t[side] for t in case) for side in (1, 2)]
        rows[-1] += ["", *(f"{mean:.2f}x" for mean in means)]
    header = [cell for case in cases for cell in (f"cuDNN, {case}, us", "csr", "from and to NHWC")]
    print_table(["Layer", *header], rows)


def _race(conv: nn.Conv2d, side: int, dtype: torch.dtype) -> list[float]:
    """Microseconds for cuDNN, for csr in its own layout, and for csr between NHWC layers."""
    weight = conv.weight.to(dtype, memory_format=torch.channels_last)
    bias = torch.randn(len(weight), device="cuda")
    geometry = Geometry(conv.in_channels, conv.out_channels, (3, 3), conv.stride, (1, 1, 1, 1))
    target = Target.of(weight.device)
    layer = Layer(geometry, (BATCH, side, side), dtype, target, Activation("relu"), has_bias=True)
    timer = Timer(weight.device, replayed=True)
    timer.warm_up()

    def fastest(works: list[Callable[[], Tensor]]) -> int:
        times = timer.interleaved([timer.sampler(work) for work in works])
        return times.index(min(times))

    configs = csr.CUDA.configs(layer, weight != 0)
    config = configs[fastest([Bench(layer, weight, bias).checked(csr.CUDA, c) for c in configs])]
    run = functools.partial(csr.CUDA.run, csr.CUDA.pack(layer, config, weight, bias))
    x = torch.randn(layer.input_shape, device="cuda", dtype=dtype)
    own, nhwc = CHWN.convert(x), NHWC.convert(x)
    # cuDNN may leave out the bias and ReLU that csr computes.
    vendor: list[Callable[[], Tensor]] = []
    for layout in (NHWC, NCHW):
        operands = layout.convert(x), layout.convert(weight)
        options = (conv.stride, (1, 1), (1, 1), 1)
        vendor.append(functools.partial(torch.conv2d, *operands, None, *options))
        vendor.append(
            functools.partial(torch.cudnn_convolution_relu, *operands, bias.to(dtype), *options)
        )
    sides = [vendor[fastest(vendor)], lambda: run(own, None), lambda: NHWC.convert(run(nhwc, None))]
    return timer.interleaved([timer.sampler(work) for work in sides], rounds=15, seconds=1)
