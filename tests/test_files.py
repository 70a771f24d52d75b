"""Writing a file changes nothing but its content, and holds nothing but the model."""

import os
import pickle
import signal
import stat
import subprocess
import sys
import threading

import pytest
import torch

import sparsify
from sparsify.storage import container
from tests.cases import block, image
from tests.helpers import assert_same, compile_checked, module_of

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable")
WRITERS = {
    "model.sparsify": sparsify.save,
    "model.pt2": sparsify.export,
    "report.json": lambda fast, path: sparsify.report(fast).save(path),
}


@pytest.fixture(scope="module")
def fast():
    return compile_checked(block().eval(), image(), kernels=["csr"])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_a_replaced_file_keeps_its_mode(fast, name, mode, tmp_path):
    path = tmp_path / name
    path.touch()
    path.chmod(mode)
    WRITERS[name](fast, path)
    assert stat.S_IMODE(path.stat().st_mode) == mode and path.stat().st_size
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.geteuid(), reason="only root may give a file away")
def test_a_replaced_file_keeps_its_owner(fast, tmp_path):
    (path := tmp_path / "model").touch()
    os.chown(path, 1234, 5678)
    sparsify.save(fast, path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_pipe_is_written_to_and_stays(fast, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = threading.Thread(target=lambda: (tmp_path / "copy").write_bytes(pipe.read_bytes()))
    reader.start()
    sparsify.save(fast, pipe)
    reader.join()
    assert pipe.is_fifo()
    assert_same(sparsify.load(tmp_path / "copy")(x := image()), fast(x))


@pytest.mark.skipif(sys.platform != "linux", reason="others have no nameless files")
def test_a_kill_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / "model").write_bytes(b"old")
    script = """import os, pathlib, sys, sparsify.support.files
os.fsync = lambda _: os.kill(os.getpid(), 9)
sparsify.support.files.write_atomically(pathlib.Path(sys.argv[1]), b"new")"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: b"old"}


def test_a_file_holds_none_of_the_examples_values(tmp_path):
    model = module_of(lambda s, x, who, dose: s.body(x) + who.float().mean() * dose, body=block())
    example = image(), torch.tensor([987654321, 987654322]), torch.tensor([0.4375])
    sparsify.save(compile_checked(model, example, kernels=["csr"]), tmp_path / "model")
    specs = container.read(tmp_path / "model")[0]["recipe"]["example"]["tensors"]
    assert [spec[-2:] for spec in specs] == [[-2, 2], [0, 1], [0, 1]]


@pytest.mark.parametrize("dtype", [torch.complex128, torch.uint16, torch.float8_e5m2], ids=str)
def test_a_constant_of_any_dtype_is_stored(dtype, tmp_path):
    table = (10 * torch.rand(32, 1, 1) * (torch.rand(32, 1, 1) < 0.5)).to(dtype)
    model = module_of(
        lambda s, x: s.body(x) * s.table.expand_as(x).to(x.dtype), body=block(), table=table
    )
    if dtype.is_complex:
        model = module_of(lambda s, x: (s.body(x) * s.table).abs(), body=block(), table=table * 1j)
    fast, x = compile_checked(model.requires_grad_(False), image(), kernels=["csr"]), image()
    sparsify.save(fast, tmp_path / "model")
    for twin in (sparsify.load(tmp_path / "model"), pickle.loads(pickle.dumps(fast))):
        assert_same(twin(x), model(x))


def test_export_refuses_the_name_of_another_format(fast, tmp_path):
    with pytest.raises(sparsify.SparsifyError, match=r"named like an ONNX model.*\.pt2"):
        sparsify.export(fast, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_keeps_the_newer_tf32_settings(fast, tmp_path):
    cudnn = torch.backends.cudnn
    cudnn.conv.fp32_precision = "ieee"
    try:
        sparsify.export(fast, tmp_path / "model.pt2")
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
        assert torch.backends.mkldnn.enabled
    finally:
        cudnn.allow_tf32 = True
