import torch
from torch import nn

import sparsify
from sparsify.structure import flatten, map_tensors


def on(device, value):
    return map_tensors(value, lambda tensor: tensor.to(device))


def assert_same(actual, expected, tolerance=2e-4):
    """Structure, dtypes, strides and values; written apart from the product's own comparison."""
    (structure, tensors), (wanted, references) = (
        flatten(value, strict=False) for value in (actual, expected)
    )
    assert structure == wanted
    for tensor, reference in zip(tensors, references, strict=True):
        finite = reference[reference.isfinite()].float()
        scale = max(1e-3, finite.square().mean().sqrt().item()) if finite.numel() else 1.0
        torch.testing.assert_close(
            tensor, reference, atol=tolerance * scale, rtol=tolerance, equal_nan=True
        )
        long_dims = [dim for dim, size in enumerate(tensor.shape) if size > 1 and tensor.numel()]
        assert [tensor.stride(d) for d in long_dims] == [reference.stride(d) for d in long_dims]


def compile_checked(model, example, **options):
    """Compiles, and fails if the last check had to hand the work back to the source model."""
    fast = sparsify.compile(model, example, **options)
    assert all(time.compiled_microseconds for time in sparsify.report(fast).model_times)
    return fast


def module_of(forward, **attributes):
    """An eval-mode module with this forward, for models too small to deserve a class."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model.eval()


def python_parts(fast):
    return {part.name: part.cause for part in sparsify.report(fast).python_parts}


def layer_named(fast, name):
    return next(layer for layer in sparsify.report(fast).layers if layer.name == name)
