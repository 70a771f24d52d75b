"""The command line."""

import contextlib
import functools
import importlib.metadata
import itertools
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
import typer

from sparsify.cli import caching, compiling, inspecting, layer, saved
from sparsify.cli.output import Output, say
from sparsify.errors import SparsifyError, is_out_of_memory, one_line
from sparsify.support.log import logger

_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130
_COMMANDS: dict[str, Callable[..., Output]] = {
    "compile": compiling.compile_model,
    "inspect": inspecting.inspect,
    "report": saved.report,
    "verify": saved.verify,
    "bench": saved.bench,
    "layer": layer.layer,
    "cache": caching.cache,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("warning", str(message))
            output = _command().main(words, "sparsify", standalone_mode=False)
        return _show(output) if isinstance(output, Output) else int(output or 0)
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED
    except Exception as error:
        if "--traceback" in itertools.takewhile(lambda word: word.startswith("-"), words):
            raise
        # By its method, since the class depends on whether typer brings its own click.
        if hasattr(error, "format_message"):
            path = getattr(getattr(error, "ctx", None), "command_path", "sparsify")
            say("error", f"{error.format_message().rstrip('.')}; see '{path} --help'")
            return _MISUSED
        say("error", _explained(error))
        return _FAILED


def _command() -> Any:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_common)
    for name, function in _COMMANDS.items():
        app.command(name)(_with_stdout_to_itself(function))
    return typer.main.get_command(app)


def _with_stdout_to_itself(command: Callable[..., Output]) -> Callable[..., Output]:
    """What a model prints would spoil the result for a script that reads it."""

    @functools.wraps(command)
    def run(**options: Any) -> Output:
        with contextlib.redirect_stdout(sys.stderr):
            return command(**options)

    return run


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"sparsify {importlib.metadata.version('sparsify-fx')}, torch {torch.__version__}")
        raise typer.Exit


def _common(
    traceback: Annotated[
        bool, typer.Option("--traceback", help="Show where an error came from.")
    ] = False,
    verbose: Annotated[
        int,
        typer.Option("--verbose", "-v", count=True, help="Show each stage; twice, each trial too."),
    ] = 0,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Makes a pruned PyTorch network faster, by measuring which kernel suits each layer."""
    if verbose:
        logger.setLevel(logging.INFO if verbose == 1 else logging.DEBUG)
        logging.basicConfig(format="%(name)s: %(message)s")


def _show(output: Output) -> int:
    text = json.dumps(output.data, indent=2, allow_nan=False) if output.as_json else output.text
    encoding = sys.stdout.encoding or "utf-8"
    try:
        if text:
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as after `| head`; Python would complain again on exit
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if output.failure:
        say("error", output.failure)
    return _FAILED if output.failure else 0


def _explained(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if is_out_of_memory(cause):
            return "out of memory; use a smaller input or batch, or free some on the device"
        cause = cause.__cause__
    if isinstance(error, SparsifyError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"cannot use {error.filename}: {error.strerror}"
    return f"{one_line(error)}; 'sparsify --traceback ...' shows where"
