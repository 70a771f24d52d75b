"""Builds the model that a command names."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from sparsify.capture.copying import baked_copy
from sparsify.cli import options
from sparsify.cli.checkpoints import load_checkpoint
from sparsify.cli.images import Preprocessing, timm_preprocessing, torchvision_preprocessing
from sparsify.cli.output import say
from sparsify.errors import SparsifyError, one_line
from sparsify.options import check_weights
from sparsify.pruning import prune

_LIBRARIES = ("torchvision", "timm")


@dataclass(frozen=True)
class ModelRequest:
    name: str
    arguments: dict[str, Any]
    weights: Path | None
    weights_key: str | None
    pruning: dict[str, Any] | None

    @staticmethod
    def of(
        name: str,
        arguments: list[str] | None,
        weights: Path | None,
        weights_key: str | None,
        pruning: tuple[str | None, str | None, str | None],
        skip: list[str] | None,
        speedup: float | None = None,
    ) -> "ModelRequest":
        origin, _, factory = name.rpartition(":")
        if not (origin and factory):
            hint = "; a checkpoint goes after --weights" if Path(name).is_file() else ""
            hint = "" if name.endswith(".py") else hint
            raise options.misused("MODEL", f"expected {options.MODEL_FORMS}, got {name!r}{hint}")
        if weights_key and not weights:
            raise options.misused("--weights-key", "it needs --weights")
        if speedup is not None and any(pruning):
            raise options.misused("--speedup", "it takes the place of --prune and --pattern")
        wanted = options.pruning(*pruning, "--prune") if speedup is None else {"speedup": speedup}
        if skip and wanted is None:
            raise options.misused("--skip", "it needs --prune")
        if skip:
            wanted["skip"] = options.names(",".join(skip))
        return ModelRequest(name, options.keywords(arguments), weights, weights_key, wanted)

    @property
    def files(self) -> list[Path | None]:
        return [self.weights, Path(self.name.rpartition(":")[0])]

    def build(self, device: torch.device) -> tuple[nn.Module, nn.Module | None]:
        """The model, and if it is pruned here, a copy from before."""
        model, dense = self.load(), None
        if self.pruning is not None:
            dense = baked_copy(model).to(device)
            prune(model, **self.pruning)  # on the CPU, so that every device gets the same masks
        return model.to(device), dense

    def load(self) -> nn.Module:
        model = self._construct()
        is_pretrained = self.arguments.get("weights") or self.arguments.get("pretrained")
        if self.weights is not None:
            load_checkpoint(model, self.weights.expanduser(), self.weights_key)
        elif self.name.partition(":")[0] in _LIBRARIES and not is_pretrained:
            say("note", f"{self.name} has random weights; pass --weights for your own")
        check_weights(model)
        return model.eval()

    def preprocessing(self, model: nn.Module) -> Preprocessing:
        library, _, name = self.name.partition(":")
        if library == "timm":
            return timm_preprocessing(model)
        if library == "torchvision":
            return torchvision_preprocessing(name, self.arguments.get("weights"))
        raise SparsifyError(
            f"only timm's and torchvision's models say how to read images, and {self.name} is "
            "neither; give --data a file of preprocessed tensors"
        )

    def __str__(self) -> str:
        weights = f" with {self.weights}" if self.weights else ""
        if self.pruning is None:
            return f"{self.name}{weights}"
        return (
            f"{self.name}{weights} as pruned to {self.pruning['amount']:.0%}, not the dense model"
        )

    def _construct(self) -> nn.Module:
        # Seeded, so that a later `verify` builds the random weights that `compile` had.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            model = _find(self.name)
            if callable(model) and not isinstance(model, nn.Module):
                with _users_code(f"calling {self.name}"):
                    model = model(**self.arguments)
            elif self.arguments and isinstance(model, nn.Module):
                raise SparsifyError(f"{self.name} is built already, so it takes no --arg")
        if not isinstance(model, nn.Module):
            raise SparsifyError(
                f"{self.name} gave a {type(model).__name__}; name a torch.nn.Module, or a class "
                "or function that returns one"
            )
        while isinstance(model, nn.DataParallel):
            model = model.module
        return model


def _find(name: str) -> Any:
    library, _, model = name.partition(":")
    if library in _LIBRARIES:
        return _from_library(library, model)
    origin, _, attribute = name.rpartition(":")
    found: Any = _run_file(Path(origin).expanduser()) if origin.endswith(".py") else _import(origin)
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise SparsifyError(f"{origin} has no {attribute!r}{_suggestion(part, dir(found))}")
        found = getattr(found, part)
    return found


def _from_library(library: str, name: str) -> Callable[..., nn.Module]:
    if importlib.util.find_spec(library) is None:
        raise SparsifyError(f"{library} is not installed; pip install {library}")
    with _users_code(f"importing {library}"):
        models = importlib.import_module(f"{library}.models")
    known = models.list_models()
    if ":" not in name and name.partition(".")[0] not in known:  # timm has NAME.TAG and hf-hub:NAME
        raise SparsifyError(f"{library} has no model {name!r}{_suggestion(name, known)}")
    return functools.partial(models.create_model if library == "timm" else models.get_model, name)


def _import(module: str) -> ModuleType:
    _search_in(Path.cwd())  # as `python -m` does
    with _users_code(f"importing {module}"):
        return importlib.import_module(module)


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise SparsifyError(f"there is no file {path}; check the path")
    path = path.resolve()
    _search_in(Path.cwd())
    parts, folder = [path.stem], path.parent
    while (folder / "__init__.py").is_file() and folder.name:  # its imports may be relative
        parts, folder = [folder.name, *parts], folder.parent
    _search_in(folder)
    _search_in(path.parent, is_last=len(parts) > 1)
    name = ".".join(parts)
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with _users_code(f"running {path.name}"):
            spec.loader.exec_module(module)
    except SparsifyError:
        del sys.modules[name]
        raise
    return module


def _search_in(folder: Path, is_last: bool = False) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(len(sys.path) if is_last else 0, str(folder))


@contextlib.contextmanager
def _users_code(doing: str) -> Iterator[None]:
    """A training script may parse its own command line, and must not see this one."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    except SystemExit as error:
        raise SparsifyError(
            f"{doing} made Python exit; put the script's own work under if __name__ == '__main__'"
        ) from error
    except Exception as error:
        fix = "; pass its arguments with --arg NAME=VALUE" if "required" in str(error) else ""
        raise SparsifyError(f"{doing} failed with {one_line(error)}{fix}") from error
    finally:
        sys.argv = arguments


def _suggestion(name: str, known: list[str]) -> str:
    close = get_close_matches(name, known)
    return f"; did you mean {' or '.join(close)}?" if close else "; check the name"
