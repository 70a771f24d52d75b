"""Nothing else in the process can tell that sparsify ran."""

import builtins
import contextlib
import gc
import multiprocessing
import random
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import sparsify
from sparsify.support import private
from tests.cases import block, conv, image
from tests.helpers import assert_same, compile_checked, module_of, python_parts


@contextlib.contextmanager
def beside(work):
    stop = threading.Event()

    def loop():
        while not stop.is_set():
            work()
            time.sleep(0.0005)

    (thread := threading.Thread(target=loop)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def in_new_process(code, *arguments):
    command = [sys.executable, "-c", f"import sys, torch\n{code}", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, cwd=Path(__file__).parents[1]
    )
    assert done.returncode == 0, done.stderr


def draw():
    return random.getrandbits(64), int(np.random.randint(2**62)), int(torch.randint(2**62, ()))


def test_other_threads_draw_no_number_twice_and_see_nothing_patched():
    def shared():
        return len, max, isinstance, print, builtins.range, torch.zeros, torch.Tensor.view

    drawn, seen = [], set()
    with beside(lambda: (drawn.extend(draw()), seen.add(shared()))):
        fast = compile_checked(block().eval(), image(), cache=False)
    assert len(set(drawn)) == len(drawn) > 3 and seen == {shared()} and not python_parts(fast)


@pytest.mark.parametrize("noise", [lambda x: 0, torch.randn_like])
def test_the_generators_are_where_they_were(noise, device):
    def draws_after(work):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(1)
        work()
        return draw(), torch.rand((), device=device).item()

    model = module_of(lambda self, x: self.body(x) + noise(x), body=block()).to(device)
    x = image().to(device)
    assert draws_after(lambda: sparsify.compile(model, x, kernels=["csr"])) == draws_after(list)


def test_pythons_and_numpys_generators_are_rewound_while_no_other_thread_runs():
    in_new_process(
        """import random, numpy, sparsify
from tests.helpers import module_of
def forward(self, x):
    return self.body(x) + random.random() + numpy.random.rand()
model = module_of(forward, body=torch.nn.Conv2d(4, 4, 1))
random.seed(1), numpy.random.seed(1)
sparsify.compile(model, torch.ones(1, 4, 4, 4))
assert random.random() == random.Random(1).random()
assert numpy.random.rand() == numpy.random.RandomState(1).rand()"""
    )


def test_another_threads_writes_to_the_source_stay():
    model, steps = nn.Sequential(conv(), conv()).eval().requires_grad_(False), []
    model[0].bias.zero_()
    with beside(lambda: steps.append(model[0].bias.add_(1))):
        sparsify.compile(model, image())
    assert model[0].bias[0] == len(steps)


def test_a_pruned_model_may_be_served_while_it_compiles():
    model, x = sparsify.prune(nn.Sequential(conv(), conv()), 0.9).eval(), image()
    with beside(lambda: model(x)):
        fast = compile_checked(model, x)
    assert_same(fast(x), model(x).detach())


def test_hooks_see_only_the_examples_values():
    model, x, seen = nn.Sequential(block(), conv()).eval(), image(), []
    model[1].register_forward_hook(lambda _, args, out: seen.append(args[0].clone()))
    sparsify.compile(model, x, batch_sizes=[2])
    assert seen
    for value in seen:
        torch.testing.assert_close(value, model[0](x), atol=1e-4, rtol=1e-4)


def test_a_collection_during_a_trace_is_not_the_models_doing():
    def forward(self, x):
        gc.collect(0)
        return self.body(x)

    gc.callbacks.append(callback := lambda *_: time.time())
    try:
        causes = python_parts(sparsify.compile(module_of(forward, body=block()), image()))
    finally:
        gc.callbacks.remove(callback)
    assert not causes


def test_a_model_is_freed():
    alive = weakref.ref(compile_checked(block().eval(), image())._root)
    gc.collect()
    gc.collect()
    assert alive() is None


def answer(model, x):
    with torch.no_grad():
        return model(x).cpu().numpy()


def test_a_model_can_be_sent_to_a_spawned_worker(device):
    model, x = nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU()).eval().to(device), image().to(device)
    fast = compile_checked(model, x, kernels=["csr"])
    with multiprocessing.get_context("spawn").Pool(1) as worker:
        result = worker.apply_async(answer, (fast, x)).get(120)
    assert_same(torch.from_numpy(result), torch.from_numpy(answer(model, x)), 5e-3)


def test_a_child_forked_after_loading_answers(tmp_path):
    x = torch.randn(1, 32, 56, 56)
    sparsify.save(compile_checked(block().eval(), x, kernels=["csr"]), tmp_path / "model")
    in_new_process(
        """import os, signal, sparsify
torch.set_num_threads(2)
model = sparsify.load(sys.argv[1], device="cpu")
if not (child := os.fork()):
    signal.alarm(20)
    model(torch.randn(1, 32, 56, 56))
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0""",
        tmp_path / "model",
    )


def test_the_first_compile_leaves_torch_as_it_was_and_spares_cudnn():
    in_new_process(
        """import gc, weakref, sparsify
torch.backends.cudnn.version = torch.backends.cudnn._init = None
model = torch.nn.Conv2d(8, 32, 1, stride=2, padding=1, dilation=2).eval()  # oneDNN crashed on it
alive = weakref.ref(sparsify.compile(model, torch.randn(2, 8, 5, 1), cache=False))
gc.collect(), gc.collect()
assert alive() is None and not torch.cuda.is_initialized()
assert torch.overrides.is_tensor_method_or_property(torch.Tensor.view)
assert torch.zeros in torch.overrides.get_ignored_functions()"""
    )


def test_every_private_name_exists_and_none_is_needed_to_import():
    for name, path in private.NAMES.items():
        if torch.version.cuda or "_cuda_" not in path:
            assert getattr(private, name) is not None
    in_new_process(
        """import pkgutil, pytest
def missing(name):
    raise AttributeError(name)
pkgutil.resolve_name = missing
import sparsify
with pytest.raises(sparsify.SparsifyError, match="torch._lazy_clone"):
    sparsify.support.private.lazy_clone"""
    )
