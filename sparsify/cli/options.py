"""The options that commands share, and how their text is read."""

import ast
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from sparsify.errors import SparsifyError, one_line
from sparsify.ir.hardware import FEATURES
from sparsify.ir.layer import DTYPE_NAMES, FLOATING_DTYPES
from sparsify.kernels import KERNEL_NAMES
from sparsify.pruning.patterns import PATTERNS

MODEL_FORMS = "torchvision:NAME, timm:NAME, package.module:factory or file.py:factory"
_DTYPES = {DTYPE_NAMES[dtype]: dtype for dtype in FLOATING_DTYPES}
COMPUTE_DTYPES = ("fp16", "bf16", "fp32")


def option(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Model = Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_FORMS}.", show_default=False)]
Inputs = Annotated[
    list[str] | None,
    option(
        "--input",
        "-i",
        metavar="SHAPE|FILE",
        help="One for each argument of the model: a shape such as 1x3x224x224 or 1x128:int64, "
        "or a .npy, .pt or .safetensors file. NAME=... passes it by keyword.",
    ),
]
Capability = Annotated[
    str | None,
    option(
        "--capability",
        metavar="SM",
        help=f"Answer for a card of that kind, here or not: {', '.join(map(str, FEATURES))}.",
    ),
]
Weights = Annotated[Path | None, option("--weights", "-w", metavar="FILE", help="A checkpoint.")]
WeightsKey = Annotated[
    str | None,
    option(
        "--weights-key", metavar="KEY", help="Which entry of the checkpoint, such as model_ema."
    ),
]
Arguments = Annotated[
    list[str] | None,
    option("--arg", metavar="NAME=VALUE", help="For the model's factory, such as num_classes=10."),
]
Prune = Annotated[
    str | None, option("--prune", metavar="SHARE", help="Prune each layer first: 0.9 or 90%.")
]
Pattern = Annotated[
    str | None,
    option("--pattern", metavar="NAME", help=f"Of the zeros: {', '.join(PATTERNS)}."),
]
Block = Annotated[
    str | None, option("--block", metavar="SIZE", help="Of a block, as 64x64, or a vector, as 64.")
]
Skip = Annotated[
    list[str] | None,
    option("--skip", metavar="A,B", help="Modules to leave dense: names, or patterns as 'head.*'."),
]
Device = Annotated[
    str | None,
    option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N. By default a GPU, if any."),
]
Kernels = Annotated[
    str | None,
    option("--kernels", metavar="A,B", help=f"Only these: {', '.join(KERNEL_NAMES)}; no_sparse."),
]
Json = Annotated[bool, option("--json", help="Print JSON.")]


def misused(name: str, problem: str) -> Exception:
    return typer.BadParameter(problem, param_hint=name)


def sizes(text: str, name: str, example: str, count: int | None = None) -> tuple[int, ...]:
    parts = re.split(r"\s*[xX,\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip("()[], "))
    is_sound = all(re.fullmatch(r"[0-9]{1,12}", part) and int(part) for part in parts)
    if not is_sound or count not in (None, len(parts)):
        raise misused(name, f"expected positive whole numbers such as {example}, got {text!r}")
    return tuple(map(int, parts))


def share(text: str, name: str) -> float:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        hint = "; for that pattern, pass --pattern 2:4" if text == "2:4" else ""
        raise misused(name, f"expected a share such as 0.9 or 90%, got {text!r}{hint}")
    return value


def pruning(amount: str | None, pattern: str | None, block: str | None, name: str) -> Any:
    """The arguments of `prune`, or None. `name` is the option that gives the amount."""
    if pattern is not None and pattern not in PATTERNS:
        raise misused("--pattern", f"choose from {', '.join(PATTERNS)}, got {pattern!r}")
    if amount is None and pattern != "2:4":
        if pattern or block:
            raise misused(name, "--pattern and --block need it, to say how much")
        return None
    shape = None if block is None else sizes(block, "--block", "64x64")
    return {
        "amount": 0.5 if amount is None else share(amount, name),
        "pattern": pattern or "unstructured",
        "block": shape[0] if shape and len(shape) == 1 else shape,
    }


def any_dtype(text: str) -> torch.dtype | None:
    name = text.lower().removeprefix("torch.")
    found = _DTYPES.get(name) or vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None


def dtype(text: str | None, name: str = "--dtype", *others: str) -> torch.dtype | None:
    found, known = None if text is None else any_dtype(text), (*COMPUTE_DTYPES, *others)
    if text is not None and found not in map(any_dtype, known):
        raise misused(name, f"choose from {', '.join(known)}, got {text!r}")
    return found


def capability(text: str | None) -> int | None:
    """As 86, 8.6 or sm_86."""
    if text is None:
        return None
    known = {str(number): number for number in FEATURES}
    if (digits := text.lower().removeprefix("sm_").replace(".", "")) not in known:
        raise misused("--capability", f"it must be one of {', '.join(known)}, got {text}")
    return known[digits]


def device(text: str | None) -> torch.device:
    if text is None:
        text = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        wanted = torch.device(text)
    except RuntimeError:
        wanted = torch.device("meta")
    if wanted.type == "meta":
        raise misused("--device", f"expected cpu, cuda or cuda:N, got {text!r}")
    if wanted.type == "cuda" and not torch.cuda.is_available():
        raise SparsifyError("torch finds no CUDA GPU on this machine; pass --device cpu")
    try:
        return torch.empty(0, device=wanted).device
    except Exception as error:
        raise SparsifyError(f"{text} is not available ({one_line(error)})") from error


def names(text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split()


def keywords(pairs: list[str] | None) -> dict[str, Any]:
    """Values are Python literals, or else strings."""
    found: dict[str, Any] = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not (equals and name.isidentifier()):
            raise misused("--arg", f"expected NAME=VALUE, such as num_classes=10, got {pair!r}")
        try:
            found[name] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            found[name] = text
    return found


def destination(path: Path, *sources: Path | None) -> Path:
    """Checked first, so that no calibration is lost to a typing mistake."""
    path = path.expanduser()
    folder = path.resolve().parent
    is_stream = path.exists() and not path.is_file()
    is_writable = is_stream or (folder.is_dir() and os.access(folder, os.W_OK))
    if path.is_dir() or not is_writable or (path.exists() and not os.access(path, os.W_OK)):
        raise SparsifyError(f"cannot write {path}; name a file in a writable folder that exists")
    for source in filter(None, sources):
        if source.expanduser().resolve() == path.resolve():
            raise SparsifyError(f"writing {path} would replace {source}; choose another name")
    return path
