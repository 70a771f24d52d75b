"""Prints the tables in docs/benchmarks.md."""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks import chart, cpu, deployment, layers, resnet50, sparsity, unpruned
from benchmarks.models import percent_zero
from sparsify.ir.layer import Target

TABLES = {
    "cuda": (
        "resnet50",
        "deployment",
        "unpruned",
        "families",
        "workloads",
        "layers",
        "sparsity",
        "chart",
    ),
    "cpu": ("resnet50", "deployment", "sparsity"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=TABLES, help="by default, the GPU if there is one")
    parser.add_argument("--only", nargs="+", choices=TABLES["cuda"])
    parser.add_argument(
        "--masks",
        type=Path,
        nargs="+",
        default=[],
        help="ResNet-50's masks, an .npz for each sparsity; random ones stand in for the rest",
    )
    parser.add_argument("--batch-sizes", type=int, nargs="+", help="of the tables of ResNet-50")
    parser.add_argument(
        "--zeros", type=int, nargs="+", default=cpu.PERCENTS, help="in percent, of that on a CPU"
    )
    parser.add_argument("--chart", type=Path, default=Path("patterns.svg"), help="where it goes")
    arguments = parser.parse_args()
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    tables = arguments.only or TABLES[device]
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU; pass --device cpu")
    if missing := set(tables) - set(TABLES[device]):
        parser.error(f"{min(missing)} needs a CUDA GPU")
    if absent := [path for path in arguments.masks if not path.is_file()]:
        parser.error(f"there is no file {absent[0]}")
    masks = {percent_zero(path): path for path in arguments.masks}

    print(f"{Target.of(torch.device(device)).name}, torch {torch.__version__}")
    print(
        f"Masks: {', '.join(f'{p}% from {path.name}' for p, path in masks.items()) or 'random'}\n"
    )
    torch.manual_seed(0)
    batch_sizes = arguments.batch_sizes or ([1, 32, 256] if device == "cuda" else [1, 16])
    cache = tempfile.TemporaryDirectory()
    runs = {
        "resnet50": lambda: (
            resnet50.main(masks.get(90), batch_sizes)
            if device == "cuda"
            else cpu.main(masks, batch_sizes, cache.name, arguments.zeros)
        ),
        "deployment": lambda: deployment.main(masks.get(90), batch_sizes[:2], device),
        "unpruned": lambda: (
            resnet50.main(None, batch_sizes, sparsity=0),
            unpruned.main([unpruned.RESNET_IN_FP32]),
        ),
        "families": lambda: unpruned.main(unpruned.FAMILIES),
        "workloads": lambda: unpruned.main(unpruned.WORKLOADS),
        "layers": lambda: layers.main(masks),
        "sparsity": lambda: sparsity.main(masks, device),
        "chart": lambda: chart.main(arguments.chart),
    }
    with cache:
        for table in tables:
            runs[table]()


if __name__ == "__main__":
    main()
