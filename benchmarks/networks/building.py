"""Builds and prunes a network by its name."""

import inspect
import warnings

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.models import apply_masks, prunable, settle_norms
from benchmarks.networks.cases import Case
from benchmarks.unet import UNet

_NEGLIGIBLE = 1e-4
_DATA_BATCHES, _SAMPLES_AT_ONCE = 4, 4


def build(case: Case) -> tuple[nn.Module, Tensor]:
    """The model and its input, which are the same on every call."""
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        model, side = _network(case.network)
    side = case.image_size or side
    for name, parameter in model.named_parameters():
        # Layer scales and some heads start at zero, which would hide all before them from a check.
        if "bias" not in name and parameter.abs().max() < _NEGLIGIBLE:
            nn.init.normal_(parameter, std=0.1)
    if case.masks is not None:
        apply_masks(model, case.masks)
    else:
        _prune_by_magnitude(model, case.zeros / 100)
    model, x = settle_norms(model, side), torch.randn(case.batch_size, 3, side, side)
    if case.device == "cuda":
        return tuple(v.half().to("cuda", memory_format=torch.channels_last) for v in (model, x))
    return model, x


def calibration_data(x: Tensor) -> list[Tensor]:
    """Other samples like those of the input, and the same ones for every side."""
    generator, shape = torch.Generator().manual_seed(1), (_SAMPLES_AT_ONCE, *x.shape[1:])
    return [torch.randn(shape, generator=generator).to(x.dtype) for _ in range(_DATA_BATCHES)]


def _network(name: str) -> tuple[nn.Module, int]:
    """With the side of its images."""
    if name.startswith("yolo"):
        from ultralytics.nn.tasks import DetectionModel

        return DetectionModel(f"{name}.yaml", verbose=False), 640
    if name == "unet":
        from segmentation_models_pytorch import Unet

        return Unet("resnet34", encoder_weights=None, classes=4), 256
    if name == "unet_2015":
        return UNet(), 224
    if name in torchvision.models.list_models():
        make = torchvision.models.get_model_builder(name)
        has_backbone = "weights_backbone" in inspect.signature(make).parameters
        model = make(weights_backbone=None) if has_backbone else make()
        return model, 299 if name == "inception_v3" else 224
    import timm

    if not timm.is_model(own := name.removeprefix("timm/")):
        raise ValueError(f"neither torchvision nor timm has a network called {name!r}")
    model = timm.create_model(own)
    return model, model.pretrained_cfg["input_size"][-1]


def _prune_by_magnitude(model: nn.Module, sparsity: float) -> None:
    """Each layer but the stem, depthwise ones and frozen ones."""
    for layer in list(prunable(model).values())[1:]:
        weight, count = layer.weight.data, int(sparsity * layer.weight.numel())
        is_depthwise = getattr(layer, "groups", 1) > 1 and weight.shape[1] == 1
        if count and layer.weight.requires_grad and not is_depthwise:
            weight *= weight.abs() > weight.abs().flatten().kthvalue(count).values
