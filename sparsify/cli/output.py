"""What a command hands back: its result goes to stdout, and everything else to stderr."""

import sys
from dataclasses import dataclass
from typing import Any

from sparsify.reporting.text import printable


@dataclass(frozen=True)
class Output:
    text: str
    data: Any
    as_json: bool
    failure: str | None = None  # the result is still shown, and the exit status is 1


def say(kind: str, message: str) -> None:
    line = " ".join(part.strip() for part in message.strip().splitlines())
    print(f"sparsify: {kind}: {printable(line)}", file=sys.stderr)
