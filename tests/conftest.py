import contextlib
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from sparsify.calibration import timer
from sparsify.ir.hardware import held_to
from sparsify.support.files import default_cache
from tests import interpreter

if not torch.cuda.is_available():
    interpreter.turn_on()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # shrinking takes minutes in the interpreter
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--capability", type=int, help="hold a newer GPU to this card, such as 80")
    parser.addoption("--masks", type=Path, action="append", default=[], help="ResNet-50's, as .npz")


def pytest_generate_tests(metafunc):
    if "masks" in metafunc.fixturenames:
        metafunc.parametrize("masks", metafunc.config.getoption("--masks"), ids=str)


def pytest_configure(config):
    """A cache of its own, before collecting builds the engine that child processes need too."""
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    cubins = Path(folder.name, "sparsify", "cubins")
    cubins.parent.mkdir()
    if "PYTEST_XDIST_WORKER" in os.environ:  # each GPU kernel is built once, for all of them
        cubins.symlink_to(default_cache() / "cubins")
    else:
        cubins.mkdir()
    os.environ["XDG_CACHE_HOME"] = folder.name
    config.add_cleanup(folder.cleanup)
    stack = contextlib.ExitStack()
    stack.enter_context(held_to(config.getoption("--capability")))
    config.add_cleanup(stack.close)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def brief_timing():
    """Tests need a time for each candidate, but no precise one."""
    interleaved = timer.Timer.interleaved

    def briefly(self, samplers, rounds=3, seconds=0.0):
        return interleaved(self, samplers, min(rounds, 3), seconds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timer.Timer, "interleaved", briefly)
        patch.setattr(timer.Timer, "warm_up", lambda self: None)
        patch.setattr(timer, "_MOST_REPEATS", 4 if torch.cuda.is_available() else 1)
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def strict_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
