"""The table's rows, and the speed-up that each should reach."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# By network, batch size and percentage of zeros.
_TARGETS = {
    "cuda": {
        ("yolov8s", 1, 90): 1.6,
        ("yolov8s", 16, 90): 1.7,
        ("unet", 16, 90): 1.9,
        ("densenet121", 32, 90): 1.8,
        ("convnext_tiny", 32, 90): 1.3,
        ("vit_small_patch16_224", 32, 90): 1.2,
        # What release 0.1.0 reached on these, unpruned.
        ("mobilenet_v2", 32, 90): 1.95,
        ("efficientnet_b0", 32, 90): 1.68,
        ("mobilenet_v2", 32, 0): 1.95,
        # And on these, on an H100 but for the last.
        ("resnet50", 1, 0): 2.32,
        ("resnet50", 32, 0): 2.16,
        ("resnet50", 256, 0): 2.33,
        ("resnet50", 1, 90): 2.30,
        ("resnet50", 32, 90): 2.23,
        ("resnet50", 256, 90): 2.34,
    },
    "cpu": {
        ("yolov8s", 1, 90): 2.6,
        ("unet", 1, 90): 2.9,
        ("densenet121", 1, 90): 1.8,
        ("convnext_tiny", 1, 90): 2.8,
        ("vit_small_patch16_224", 1, 90): 2.4,
        ("mobilenet_v2", 1, 90): 1.8,
        ("efficientnet_b0", 1, 90): 1.8,
        ("mobilenet_v2", 1, 0): 1.0,
    },
}
# On a GPU over our own fp16, and on a CPU over the faster peer in dense INT8.
_INT8_TARGETS = {
    "cuda": {("resnet50", 32, 90): 1.35, ("resnet50", 256, 90): 1.45, ("yolov8s", 16, 90): 1.3},
    "cpu": {
        ("resnet50", 1, 90): 1.7,
        ("resnet50", 16, 90): 1.6,
        ("resnet50", 1, 80): 1.2,
        ("resnet50", 1, 0): 0.9,
        ("yolov8s", 1, 90): 1.5,
        ("mobilenet_v2", 1, 90): 1.2,
    },
}
_TARGETS_OVER_ONNX_RUNTIME = {("resnet50", 16, 90): 3.4, ("resnet50", 16, 95): 4.5}
_TARGET_OF_OTHERS = {"cuda": 1.2, "cpu": 1.5}
_BATCH_SIZE = {"cuda": 32, "cpu": 1}
_ZEROS = 90

# One of each family of building block.
OTHERS = (
    "resnext50_32x4d",
    "regnet_y_800mf",
    "mobilenet_v3_large",
    "shufflenet_v2_x1_0",
    "squeezenet1_1",
    "googlenet",
    "vgg16_bn",
    "efficientnet_v2_s",
    "ghostnet_100",
    "res2net50_26w_4s",
    "resnetv2_50",
    "cspdarknet53",
)


@dataclass(frozen=True)
class Case:
    network: str
    batch_size: int
    zeros: int  # in percent
    device: str
    masks: Path | None = None  # ResNet-50's
    image_size: int | None = None  # by default, the network's own
    is_int8: bool = False

    @property
    def target(self) -> tuple[float, str | None] | None:
        """The speed-up, and the peer that it is over if that is not simply the fastest."""
        key = self.network, self.batch_size, self.zeros
        listed = (_INT8_TARGETS if self.is_int8 else _TARGETS)[self.device]
        if self.image_size is not None or (self.is_int8 and key not in listed):
            return None
        if key in listed:
            return listed[key], None
        if self.device == "cpu" and key in _TARGETS_OVER_ONNX_RUNTIME:
            return _TARGETS_OVER_ONNX_RUNTIME[key], "ONNX Runtime"
        is_other = all(self.network != network for network, _, _ in listed)
        if is_other and key[1:] == (_BATCH_SIZE[self.device], _ZEROS):
            return _TARGET_OF_OTHERS[self.device], None
        return None


def cases_for(
    names: Sequence[str],
    batch_sizes: Sequence[int] | None,
    zeros: Sequence[int] | None,
    device: str,
    masks: dict[int, Path],
    image_size: int | None,
    is_int8: bool = False,
) -> list[Case]:
    """Without `batch_sizes` or `zeros`, a network gets those that it has a target for."""
    listed = (_INT8_TARGETS if is_int8 else _TARGETS)[device]
    groups = {"main": [network for network, _, _ in listed], "others": OTHERS}
    cases = []
    for network in (network for name in names for network in groups.get(name, [name])):
        own = [key[1:] for key in listed if key[0] == network] or [(_BATCH_SIZE[device], _ZEROS)]
        sizes, percents = zip(*own, strict=True)
        pairs = itertools.product(batch_sizes or sizes, zeros or percents)
        for size, percent in pairs if batch_sizes or zeros else own:
            path = masks.get(percent) if network == "resnet50" else None
            cases.append(Case(network, size, percent, device, path, image_size, is_int8))
    return list(dict.fromkeys(cases))
