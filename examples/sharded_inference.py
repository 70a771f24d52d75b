"""Shards a batch job over ranks. One rank for each kind of device calibrates for all of them.

torchrun --standalone --nproc-per-node 2 examples/sharded_inference.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import sparsify

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--samples", type=int, default=1001)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--cpu", action="store_true", help="leave the GPUs alone")
arguments = parser.parse_args()

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) and not arguments.cpu
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
if has_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if has_gpus else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # stands for every rank reading the same checkpoint and data set
model = nn.Sequential(
    *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, stride=2), nn.ReLU()),
    *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, 10)),
)
model = sparsify.prune(model, 0.9).to(device).eval()
images = torch.randn(arguments.samples, 3, 16, 16)

# Every rank names the same batch size, whatever its shard holds. A short last batch runs too.
fast = sparsify.compile(model, images[:1].to(device), batch_sizes=[arguments.batch_size])
shard = images.tensor_split(ranks)[rank]
with torch.inference_mode():
    scores = torch.cat([fast(part.to(device)).cpu() for part in shard.split(arguments.batch_size)])

# Objects, unlike tensors, may be gathered in different sizes.
gathered = [None] * ranks if rank == 0 else None
plan = [f"{layer.kernel} {layer.config}".strip() for layer in sparsify.report(fast).layers]
dist.gather_object((scores, plan), gathered)
if gathered is not None:
    for index, (own, choices) in enumerate(gathered):
        print(f"rank {index}: {len(own)} samples, with {choices}")
    with torch.inference_mode():
        expected = model(images.to(device)).cpu()
    error = (torch.cat([own for own, _ in gathered]) - expected).norm() / expected.norm()
    print(f"Relative difference from the source model: {error:.1e}")
dist.destroy_process_group()
