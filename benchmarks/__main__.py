"""Prints the tables in docs/benchmarks.md."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import accuracy, accuracy_int8, chart, deployment, layers, sparsity, workloads
from benchmarks.models import percent_zero
from benchmarks.networks import table
from benchmarks.networks.cases import cases_for
from benchmarks.networks.measuring import Settings
from sparsify.ir.hardware import FEATURES, can_stand_in, held_to
from sparsify.ir.layer import Target, own_capability

TABLES = {
    "cuda": ("networks", "deployment", "workloads", "layers", "sparsity", "chart", "accuracy"),
    "cpu": ("networks", "deployment", "sparsity", "accuracy"),
}
_HELD_TABLES = ("layers", "sparsity")


def main() -> None:
    arguments = _parsed()
    with held_to(arguments.capability):
        _print_tables(arguments)


def _print_tables(arguments: argparse.Namespace) -> None:
    device = arguments.device
    masks = {percent_zero(path): path for path in arguments.masks}
    print(f"{Target.of(torch.device(device)).name}, torch {torch.__version__}")
    given = ", ".join(f"{percent}% from {path.name}" for percent, path in masks.items())
    print(f"ResNet-50's masks: {given or 'made up'}\n", flush=True)
    torch.manual_seed(0)
    batch_sizes = arguments.batch_sizes or ([1, 32] if device == "cuda" else [1, 16])
    runs = {
        "networks": lambda: _networks(arguments, masks),
        "deployment": lambda: deployment.main(masks.get(90), batch_sizes, device),
        "workloads": workloads.main,
        "layers": lambda: layers.main(masks),
        "sparsity": lambda: sparsity.main(masks, device),
        "chart": lambda: chart.main(arguments.chart),
        "accuracy": lambda: _accuracy(arguments),
    }
    if False in [runs[name]() for name in arguments.only]:
        sys.exit("A row failed, or a side's result was wrong.")


def _networks(arguments: argparse.Namespace, masks: dict[int, Path]) -> bool:
    chosen = arguments.networks, arguments.batch_sizes, arguments.zeros
    cases = cases_for(
        *chosen, arguments.device, masks, arguments.image_size, arguments.dtype == "int8"
    )
    if arguments.reports is not None:
        arguments.reports.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        flags = arguments.profile, arguments.reports
        return table.main(cases, Settings(Path(folder), torch.get_num_threads(), *flags))


def _accuracy(arguments: argparse.Namespace) -> None:
    if arguments.dtype:
        accuracy_int8.main(arguments.images, arguments.trained, arguments.device)
        return
    chosen = arguments.trained, arguments.methods, arguments.device, arguments.weights
    accuracy.main(arguments.images, *chosen, arguments.amount, arguments.skip)


def _parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=TABLES, help="by default, the GPU if there is one")
    parser.add_argument("--only", nargs="+", choices=TABLES["cuda"])
    parser.add_argument(
        "--masks",
        type=Path,
        nargs="+",
        default=[],
        help="ResNet-50's masks, an .npz for each sparsity; made-up ones stand in for the rest",
    )
    parser.add_argument("--batch-sizes", type=int, nargs="+", help="of networks and deployment")
    parser.add_argument("--dtype", choices=["int8"], help="for networks and accuracy")
    parser.add_argument(
        "--capability",
        type=int,
        choices=FEATURES,
        help="for layers and sparsity: hold a newer GPU to that card's instructions and memory",
    )
    parser.add_argument("--chart", type=Path, default=Path("patterns.svg"), help="where it goes")
    group = parser.add_argument_group("the table of networks")
    group.add_argument(
        "--networks",
        nargs="+",
        metavar="NAME",
        help="torchvision's or timm's names (timm/NAME where both have it), ultralytics' such as "
        "yolov8s, unet or unet_2015; 'main' and 'others' stand for the two default lists",
    )
    group.add_argument("--zeros", type=int, nargs="+", help="in percent; by default 90")
    group.add_argument("--image-size", type=int, help="by default, each network's own")
    group.add_argument("--profile", action="store_true", help="list each row's slowest kernels")
    group.add_argument("--reports", type=Path, help="a folder for each row's report")
    group = parser.add_argument_group("the table of accuracy")
    group.add_argument("--images", type=Path, help="a folder of them; without it, no such table")
    group.add_argument(
        "--trained", nargs="+", default=["resnet18.a1_in1k"], metavar="NAME", help="timm's names"
    )
    group.add_argument("--weights", type=Path, help="a checkpoint, in place of timm's download")
    group.add_argument(
        "--methods", nargs="+", choices=accuracy.METHODS, default=[*accuracy.METHODS]
    )
    group.add_argument("--amount", type=float, default=0.7, help="of the method unstructured")
    group.add_argument(
        "--skip", nargs="+", default=[], help="layers to leave dense, besides the first and last"
    )

    arguments = parser.parse_args()
    arguments.device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    usual = [name for name in TABLES[arguments.device] if name != "accuracy" or arguments.images]
    if arguments.dtype:
        usual = [name for name in usual if name in ("networks", "accuracy")]
    if arguments.capability:
        usual = list(_HELD_TABLES)
        if not set(arguments.only or ()) <= set(usual):
            parser.error("--capability is for the tables layers and sparsity")
        own = own_capability(torch.device(arguments.device)) if torch.cuda.is_available() else 0
        if not can_stand_in(own, arguments.capability):
            parser.error(f"nothing here runs the kernels of sm_{arguments.capability}")
    arguments.only = arguments.only or usual
    arguments.networks = arguments.networks or ["main", *([] if arguments.dtype else ["others"])]
    if "accuracy" in arguments.only and not (arguments.images and arguments.images.is_dir()):
        parser.error("accuracy needs --images, with a folder of images")
    if arguments.weights and (len(arguments.trained) > 1 or not arguments.weights.exists()):
        parser.error("--weights must be the checkpoint of the one model in --trained")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU; pass --device cpu")
    if missing := set(arguments.only) - set(TABLES[arguments.device]):
        parser.error(f"{min(missing)} needs a CUDA GPU")
    if absent := [path for path in arguments.masks if not path.is_file()]:
        parser.error(f"there is no file {absent[0]}")
    if not all(0 <= percent < 100 for percent in arguments.zeros or ()):
        parser.error("--zeros takes percentages from 0 to 99")
    if not 0 < arguments.amount < 1:
        parser.error("--amount takes a share between 0 and 1, such as 0.5")
    sizes = [*(arguments.batch_sizes or ()), arguments.image_size]
    if any(size is not None and size < 1 for size in sizes):
        parser.error("--batch-sizes and --image-size take positive numbers")
    return arguments


if __name__ == "__main__":
    main()
