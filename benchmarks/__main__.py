"""Prints the tables in docs/benchmarks.md."""

import argparse
from pathlib import Path

import torch

from benchmarks import csr_layers, resnet50

TABLES = ("resnet50", "csr")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
parser.add_argument("--masks", type=Path, help="ResNet-50's masks as .npz; by default, random 90%%")
parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 32, 256])
arguments = parser.parse_args()
if not torch.cuda.is_available():
    parser.error("these tables need a CUDA GPU")
if arguments.masks and not arguments.masks.is_file():
    parser.error(f"there is no file {arguments.masks}")

print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n", flush=True)
if "resnet50" in arguments.only:
    resnet50.main(arguments.masks, arguments.batch_sizes)
if "csr" in arguments.only:
    csr_layers.main(arguments.masks)
