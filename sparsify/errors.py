"""The exceptions and warnings that sparsify raises."""

import torch


class SparsifyError(Exception):
    """Bad input, or a file that cannot be used. The message names the cause and the fix."""


class SparsifyWarning(UserWarning):
    """The result is right, but may be slower than expected."""


class Refusal(Exception):
    """A kernel cannot take a layer. The message is a sentence with the offending value in it."""


class Fault(Exception):
    """A kernel took a layer, and then gave a wrong result. The message is a sentence."""


def one_line(error: BaseException) -> str:
    """An exception as a short phrase that fits in a sentence of the report."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__


def why_failed(kernel: str, error: Exception) -> str:
    """Whatever a kernel raised, as a sentence."""
    if isinstance(error, Refusal | Fault):
        return str(error)
    if is_out_of_memory(error):
        return f"{kernel} ran out of memory; free some, or use a smaller batch"
    return f"{kernel} failed to build or run ({one_line(error)})"


def is_out_of_memory(error: BaseException) -> bool:
    is_on_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)
