"""Real architectures, with random weights and nothing downloaded."""

import functools
import itertools

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import prune


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64)):
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList(self.double(a, b) for a, b in [(3, widths[0]), *pairs])
        self.grow = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairs[::-1])
        self.up = nn.ModuleList(self.double(2 * a, a) for a, _ in pairs[::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def double(cin, cout):
        def unit(channels):
            return nn.Conv2d(channels, cout, 3, padding=1), nn.BatchNorm2d(cout), nn.ReLU(True)

        return nn.Sequential(*unit(cin), *unit(cout))

    def forward(self, x):
        skips = []
        for stage in self.down:
            x = stage(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, stage, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = grow(x)
            rows, columns = skip.shape[2] - x.shape[2], skip.shape[3] - x.shape[3]
            x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
            x = stage(torch.cat([skip, x], 1))
        return self.head(x)


def from_timm(name):
    import timm

    return timm.create_model(name)


def microsoft_resnet_50():
    import transformers

    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))


def facebook_detr_resnet_50():
    import transformers

    return transformers.DetrForObjectDetection(transformers.DetrConfig(num_labels=91))


def vision(name, **options):
    return functools.partial(torchvision.models.get_model, name, **options)


DETECTOR = {"weights_backbone": None, "num_classes": 3, "min_size": 96, "max_size": 160}
CLASSIFIERS = (
    *("resnet50", "mobilenet_v3_small", "efficientnet_b0", "densenet121"),
    *("shufflenet_v2_x1_0", "convnext_tiny"),
)
TIMM = ("tf_efficientnet_b0", "eca_nfnet_l0", "regnety_002", "repvgg_a0", "mobilevit_xxs")
MODELS = {
    **{name: vision(name) for name in CLASSIFIERS},
    "deeplabv3": vision("deeplabv3_resnet50", weights_backbone=None),
    "fasterrcnn": vision("fasterrcnn_resnet50_fpn", rpn_post_nms_top_n_test=20, **DETECTOR),
    "retinanet": vision(
        "retinanet_resnet50_fpn", score_thresh=0.0, detections_per_img=10, **DETECTOR
    ),
    **{name: functools.partial(from_timm, name) for name in TIMM},
    "microsoft/resnet-50": microsoft_resnet_50,
    "facebook/detr-resnet-50": facebook_detr_resnet_50,
    "unet": UNet,
}
DETECTORS = ("fasterrcnn", "retinanet")
BRANCHING = ("mobilevit_xxs",)  # on whether a size is even
QUICK = ("mobilenet_v3_small", "tf_efficientnet_b0", "unet")


def make_input(name, batch, height, width, device):
    images = torch.rand(batch, 3, height, width, device=device)
    return list(images) if name in DETECTORS else images


def build_pruned(name, device):
    """With hooks attached, and with norms that keep every branch's signal alive."""
    model = MODELS[name]().to(device).eval()
    for path, parameter in model.named_parameters():
        is_gain = path.endswith(("layer_scale", "gain", "bn.weight")) or not parameter.any()
        if is_gain and not path.endswith("bias"):
            parameter.data.uniform_(0.1, 0.3)
    for layer in model.modules():
        if name == "retinanet" and isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight)  # or all its scores would be the same
        if isinstance(layer, nn.Conv2d | nn.Linear):
            prune.random_unstructured(layer, "weight", 0.7)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.training, norm.momentum = True, 1.0
    with torch.no_grad():
        model(make_input(name, 4, 64, 64, device))
    for norm in norms:
        norm.running_var.add_(0.5 * norm.running_var.mean())
    return model.eval()
