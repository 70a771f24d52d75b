"""`export`: trace, check, and write the .pt2."""

import contextlib
import io
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.errors import SparsifyError, SparsifyWarning, one_line
from sparsify.exporting import calls, op
from sparsify.exporting.checking import difference, expected_outcome
from sparsify.exporting.traceable import traceable
from sparsify.options import check_example
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.runtime.stand_in import compiled
from sparsify.storage.saving import failed_its_check, require_as_compiled
from sparsify.support import private
from sparsify.support.example import Example
from sparsify.support.files import user_path, write_for_user
from sparsify.support.modes import working_on

_OTHER_FORMATS = {
    **dict.fromkeys((".onnx", ".ort"), "an ONNX model"),
    **dict.fromkeys((".engine", ".plan", ".trt"), "a TensorRT engine"),
    **dict.fromkeys((".mlmodel", ".mlpackage"), "a Core ML model"),
    **dict.fromkeys((".tflite", ".pb"), "a TensorFlow model"),
    **dict.fromkeys((".torchscript", ".ts", ".ptl"), "a TorchScript model"),
    ".xml": "an OpenVINO model",
    ".pte": "an ExecuTorch program",
    ".safetensors": "a safetensors file",
    ".sparsify": "what sparsify.save writes",
}


def export(
    fast: nn.Module,
    path: str | os.PathLike[str],
    example_input: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Writes a .pt2 with a dynamic batch, which `torch.export.load` runs after `import sparsify`.

    Args:
        fast: What `compile` or `load` returned. It is never modified.
        path: The file. An existing one is replaced only by a whole one.
        example_input: Sets how the program is called, and all sizes but the batch.
            By default, a call like the one that was compiled.
        example_kwargs: The example's keyword arguments.
    """
    root, target = compiled(fast, "export"), user_path(path)
    if target.suffix.lower() in _OTHER_FORMATS:
        raise SparsifyError(
            f"export writes torch's .pt2 format, and {target.name} is named like "
            f"{_OTHER_FORMATS[target.suffix.lower()]}; end the name with .pt2"
        )
    require_as_compiled(fast, "export")
    if failed_its_check(root):
        raise SparsifyError(
            "this model runs its source, because the compiled graph failed its check; call "
            "torch.export.export on the source model"
        )
    with working_on(root.device):
        if example_input is None and example_kwargs is None:
            example = calls.compiled_example(root)
        else:
            given = check_example(example_input, example_kwargs, root.device)
            example = Example(*given.fresh(), root.device)
        program, limitation = _best_program(root, example)
        # The file holds its example, and the user's data does not belong there.
        program.example_inputs = private.pytree.tree_map_only(
            Tensor, torch.zeros_like, program.example_inputs
        )
        try:
            torch.export.save(program, content := io.BytesIO())
        except Exception as error:
            raise _failure(root, one_line(error)) from error
    write_for_user(target, content.getvalue())
    if limitation:
        warnings.warn(f"{target.name} {limitation}", SparsifyWarning, stacklevel=2)


def _best_program(root: TracedPart, example: Example) -> tuple[Any, str | None]:
    """The first that passes its checks, and what it cannot do."""
    _check_arguments(example)
    try:
        expected = expected_outcome(root, example)
    except SparsifyError:
        raise
    except Exception as error:
        raise SparsifyError(
            f"the model fails on the example with {one_line(error)}; pass one that it accepts, as "
            "sparsify.export(fast, path, example_input)"
        ) from error
    positions = calls.batched(example)
    own = len(example.tensors[positions[0]]) if positions else 1
    # torch fixes a size of 1, and saves the example, so 2 comes first.
    attempts = [(size, positions) for size in sorted({2, max(2, own)})] * bool(positions)
    cause = "it has no batch"
    # Ops share no memory and pass only tensors, which a few graphs need between their layers.
    for (size, dynamic), is_whole in itertools.product((*attempts, (own, [])), (True, False)):
        try:
            traced = calls.resized(example, positions, size)
            program = _trace(root, traced, dynamic, is_whole)
            module = program.module()
            if problem := difference(root, module, example, expected):
                raise _Unfaithful(f"the program's result {problem}")
            limitation: str | None = f"takes only the example's batch, because {cause}"
            if dynamic:
                limitation = _try_batches(root, module, example, _still_dynamic(program), own)
        except (SparsifyError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, _Unfaithful) else one_line(error)
            if not (dynamic or is_whole) or "data-dependent" in cause:
                raise _failure(root, cause) from error
            continue
        layers = (layer for part in root.parts for _, layer in part.layers())
        if any(isinstance(r, FusedLayer) for r in layers) and not _uses_kernels(program):
            limitation = "runs no kernel, because this call is unlike the one that was compiled"
        return program, limitation
    raise AssertionError("the last attempt returns or raises")


class _Unfaithful(Exception):
    """The program does not do what was asked of it."""


def _check_arguments(example: Example) -> None:
    leaves = private.pytree.tree_leaves((example.args, example.kwargs))
    for leaf in leaves:
        if not (leaf is None or isinstance(leaf, Tensor | int | float | str)):
            raise SparsifyError(
                f"torch.export cannot take a {type(leaf).__name__} as an argument; wrap the model "
                "in one that takes tensors, or register the class with torch's pytree"
            )
    tensors = [id(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    if len(set(tensors)) < len(tensors):
        raise SparsifyError(
            "the example passes one tensor twice, and a program could not tell when two differ; "
            "compile and export with a separate tensor for each argument"
        )


def _trace(root: TracedPart, example: Example, dynamic: list[int], is_whole: bool) -> Any:
    model = traceable(root, len(example.args), list(example.kwargs), is_whole)
    shapes = torch.export.ShapesCollection()
    for position in dynamic:
        shapes[example.tensors[position]] = {0: torch.export.Dim.AUTO}
    with _one_tf32_setting():
        return torch.export.export(
            model,
            example.args,
            example.kwargs,
            dynamic_shapes=shapes.dynamic_shapes(model, example.args, example.kwargs),
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )


@contextlib.contextmanager
def _one_tf32_setting() -> Iterator[None]:
    """torch.export reads cuDNN's old flag, which raises unless the new ones agree with it.

    It then writes that flag, which resets the new ones.
    """
    cudnn: Any = torch.backends.cudnn
    own = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    try:
        for precisions in (own, ("ieee", "ieee"), ("tf32", "tf32")):
            with contextlib.suppress(RuntimeError):
                if precisions is not own:
                    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = precisions
                bool(cudnn.allow_tf32)
                break
        yield
    finally:
        if own != (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision):
            cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = own


def _still_dynamic(program: Any) -> list[int]:
    """The positions of the tensors whose first size tracing has left open."""
    from torch.fx.experimental.symbolic_shapes import free_symbols  # sympy is slow to import

    names = set(program.graph_signature.user_inputs)
    inputs = [n.meta["val"] for n in program.graph.find_nodes(op="placeholder") if n.name in names]
    sizes = [value.shape[:1] for value in inputs if isinstance(value, Tensor)]
    return [position for position, size in enumerate(sizes) if free_symbols(size)]


def _try_batches(
    root: TracedPart, program: nn.Module, example: Example, positions: list[int], own: int
) -> str | None:
    """The program may refuse a batch, and this says so. It may never answer one wrongly."""
    limitation, is_dynamic = None, False
    for size in (1, 2, 3, 2 * own) if positions else ():
        if size == own or (is_dynamic and size > 3):
            continue
        other = calls.resized(example, positions, size)
        try:
            expected = expected_outcome(root, other)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            expected = None
        try:
            problem = difference(root, program, other, expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if expected is not None:
                limitation = limitation or f"refuses batch {size} ({one_line(error)})"
            continue
        if problem:
            raise _Unfaithful(f"at batch {size} the model takes another path")
        is_dynamic = True
    if not is_dynamic:
        raise _Unfaithful("the model's code depends on that size")
    return limitation


def _uses_kernels(program: Any) -> bool:
    graphs = (module.graph for module in program.graph_module.modules())
    targets = (node.target for graph in graphs for node in graph.nodes)
    return any(target is op.run for target in targets)


def _failure(root: TracedPart, cause: str) -> SparsifyError:
    assert root.report is not None
    parts = [f"{part.name or 'forward'!r} {part.cause}" for part in root.report.python_parts]
    suspects = f" Of the parts that stayed Python, {'; '.join(parts[:3])}." if parts else ""
    return SparsifyError(
        f"torch.export cannot follow this model ({cause}).{suspects} Rewrite that code, or use "
        "sparsify.save or torch.save, which keep it"
    )
