"""The sparse kernels with ResNet-50's own masks, from the files that `--masks` names."""

import functools

import pytest
import torch

from benchmarks.models import prunable, pruned_resnet50
from tests.kernels import ampere_cases, int8_cases
from tests.kernels.harness import HAS_GPU
from tests.kernels.hopper_cases import same
from tests.kernels.int8_cases import UNSIGNED
from tests.kernels.test_chain import SPARSE, assert_bytes_exact, block, block_of_bytes

DEPTHS = {1: 3, 2: 4, 3: 6, 4: 3}
BLOCKS = [f"layer{stage}.{n}" for stage, depth in DEPTHS.items() for n in range(depth)]
in_each_precision = pytest.mark.parametrize("is_int8", [False, True], ids=["fp16", "int8"])


@functools.cache
def layers_of(masks):
    return prunable(pruned_resnet50(masks))


def geometry_of(layer):
    return same(layer.in_channels, layer.out_channels, layer.stride[0], taps=layer.kernel_size[0])


def size_before(layer, name):
    """The emulators take seconds for a few pixels."""
    side = 112 >> int(name[len("layer")]) if HAS_GPU else 3
    return 2 if HAS_GPU else 1, side * layer.stride[0], side * layer.stride[1]


def with_masks(case, layers):
    for (weight, _), layer in zip(case.constants.weights, layers, strict=True):
        if weight.is_floating_point():
            weight.copy_(torch.randint(0, 2, weight.shape) * 2 - 1)
        else:
            weight.copy_(int8_cases.draw(weight.shape, torch.int8, weight.device))
        weight *= (layer.weight != 0).to(weight.device)
    return case


@in_each_precision
@pytest.mark.parametrize("name", BLOCKS)
def test_each_layer_is_exact_on_sm_80(masks, name, is_int8):
    conv1, conv2, conv3, shortcut = (
        layers_of(masks).get(f"{name}.{part}")
        for part in ("conv1", "conv2", "conv3", "downsample.0")
    )
    forms = (UNSIGNED if is_int8 else torch.float16,) * 3
    last = [conv3, shortcut] if shortcut else [conv3]
    options = {"channels": shortcut.in_channels, "stride": shortcut.stride} if shortcut else {}
    for layers in ([conv1], [conv2], last):
        form = "alone" if layers is not last else "shortcut" if shortcut else "residual"
        shape = geometry_of(layers[0]), size_before(layers[0], name)
        case = with_masks(ampere_cases.Case(*shape, "crowded", form, forms, **options), layers)
        tiles = case.configs()
        case.assert_exact(tiles[BLOCKS.index(name) % len(tiles)])


@in_each_precision
@pytest.mark.parametrize("name", [name for name in BLOCKS if name < "layer3.5"])
def test_each_back_to_back_stack_is_exact(masks, name, is_int8):
    """Later blocks, and stage 3's heads, have more filters than stay on chip."""
    layers = layers_of(masks)
    head = layers[f"{name}.conv2"] if name < "layer3" else None
    body, tail = layers[f"{name}.conv3"], layers[f"{BLOCKS[BLOCKS.index(name) + 1]}.conv1"]
    first = geometry_of(head) if head else body.in_channels
    shape = first, size_before(head or body, name), body.out_channels, tail.out_channels, True
    case = (block_of_bytes if is_int8 else block)(*shape, density=0.1)
    case = with_masks(case, [layer for layer in (head, body, tail) if layer])
    for tile in case.configs(SPARSE):
        if is_int8:
            assert_bytes_exact(case, SPARSE, tile)
        else:
            case.assert_exact(SPARSE, tile, case.inputs())
