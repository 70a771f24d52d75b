"""Checks that a really pruned SqueezeNet gives the same answers compiled, saved and loaded."""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image

import sparsify
from benchmarks.timing import print_table


def load_model(weights: Path) -> torch.nn.Module:
    model = torchvision.models.squeezenet1_0()
    model.classifier[1].padding = (1, 1)
    model.load_state_dict({name: torch.from_numpy(a) for name, a in np.load(weights).items()})
    return model.eval()


def load_images(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """As Caffe took them: a 227x227 centre crop, BGR, 0..255, less the mean."""
    with (folder / "labels.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    pixels = np.stack([np.asarray(Image.open(folder / row["file"]).convert("RGB")) for row in rows])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).flip(1).float()
    images = torchvision.transforms.functional.center_crop(images, [227, 227])
    labels = torch.tensor([int(row["class_index"]) for row in rows])
    return (images - torch.tensor([104.0, 117, 123]).view(3, 1, 1)).contiguous(), labels


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="a state dict for squeezenet1_0, as .npz")
    parser.add_argument("images", type=Path, help="a folder of images with labels.csv")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--kernels", nargs="+", default=["default", "csr"], help="each in turn")
    arguments = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False  # or the source itself would be the coarser one
    model = load_model(arguments.weights).to(arguments.device)
    images, labels = load_images(arguments.images)
    batches = images.to(arguments.device).split(8)
    expected = torch.cat([model(batch) for batch in batches]).cpu()
    print(f"The source gets {int((expected.argmax(1) == labels).sum())} of {len(labels)} right.\n")
    rows, agrees = [], True
    for kernel in arguments.kernels:
        fast = sparsify.compile(model, batches[0], kernels=None if kernel == "default" else kernel)
        with tempfile.TemporaryDirectory() as folder:
            sparsify.save(fast, f"{folder}/model")
            loaded = sparsify.load(f"{folder}/model")
        for name, side in (("compiled", fast), ("loaded", loaded)):
            actual = torch.cat([side(batch) for batch in batches]).cpu()
            same = int((actual.argmax(1) == expected.argmax(1)).sum())
            agrees &= same == len(labels)
            rows.append([kernel, name, str(same), f"{(actual - expected).abs().max():.1e}"])
    print_table(["Kernels", "Model", "Same answers", "Largest difference in a logit"], rows)
    sys.exit(not agrees)


if __name__ == "__main__":
    main()
