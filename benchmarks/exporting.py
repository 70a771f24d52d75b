"""The ONNX files that the peers run."""

from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn


def to_onnx(model: nn.Module, x: Tensor, path: Path) -> Path:
    torch.onnx.export(model, (x,), path, input_names=["x"], external_data=False, verbose=False)
    return path


def quantised(path: Path, batches: Iterable[Tensor]) -> Path:
    """By ONNX Runtime's `quantize_static`: weights for each channel, and uint8 activations."""
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    feeds, result = ({"x": batch.numpy()} for batch in batches), path.with_suffix(".int8.onnx")
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quant_pre_process(path, result, skip_symbolic_shape=True)
    quantize_static(result, result, reader, per_channel=True, activation_type=QuantType.QUInt8)
    return result
