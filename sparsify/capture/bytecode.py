"""Reads the code that is being traced.

The guesses here decide only what is worth tracing. Whether a graph is right never rests on them.
"""

import dis
import functools
import inspect
import sys
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

Site = tuple[CodeType, int]  # one instruction
_SETTERS = frozenset(("setattr", "setdefault", "register_buffer"))


@functools.lru_cache(maxsize=1024)
def named_steps(code: CodeType) -> dict[int, tuple[str, Any, bool]]:
    """By offset, what the observer stops at: its kind, its name or texts, and if it assigns."""
    steps: dict[int, tuple[str, Any, bool]] = {}
    prefixes: list[int] = []  # some versions report only the start of a long instruction
    for step in dis.get_instructions(code):
        prefixes.append(step.offset)
        if step.opname == "EXTENDED_ARG":
            continue
        if step.opcode in dis.hasname:
            kind = (
                "global" if step.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")) else "attribute"
            )
            stores = step.opname.startswith(("STORE", "DELETE"))
            named = "import" if step.opname == "IMPORT_NAME" else kind, step.argval, stores
            steps |= dict.fromkeys(prefixes, named)
        elif step.opcode in dis.hasconst and (texts := _texts_in(step.argval)):
            steps |= dict.fromkeys(prefixes, ("texts", texts, False))
        elif "CALL" in step.opname:
            steps |= dict.fromkeys(prefixes, ("call", "", False))
        prefixes = []
    return steps


def _texts_in(constant: Any) -> tuple[str, ...]:
    if isinstance(constant, tuple | frozenset):
        return tuple(text for item in constant for text in _texts_in(item))
    return (constant,) if type(constant) is str else ()


def names_in(code: CodeType) -> set[str]:
    """With those of the functions and comprehensions inside it."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


@functools.lru_cache(maxsize=512)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    skipped = ("EXTENDED_ARG", "NOT_TAKEN")
    return [step for step in dis.get_instructions(code) if step.opname not in skipped]


def _from_offset(code: CodeType, offset: int) -> list[dis.Instruction]:
    return [step for step in _instructions(code) if step.offset >= offset]


def models_frame() -> FrameType:
    """The innermost one that is neither sparsify's nor part of torch's dispatch."""
    frame = sys._getframe(1)
    plumbing = (
        "sparsify.capture.",
        "sparsify.support.modes",
        "torch.overrides",
        "torch._tensor",
        "torch._ops",
    )
    while frame.f_back and (name := str(frame.f_globals.get("__name__"))).startswith(plumbing) | (
        name == "torch"
    ):
        frame = frame.f_back
    return frame


def place_of(frame: FrameType) -> str:
    return f"at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def site_of(frame: FrameType) -> Site:
    return frame.f_code, frame.f_lasti


def is_subscript(site: Site) -> bool:
    step = _from_offset(*site)[0]
    return step.opname.endswith("_SUBSCR") or step.argrepr == "[]"


def may_store(frame: FrameType) -> bool:
    """Whether `frame`'s code sets an attribute or an item, or names a method that does."""
    code = frame.f_code
    owner = type(frame.f_locals.get(code.co_varnames[0])) if code.co_argcount else None
    methods = (inspect.unwrap(getattr(owner, name, len)) for name in code.co_names)
    return any(
        not _SETTERS.isdisjoint(own.co_names)
        or any(step.opname in ("STORE_ATTR", "STORE_SUBSCR") for step in _instructions(own))
        for own in (code, *(method.__code__ for method in methods if inspect.isfunction(method)))
    )


def loads_a_callee(frame: FrameType) -> bool:
    """Whether `frame` is fetching a global only in order to call it."""
    step, following, *_ = *_from_offset(frame.f_code, frame.f_lasti), None
    # The lowest bit marks the start of a call, whose function may also be an attribute.
    starts_a_call = step.opname == "LOAD_GLOBAL" and bool((step.arg or 0) & 1)
    return starts_a_call and following is not None and following.opname != "LOAD_ATTR"


def is_unpacking(frame: FrameType) -> bool:
    """Whether `frame` is running `a, b = value`, which accepts only one length."""
    return _from_offset(frame.f_code, frame.f_lasti)[0].opname == "UNPACK_SEQUENCE"


def is_checking(frame: FrameType) -> bool:
    """Whether the test that `frame` is making only decides if it raises."""
    steps = _from_offset(frame.f_code, frame.f_lasti)
    while steps[0].opname in ("TO_BOOL", "COMPARE_OP", "CONTAINS_OP"):
        steps = steps[1:]
    if not steps[0].opname.startswith("POP_JUMP"):
        return "_assert" in frame.f_code.co_names
    return _raises(steps[1:]) or _raises(_from_offset(frame.f_code, steps[0].argval))


def _raises(steps: list[dis.Instruction]) -> bool:
    for step in steps:
        if step.opname == "RAISE_VARARGS":
            return True
        if "JUMP" in step.opname or step.opname.startswith(("RETURN", "FOR_ITER", "YIELD")):
            return False
    return False


def assigns_globals(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    steps = named_steps(code).values()
    return any(kind == "global" and stores for kind, _, stores in steps) or any(
        map(assigns_globals, inner)
    )
