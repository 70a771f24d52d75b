"""The frozen, tensor-free description of a layer: what kernels accept or refuse."""

import functools
import hashlib
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sparsify.ir.activations import Activation
from sparsify.ir.hardware import Features, acting_capability, features_of
from sparsify.ir.quantisation import Formats, dtype_of

DTYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int8: "int8",
    torch.uint8: "uint8",
}
FLOATING_DTYPES = tuple(dtype for dtype in DTYPE_NAMES if dtype.is_floating_point)
# The modules whose weights `prune` reaches. A bare parameter in `torch.mm` makes a layer too.
LayerModule = (
    nn.Conv1d
    | nn.Conv2d
    | nn.ConvTranspose1d
    | nn.ConvTranspose2d
    | nn.Linear
    | nn.MultiheadAttention
)


@dataclass(frozen=True)
class Geometry:
    """A 2-D convolution with zero padding. Linear is the 1x1 case."""

    in_channels: int
    out_channels: int
    kernel_size: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, bottom, left, right
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel_size)

    @property
    def filter_length(self) -> int:
        return self.in_channels // self.groups * self.kernel_size[0] * self.kernel_size[1]

    @property
    def is_pointwise(self) -> bool:
        """Each output pixel reads the input pixel at its own position, and no other."""
        return self.kernel_size == self.stride == (1, 1) and not any(self.padding)

    @property
    def is_depthwise(self) -> bool:
        return self.in_channels == self.out_channels == self.groups > 1

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        top, bottom, left, right = self.padding
        return height + top + bottom, width + left + right

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        height, width = self.padded_size(height, width)
        return (
            (height - self.dilation[0] * (self.kernel_size[0] - 1) - 1) // self.stride[0] + 1,
            (width - self.dilation[1] * (self.kernel_size[1] - 1) - 1) // self.stride[1] + 1,
        )

    def output_shape(self, batch: int, height: int, width: int) -> tuple[int, int, int, int]:
        return (batch, self.out_channels, *self.output_size(height, width))


@dataclass(frozen=True)
class Target:
    """The kind of device that a layer runs on."""

    kind: str  # as in torch.device.type
    name: str
    capability: int = 0  # 90 for sm_90
    processors: int = 1  # multiprocessors of a GPU, torch's threads on a CPU
    shared_memory: int = 0  # the most bytes that one block may use
    chip: int = 0  # the GPU's own capability, if it is held to an older one

    @property
    def features(self) -> Features:
        return features_of(self.capability)

    @staticmethod
    def example(capability: int) -> "Target":
        """A card that need not be here."""
        features = features_of(capability)
        name = f"{features.example} (sm_{capability})"
        return Target("cuda", name, capability, features.processors, features.shared_memory)

    @staticmethod
    def of(device: torch.device) -> "Target":
        if device.type == "cpu":
            return Target("cpu", _processor_name(), processors=torch.get_num_threads())
        if device.type != "cuda":
            return Target(device.type, device.type)
        gpu = torch.cuda.get_device_properties(device)
        own, processors = own_capability(device), gpu.multi_processor_count
        if (capability := acting_capability(own)) != own:
            name, room = (
                f"{gpu.name} held to sm_{capability}",
                features_of(capability).shared_memory,
            )
            return Target("cuda", name, capability, processors, room, own)
        shared_memory = getattr(gpu, "shared_memory_per_block_optin", 0)
        return Target("cuda", gpu.name, own, processors, shared_memory)


@functools.cache
def own_capability(device: torch.device) -> int:
    """0 for all but NVIDIA's GPUs."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@dataclass(frozen=True)
class Layer:
    """Computes `activation(conv(x, weight) + bias + residual)`.

    `input_size` is what the layer is tuned for. A packed kernel must be right at any size.

    With `formats`, `dtype` is int8, the weight's, and each filter has a scale. The sums of
    `(x - zero_point) * weight` are then exact, padding adds nothing, and the rest is in fp32.
    """

    geometry: Geometry
    input_size: tuple[int, int, int]  # batch, height, width
    dtype: torch.dtype
    target: Target
    activation: Activation = Activation()  # noqa: RUF009
    has_bias: bool = False
    has_residual: bool = False
    is_linear: bool = False
    allow_tf32: bool = False
    mask_digest: str = ""
    formats: Formats | None = None

    @property
    def in_dtype(self) -> torch.dtype:
        return self.formats.input.dtype if self.formats else self.dtype

    @property
    def out_dtype(self) -> torch.dtype:
        return dtype_of(self.formats.output) if self.formats else self.dtype

    @property
    def residual_dtype(self) -> torch.dtype:
        form = self.formats.residual if self.formats else None
        return self.out_dtype if form is None else dtype_of(form)

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        batch, height, width = self.input_size
        return (batch, self.geometry.in_channels, height, width)

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.geometry.output_shape(*self.input_size)

    @property
    def output_pixels(self) -> int:
        batch, _, height, width = self.output_shape
        return batch * height * width

    def without_mask(self) -> "Layer":
        return replace(self, mask_digest="")


def mask_digest(weight: Tensor) -> str:
    mask = (weight != 0).contiguous().cpu().numpy()
    return hashlib.sha256(np.packbits(mask).tobytes()).hexdigest()[:32]


def tf32_allowed(is_linear: bool) -> bool:
    """The user's setting, read through the API that never raises when both styles were used."""
    backend = torch.backends.cuda.matmul if is_linear else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return backend.fp32_precision == "tf32" and not _is_tf32_overridden()


@functools.cache
def _is_tf32_overridden() -> bool:
    """NVIDIA's libraries read this once, and then ignore torch's flags."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


@functools.cache
def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    model = models[0] if models else platform.processor() or platform.machine()
    return f"{model} ({torch.backends.cpu.get_cpu_capability()})"
