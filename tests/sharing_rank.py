"""One of test_sharing's two ranks. It plays each scene, and prints what it saw as JSON."""

import contextlib
import json
import os
import sys
import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

import sparsify
from sparsify.calibration import measuring, sharing, whole_model

device = sys.argv[1]
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
sharing._BEAT_SECONDS = 0.05
seen, scene, measure = {}, {}, measuring.Measurer._measure


def counted(measurer, subject, *rest):
    scene["layers"] += not subject.unfused
    store.set(f"measuring {scene['name']}", "")
    scene.pop("interruption", lambda: None)()
    measure(measurer, subject, *rest)


def rigged_times(*_):
    scene["timings"] += 1
    return scene["times"]


measuring.Measurer._measure, whole_model._times = counted, rigged_times


def model_of(width):
    torch.manual_seed(0)
    layers = nn.Conv2d(8, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 8, 1)
    return sparsify.prune(nn.Sequential(*layers), 0.8).to(device).eval()


def play(name, model, old=None, after_rank=None, times=(2.0, 1.0), **interruption):
    scene.update(name=name, layers=0, timings=0, times=list(times), **interruption)
    if after_rank not in (None, rank):
        store.wait([f"measuring {name}"])
    x = torch.randn(1 + rank, 8, 6, 6, device=device)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", sparsify.SparsifyWarning)
        if old is None:
            fast = sparsify.compile(model, x, batch_sizes=[2], cache=False)
        else:
            fast = sparsify.refit(old, model)
    source = getattr(model, "module", model)
    torch.testing.assert_close(fast(x), source(x), atol=1e-2, rtol=1e-2)
    seen[name] = {
        "layers": scene["layers"],
        "timings": scene["timings"],
        "report": sparsify.report(fast).to_dict(),
        "prefers_source": any(fast._root.prefers_source.values()),
        "warnings": [str(w.message) for w in warned if w.category is sparsify.SparsifyWarning],
    }
    return fast


def die():
    print(json.dumps(seen), flush=True)
    os._exit(0)


def fail():
    raise MemoryError


model = model_of(8)
fast = play("together", model)
# NCCL refuses any collective between two ranks on one GPU.
trained = model if device == "cuda" else nn.parallel.DistributedDataParallel(model).eval()
sparsify.prune(model[3], 0.9)
model[1].running_var *= 2 + rank  # as DDP leaves them
play("refit", trained, fast)
if device == "cuda":
    store.set(f"done {rank}", "")
    if rank == 0:  # it serves the store
        store.wait(["done 1"])
    die()

play("source", model_of(9), after_rank=1, times=(1.0, 2.0) if rank == 1 else (2.0, 1.0))
play("different", model_of(10 + rank))
if rank == 1:
    play("alone", model_of(12))

dist.barrier()
with contextlib.suppress(MemoryError):
    play("fails", model_of(13), after_rank=0, **({"interruption": fail} if rank == 0 else {}))

dist.barrier()
sharing._LONGEST_SILENCE = 3.0
slow = {"interruption": lambda: time.sleep(4)} if rank == 0 else {}
play("slow", model_of(14), after_rank=0, **slow)


def until_overtaken():
    while not store.check(["overtaken"]):
        time.sleep(0.05)


dist.barrier()
if rank == 0:
    play("stuck", model_of(15), times=(1.0, 2.0), interruption=until_overtaken)
else:
    store.wait(["measuring stuck"])
    patience = store.timeout
    store.set_timeout(timedelta(seconds=1))
    play("stuck", model_of(15))
    store.set_timeout(patience)
    store.set("overtaken", "")


dist.barrier()
sharing._LONGEST_SILENCE = 0.5
play("dies", model_of(16), after_rank=1, **({"interruption": die} if rank == 1 else {}))
die()
