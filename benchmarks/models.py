"""Pruned models with random weights: they give true timings, not true accuracy."""

from pathlib import Path

import numpy as np
import torch
import torchvision
from torch import nn


def prunable(model: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    return {n: m for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)}


def random_model(name: str, device: str = "cpu", **options: int) -> nn.Module:
    torch.manual_seed(0)
    with torch.device(device):
        return torchvision.models.get_model(name, **options).eval()


def apply_masks(model: nn.Module, path: Path) -> None:
    """`path` is an .npz with one `NAME.bits` array of packed bits for each pruned layer."""
    masks = np.load(path)
    for name, layer in prunable(model).items():
        if f"{name}.bits" in masks:
            bits = np.unpackbits(masks[f"{name}.bits"])[: layer.weight.numel()]
            layer.weight.data *= torch.from_numpy(bits).view_as(layer.weight)


def prune_at_random(model: nn.Module, sparsity: float) -> None:
    generator = torch.Generator().manual_seed(0)
    for layer in prunable(model).values():
        layer.weight.data *= torch.rand(layer.weight.shape, generator=generator) >= sparsity


def settle_norms(model: nn.Module, side: int = 128) -> nn.Module:
    """Keeps activations near unit scale, as in a trained model: zeros would run faster."""
    norms = {n: m for n, m in model.eval().named_modules() if isinstance(m, nn.BatchNorm2d)}
    for name, norm in norms.items():
        norm.train().momentum = 1.0
        if norm.affine:
            nn.init.constant_(norm.weight, 0.2 if name.endswith("bn3") else 1.0)
            nn.init.normal_(norm.bias, std=0.1)
    if norms:
        with torch.no_grad():
            model(torch.randn(4, 3, side, side).to(next(model.parameters())))
    return model.eval()


def pruned_resnet50(masks: Path | None, sparsity: float = 0.9) -> nn.Module:
    model = random_model("resnet50")
    if masks is None:
        prune_at_random(model, sparsity)
    else:
        apply_masks(model, masks)
    return settle_norms(model)


def half_dead_resnet50() -> nn.Module:
    """Half the filters of each block's first two layers are zero; the norms' shifts remain."""
    model = random_model("resnet50")
    for name, layer in prunable(model).items():
        if name.endswith((".conv1", ".conv2")):
            layer.weight.data[torch.randperm(len(layer.weight))[::2]] = 0
    return settle_norms(model)


def narrow_resnet50() -> nn.Module:
    return settle_norms(random_model("resnet50", width_per_group=32))


def percent_zero(path: Path) -> int:
    masks = np.load(path)
    bits = np.concatenate([masks[name] for name in masks.files if name.endswith(".bits")])
    return round(100 * (1 - np.unpackbits(bits).mean()))
