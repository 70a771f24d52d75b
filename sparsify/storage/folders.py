"""`GraphModule.to_folder`. fx's own would write the bare graph, and paths and names as code."""

import io
import keyword
import os

import torch

from sparsify.errors import SparsifyError
from sparsify.runtime.stand_in import StandIn
from sparsify.support.files import user_path, write_for_user

_MODULE = '''"""A model compiled by sparsify. Its graph and weights are in compiled.pt."""

import pathlib as _pathlib

import torch as _torch


class {name}(_torch.nn.Module):
    def __init__(self, device=None):
        _torch.nn.Module.__init__(self)
        path = _pathlib.Path(__file__).with_name("compiled.pt")
        self.compiled = _torch.load(path, map_location=device, weights_only=False)
        self.eval()

    def forward(self, /, *args, **kwargs):
        return self.compiled(*args, **kwargs)


# For reading only, this is the graph that runs:
{graph}
'''


def write_folder(fast: StandIn, folder: str | os.PathLike[str], module_name: str) -> None:
    target = user_path(folder)
    is_name = isinstance(module_name, str) and module_name.isidentifier()
    if not is_name or keyword.iskeyword(module_name) or module_name in ("_pathlib", "_torch"):
        raise SparsifyError(f"module_name must be a name for a Python class, got {module_name!r}")
    torch.save(fast, pickled := io.BytesIO())
    try:
        target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SparsifyError(
            f"cannot make the folder {target}: {error.strerror}; choose a writable place"
        ) from error
    graph = "\n".join(f"# {line}".rstrip() for line in fast.code.strip().splitlines())
    write_for_user(target / "compiled.pt", pickled.getvalue())
    write_for_user(target / "module.py", _MODULE.format(name=module_name, graph=graph).encode())
    write_for_user(target / "__init__.py", f"from .module import {module_name}\n".encode())
