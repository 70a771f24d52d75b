import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch import nn

import sparsify
from sparsify.calibration import whole_model
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.support.structure import flatten, map_tensors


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
    """Compiles, and fails if the source model took over or a forced kernel was passed over."""
    times = whole_model._times

    def as_if_faster(*args):  # a tiny model's race is decided by noise
        return sorted(times(*args), reverse=True)

    with mock.patch.object(whole_model, "_times", as_if_faster):
        fast = sparsify.compile(model, example, **options)
    report = sparsify.report(fast)
    assert all(time.compiled_microseconds and not time.note for time in report.model_times)
    assert not any(fast._root.prefers_source.values())
    forced = options.get("kernels")
    forced = {forced} if isinstance(forced, str) else set(forced or ())
    for layer in report.layers if forced - {"no_sparse"} else ():
        if any(trial.kernel in forced and trial.microseconds for trial in layer.trials):
            assert layer.kernel in forced
    return fast


@contextlib.contextmanager
def only_kernels():
    """Inside, neither the source model nor torch's own operations may answer for a layer."""
    with (
        mock.patch.object(FusedLayer, "_plain") as plain,
        mock.patch.object(TracedPart, "_run_source") as source,
        mock.patch.object(TracedPart, "_run_preferred_source") as preferred,
    ):
        yield
    assert not (plain.called or source.called or preferred.called)


def compiled_layers(fast):
    return [layer for part in fast._root.parts for _, layer in part.layers()]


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


def compiled_layer(fast, name):
    """The layer in the graph. `fast.get_submodule(name)` is the source's."""
    return next(layer for layer in compiled_layers(fast) if layer.name == name)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()
