"""Questions about the Python code that is being traced, which values alone cannot answer."""

import dis
import functools
import itertools
from pathlib import Path
from types import CodeType, FrameType


@functools.lru_cache(maxsize=512)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    skipped = ("EXTENDED_ARG", "NOT_TAKEN")
    return [step for step in dis.get_instructions(code) if step.opname not in skipped]


def _from_offset(code: CodeType, offset: int) -> list[dis.Instruction]:
    return [step for step in _instructions(code) if step.offset >= offset]


def place_of(frame: FrameType) -> str:
    return f"at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def is_unpacking(frame: FrameType) -> bool:
    """Whether `frame` is running `a, b = value`, which accepts only one length."""
    return _from_offset(frame.f_code, frame.f_lasti)[0].opname == "UNPACK_SEQUENCE"


def other_branch_raises(frame: FrameType, outcome: bool) -> bool:
    """Whether the test that `frame` is making is an assertion, which `outcome` passes."""
    steps = _from_offset(frame.f_code, frame.f_lasti)
    if steps[0].opname in ("TO_BOOL", "COMPARE_OP"):
        steps = steps[1:]
    jump = steps[0]
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("TRUE", "FALSE")):
        return False
    jumps = jump.opname.endswith("TRUE") == outcome
    for step in steps[1:] if jumps else _from_offset(frame.f_code, jump.argval):
        if step.opname == "RAISE_VARARGS":
            return True
        if "JUMP" in step.opname or step.opname.startswith(("RETURN", "FOR_ITER", "YIELD")):
            return False
    return False


def tests_own_value_for_none(code: CodeType) -> bool:
    """Whether `code` asks if something that it computed `is None`, which no tracer can see."""
    steps = _instructions(code)
    assigned = {step.argval for step in steps if step.opname == "STORE_FAST"}
    return any(
        "LOAD_FAST" in load.opname
        and (load.argval in assigned or isinstance(load.argval, tuple))
        and (test.opname.endswith("_NONE") and "JUMP" in test.opname)
        for load, test in itertools.pairwise(steps)
    )


def asks_for_a_type(code: CodeType) -> bool:
    """Whether `code` calls `type` on one of its variables, which would see the stand-in."""
    steps = _instructions(code)
    return any(
        (load.opname, load.argval) == ("LOAD_GLOBAL", "type")
        and "LOAD_FAST" in value.opname
        and value.argval != "self"
        and call.opname in ("PRECALL", "CALL")
        for load, value, call in zip(steps, steps[1:], steps[2:], strict=False)
    )
