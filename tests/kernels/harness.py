"""Runs any kernel on a made-up layer: on the GPU if there is one, or in Triton's interpreter."""

import contextlib
from dataclasses import dataclass, replace
from unittest import mock

import torch
from hypothesis import strategies as st

from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry, Layer, Target, mask_digest
from sparsify.ir.reference import reference
from sparsify.ir.regions import Constants, Flow, LoneLayer
from sparsify.kernels import KERNELS
from sparsify.kernels.layouts import CHWN, NCHW, NHWC, poisoned_allocations
from sparsify.kernels.triton import launch

LAYER_KERNELS = [kernel for kernel in KERNELS if kernel.takes is LoneLayer]
FUSED_KERNELS = [
    kernel
    for kernel in KERNELS
    if kernel.takes is not LoneLayer and not issubclass(kernel.takes, Flow)
]
HAS_GPU = torch.cuda.is_available()
GPU_OR_INTERPRETER = torch.device("cuda" if HAS_GPU else "cpu")
AMPERE = Target("cuda", "A100", 80, 108, 166912)
HOPPER = Target("cuda", "H100", 90, 132, 232448)
HAS_HOPPER = Target.of(GPU_OR_INTERPRETER).features.has_wgmma


@dataclass(frozen=True)
class Domain:
    """The layers that a kernel is made for, so that the shared tests are not all refused."""

    dtypes: tuple = (torch.float32, torch.float16)
    widths: tuple = (1, 3, 8, 16, 19, 32, 64)
    groups: tuple = (1, 1, 1, 2, 5)
    blocks: tuple = ((1, 1),)  # filters and channels that are pruned together
    densities: tuple = (0.0, 0.03, 0.2, 0.6)
    density: float = 0.3
    scale: int = 1
    window: tuple | None = None  # the only kernel size, which then neither strides nor dilates

    def widen(self, geometry):
        channels, filters = geometry.in_channels * self.scale, geometry.out_channels * self.scale
        return replace(geometry, in_channels=channels, out_channels=filters)


ANY_LAYER = Domain()
DOMAINS = {
    "two_four": Domain(
        dtypes=(torch.float16, torch.bfloat16),
        widths=(16, 19, 32, 64, 72, 131, 192),
        groups=(1,),
        densities=(0.0, 0.001, 0.03, 0.2),
        density=0.2,
        scale=5,
    ),
    "block_sparse": Domain(
        widths=(19, 64, 72, 131),
        groups=(1,),
        blocks=((64, 32), (64, 64), (64, 1), (32, 1), (16, 16), (128, 1)),
        densities=(0.0, 0.05, 0.1, 0.2),
        density=0.2,
        scale=5,
    ),
    "winograd": Domain(widths=(8, 16, 19, 32, 64), groups=(1,), window=(3, 3)),
}
DOMAINS["patch"] = replace(DOMAINS["two_four"], densities=(0.2, 1.0))


def domain_of(kernel):
    return DOMAINS.get(kernel.name, ANY_LAYER)


def random_mask(shape, density, block=(1, 1)):
    filters, channels = shape[:2]
    kept = torch.rand(-(-filters // block[0]), -(-channels // block[1]), *shape[2:]) < density
    mask = kept.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return mask[:filters, :channels].contiguous()


def run_layer(kernel, packed, x, residual, out=None):
    return kernel.run(packed, [x] if residual is None else [x, residual], out)[0]


@dataclass
class Problem:
    layer: Layer
    weight: torch.Tensor
    bias: torch.Tensor | None
    integers: bool

    def operands(self, size=None):
        batch, height, width = size or self.layer.input_size
        geometry = self.layer.geometry
        x = self.draw((batch, geometry.in_channels, height, width))
        shape = geometry.output_shape(batch, height, width)
        return x, self.draw(shape) if self.layer.has_residual else None

    def draw(self, shape):
        values = torch.randint(-2, 3, shape) if self.integers else torch.randn(shape)
        return values.to(self.weight)

    def configs(self, kernel):
        return kernel.configs(LoneLayer.of(self.layer), [self.weight != 0])

    def pack(self, kernel, config):
        return kernel.pack(LoneLayer.of(self.layer), config, Constants([(self.weight, self.bias)]))

    def run(self, kernel, config, x, residual):
        with poisoned_allocations(), triton_helpers(kernel.device == "cuda"):
            return run_layer(kernel, self.pack(kernel, config), x, residual)

    def expected(self, x, residual):
        return reference(self.layer, x, self.weight, self.bias, residual)


@contextlib.contextmanager
def run_time_loop_bounds():
    """Triton 3.6's interpreter converts a loop's bounds in a way that NumPy 2.4 rejects."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    with mock.patch.object(interpreter, "_patch_lang_tensor", patch):
        yield


@contextlib.contextmanager
def triton_helpers(enabled=True):
    """Sends copies and pooling through the interpreter, as a GPU would send them to Triton."""
    if HAS_GPU or not enabled:
        yield
        return
    with mock.patch.object(launch, "_works_on", lambda device: True), run_time_loop_bounds():
        yield


def make_problem(
    kernel, geometry, size, dtype=None, *, mask=None, density=None, integers=False, **layer
):
    """Small integers make every product exact, so that one lost weight changes the result."""
    device = GPU_OR_INTERPRETER if kernel.device == "cuda" else torch.device("cpu")
    shape, domain = geometry.weight_shape, domain_of(kernel)
    dtype = dtype or domain.dtypes[0]
    density = domain.density if density is None else density
    if mask is None:
        mask = random_mask(shape, density, domain.blocks[0])
        mask.view(-1)[0] = False
    if integers:
        weight = torch.randint(0, 2, shape) * 2.0 - 1
        bias = torch.randint(-3, 4, shape[:1]).float()
    else:
        weight = torch.randn(shape) / max(1, density * geometry.filter_length) ** 0.5
        bias = torch.randn(shape[0])
    weight = (weight * mask).to(device, dtype).contiguous(memory_format=torch.channels_last)
    pretends = kernel.device == "cuda" and not HAS_GPU
    layer.setdefault("target", HOPPER if pretends else Target.of(device))
    layer.setdefault("has_bias", True)
    bias = bias.to(device) if layer["has_bias"] else None
    described = Layer(geometry, size, dtype, mask_digest=mask_digest(weight), **layer)
    return Problem(described, weight, bias, integers)


def in_layout(x, name):
    """The same values with other strides. "sliced" is neither dense nor aligned."""
    if x is None:
        return None
    if name == "pitched":
        wider = NHWC.empty((len(x), x.shape[1] + 24, *x.shape[2:]), x).fill_(torch.nan)
        return wider[:, 8:-16].copy_(x)
    if name == "sliced":
        spare = torch.nan if x.is_floating_point() else 77
        return x.new_full([n + 1 for n in x.shape], spare)[1:, 1:, 1:, 1:].copy_(x)
    return {"NCHW": NCHW, "NHWC": NHWC, "CHWN": CHWN}[name].empty(x.shape, x).copy_(x)


layouts = st.sampled_from(["NCHW", "NHWC", "CHWN", "sliced", "pitched"])
exact_activations = st.sampled_from(
    [Activation(), Activation("relu"), Activation("hardtanh", -2.0, 6.0)]
)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def geometries(draw, domain=ANY_LAYER):
    groups = draw(st.sampled_from(domain.groups))
    channels, filters = (draw(st.sampled_from(domain.widths)) for _ in range(2))
    if groups > 1:
        channels, filters = min(channels, 16), min(filters, 19)
    if domain.window:
        padding = draw(pairs(0, 2)) + draw(pairs(0, 2))
        return Geometry(channels, filters, domain.window, padding=padding)
    return Geometry(
        channels * groups,
        filters * groups,
        draw(pairs(1, 4)),
        draw(pairs(1, 3)),
        draw(pairs(0, 2)) + draw(pairs(0, 2)),
        draw(pairs(1, 2)),
        groups,
    )


@st.composite
def input_sizes(draw, geometry):
    reach = [d * (k - 1) + 1 for d, k in zip(geometry.dilation, geometry.kernel_size, strict=True)]
    border = geometry.padded_size(0, 0)
    height, width = (max(1, reach[i] - border[i]) + draw(st.integers(0, 6)) for i in (0, 1))
    return draw(st.sampled_from([1, 2, 3, 8])), height, width


@st.composite
def masks(draw, geometry, domain=ANY_LAYER):
    density, block = draw(st.sampled_from(domain.densities)), draw(st.sampled_from(domain.blocks))
    mask = random_mask(geometry.weight_shape, density, block)
    if draw(st.booleans()):
        mask[::3] = False
        mask[-1] |= block == (1, 1)
    mask.view(-1)[0] = False
    return mask
