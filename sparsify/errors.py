"""The exceptions and warnings that sparsify raises."""


class SparsifyError(Exception):
    """Bad input, or a file that cannot be used. The message names the cause and the fix."""


class SparsifyWarning(UserWarning):
    """The result is right, but may be slower than expected."""


class Refusal(Exception):
    """A kernel cannot take a layer. The message is a sentence with the offending value in it."""


def one_line(error: BaseException) -> str:
    """An exception as a short phrase that fits in a sentence of the report."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
