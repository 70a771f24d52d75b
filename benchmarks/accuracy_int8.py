"""How near a trained model stays to itself in 8 bits, beside ONNX Runtime's `quantize_static`."""

import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import sparsify
from benchmarks.exporting import quantised, to_onnx
from benchmarks.timing import print_header, print_row
from sparsify.cli.images import Images, image_files, timm_preprocessing
from sparsify.kernels import KERNEL_NAMES

Model = Callable[[Tensor], Tensor]


@torch.no_grad()
def main(folder: Path, names: Sequence[str], device: str) -> bool:
    """Calibrates on one half of the images and judges on the other, both ways round."""
    import timm

    files, is_level = image_files(folder), True
    print_header(["Model", "Quantised by", "KL", "Each half", "Same class", "8-bit layers"])
    for name in names:
        model = timm.create_model(name, pretrained=True).eval()
        halves = [torch.cat(list(Images(files[i::2], timm_preprocessing(model)))) for i in (0, 1)]
        expected = [_predictions(model, half) for half in halves]
        divergences = []
        for title, quantise in (("ONNX Runtime", _by_onnx_runtime), ("sparsify", _by_sparsify)):
            figures = []
            for seen, unseen, wanted in zip(halves, halves[::-1], expected[::-1], strict=True):
                run, layers = quantise(model, seen, device)
                found = _predictions(run, unseen)
                divergence = (wanted.exp() * (wanted - found)).sum(1).mean()
                is_same = found.argmax(1) == wanted.argmax(1)
                figures.append((float(divergence), float(is_same.float().mean()), layers))
            each, agreements, counts = zip(*figures, strict=True)
            divergences.append(statistics.mean(each))
            print_row(
                [
                    *(name, title, f"{divergences[-1]:.4f}", ", ".join(f"{d:.4f}" for d in each)),
                    *(f"{statistics.mean(agreements):.1%}", ", ".join(dict.fromkeys(counts))),
                ]
            )
        is_level &= divergences[1] <= divergences[0]
    print(flush=True)
    return is_level


def _predictions(run: Model, images: Tensor) -> Tensor:
    return torch.cat([run(image).float().log_softmax(1) for image in images.split(1)])


def _by_sparsify(model: nn.Module, images: Tensor, device: str) -> tuple[Model, str]:
    """With the kernels named, so that no layer stays floating for its speed."""
    model, x = model.to(device), images[:1].to(device)
    fast = sparsify.compile(model, x, dtype=torch.int8, data=images, kernels=KERNEL_NAMES)
    model.cpu()
    report = sparsify.report(fast)
    if note := report.model_times[0].note:
        raise RuntimeError(f"the 8-bit model is not what would be judged: {note}")
    count = sum(layer.precision == "int8" for layer in report.layers)
    return lambda x: fast(x.to(device)).cpu(), f"{count} of {len(report.layers)}"


def _by_onnx_runtime(model: nn.Module, images: Tensor, device: str) -> tuple[Model, str]:
    """Always on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Without VNNI its default products saturate, which costs far more than its ranges do.
    options.add_session_config_entry("session.x64quantprecision", "1")
    with tempfile.TemporaryDirectory() as folder:
        path = quantised(to_onnx(model, images[:1], Path(folder, "model.onnx")), images.split(1))
        session = onnxruntime.InferenceSession(path, options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), "all"
