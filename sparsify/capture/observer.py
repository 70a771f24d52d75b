"""Finds the Python state that a model's code reads, by following it instruction by instruction.

Each frame keeps the long-lived objects that have come its way: as arguments, globals, closures or
results of calls. A name that an instruction uses is looked up on all of them, and a container
counts with all its items. So this may note a read that never happened, but it needs no model of
the interpreter's stack, which differs with each version of Python.

Python calls the observer for this thread alone, and nothing is patched.
"""

import collections
import contextlib
import functools
import gc
import itertools
import logging
import os
import sys
import threading
import types
import weakref
from collections.abc import Container, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from sparsify.capture import bytecode, outside
from sparsify.capture.sizes import Number
from sparsify.runtime import memoized
from sparsify.runtime.guard import (
    GETTERS,
    LAST,
    PLUMBING,
    Read,
    class_attribute,
    is_literal,
    own_attributes,
)
from sparsify.runtime.overrides import MISSING, underlying

Key = tuple[int, str, Any]  # the owner's id, how, and the key
_MOST_ITEMS = 4096  # each is checked on every call
_MOST_BYTES = 2**18
_MOST_RESULTS = 64  # of a cached function, where finding one means listing them all
_SEQUENCES = (list, tuple, collections.deque)
_BY_TEXT = frozenset(
    ("getattr", "hasattr", "setattr", "attrgetter", "get_submodule", "register_buffer")
)
_ALL_ATTRIBUTES = frozenset(("vars", "dir", "__dict__", "__reduce_ex__"))
_ALL_CHILDREN = frozenset(("children", "named_children", "modules", "named_modules"))
_HELD = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_CODE = (type, types.ModuleType, types.FunctionType, types.CellType, memoized.CACHED_FUNCTION)
_IMPORT = sys.modules["_frozen_importlib"]._find_and_load.__code__


class Scope:
    """What one call of a module has read, not counting the modules that it called."""

    def __init__(self) -> None:
        self.reads: dict[Key, Read] = {}
        self.stored: set[str] = set()  # names that were assigned to, if only the same value
        self.refusal: str | None = None  # completes "stays Python because it ..."

    def written(self) -> Iterator[tuple[Key, Read, Any]]:
        """With each one's value now."""
        for key, read in self.reads.items():
            if read.may_change and read.how not in ("mode", "environment"):
                now = read.now()
                is_stored = read.how == "attribute" and read.key in self.stored
                is_equal = read.how in ("length", "hooks", "content") and _equal(now, read.value)
                if (now is not read.value and not is_equal) or (is_stored and now is not MISSING):
                    yield key, read, now


def _equal(now: Any, then: Any) -> bool:
    return isinstance(now, Tensor) or bool(now == then)  # writes to tensors are seen elsewhere


class Observer:
    def __init__(self, paths: dict[nn.Module, str], shared: Container[int]) -> None:
        """`shared` has the ids of the objects that are not the copy's own."""
        self.known = {id(m): Read(None, "module", path, m, False) for m, path in paths.items()}
        self.epoch = 0
        self.is_paused = self._is_collecting = self._is_importing = False
        self._modules = set(self.known)
        self._shared = shared
        self._functions: dict[types.CodeType, dict[int, Any]] = collections.defaultdict(dict)
        self._scopes = [Scope()]

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # or Python 3.12 sends no instructions at all
        thread = threading.get_ident()

        def around_collection(edge: str, phase: str, _: object) -> None:
            """Finalisers and the collector's callbacks are not the model's code."""
            if phase == edge and threading.get_ident() == thread:
                self._is_collecting = edge == "start"

        first, last = (functools.partial(around_collection, edge) for edge in ("start", "stop"))
        gc.callbacks.insert(0, first)
        gc.callbacks.append(last)
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
            gc.callbacks.remove(first)
            gc.callbacks.remove(last)

    @contextlib.contextmanager
    def scope(self, module: nn.Module, *entries: str) -> Iterator[Scope]:
        """`entries` name the attributes by which the module's code is entered."""
        self._scopes.append(scope := Scope())
        try:
            reach = _Reach(self)
            reach.take(self.known[id(module)])
            for name in entries:
                reach.look_up(name)
            yield scope
        finally:
            self._scopes.pop()

    def refuse(self, reason: str) -> None:
        self._scopes[-1].refusal = self._scopes[-1].refusal or reason

    def note(self, parent: Read | None, how: str, key: Any) -> Read:
        """Reads from the parent's value, unless this scope has already."""
        owner = None if parent is None else parent.value
        reads, place = self._scopes[-1].reads, (id(owner), how, key)
        if (read := reads.get(place)) is None:
            value = underlying(GETTERS[how](owner, key))
            is_shared = parent is None or (
                id(owner) not in self._modules
                and (parent.is_shared or isinstance(owner, _CODE) or id(owner) in self._shared)
            )
            read = reads[place] = Read(parent, how, key, value, is_shared, self.epoch)
            if how == "content" and isinstance(value, Tensor):
                read.value = value.detach().clone().requires_grad_(value.requires_grad)
        # A container or a tensor is still in use long after its name was looked up.
        is_brief = how.endswith("attribute") and not isinstance(read.value, Tensor)
        read.last = self.epoch if is_brief else LAST
        return read

    def note_mode(self, name: str) -> None:
        self.note(None, "mode", name)

    def note_tensor(self, tensor: Tensor) -> None:
        """For one that no traced operation made. The model's own are watched, not compared."""
        if id(tensor) not in self.known:  # as from `parameters()`
            for anchor in (self.known[module] for module in self._modules):
                own = vars(anchor.value)
                for name, held in (*own["_parameters"].items(), *own["_buffers"].items()):
                    if held is tensor:
                        self.known[id(tensor)] = self.note(anchor, "attribute", name)
        origin = self.origin_of(tensor)
        if origin.is_shared or id(tensor) in self._shared:
            if tensor.numel() * tensor.element_size() > _MOST_BYTES:
                self.refuse("reads a large tensor from outside the model; register it as a buffer")
            else:
                self.note(replace(origin, is_shared=True), "content", None)
        else:
            self.keep(origin)

    def may_pass(self, arguments: Any) -> bool:
        """A method's cache also holds the calls of other models."""
        first = arguments[0] if type(arguments) is tuple and arguments else None
        return not isinstance(first, nn.Module) or id(first) in self._modules

    def keep(self, read: Read) -> None:
        """Counts a read of another scope in this one too."""
        if read.parent is not None:
            self.note(read.parent, read.how, read.key)

    def origin_of(self, value: Any) -> Read:
        """The read by which `value` was first reached, or else a new start for paths."""
        if id(value) not in self.known:
            name = (
                own_attributes(value).get("__name__")
                if isinstance(value, types.ModuleType)
                else None
            )
            is_imported = isinstance(name, str) and sys.modules.get(name) is value
            self.known[id(value)] = Read(None, "import" if is_imported else "object", name, value)
        return self.known[id(value)]

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if self.is_paused or self._is_collecting or self._is_importing:
            return None
        if frame.f_code is _IMPORT:  # a module's own code runs once, and not on every call
            self._is_importing, frame.f_trace_lines = True, False
            return self._until_imported
        if isinstance(own := frame.f_trace, _Frame):
            return own  # a generator resumes
        code, caller = frame.f_code, frame.f_back and frame.f_back.f_trace
        kind = outside.kind_of_code(str(frame.f_globals.get("__name__")))
        if kind == "model" or (kind == "caller" and isinstance(caller, _Frame)):
            return _Frame(self, frame)
        if code is logging.Logger.handle.__code__ and outside.is_for_the_model(frame):
            self.refuse("logs")
        elif code is type(os.environ).__getitem__.__code__ and outside.is_for_the_model(frame):
            self.note(None, "environment", frame.f_locals["key"])
        elif code is nn.Module._call_impl.__code__:
            self._enter_module(frame.f_locals["self"])
        if kind == "library" and isinstance(caller, _Frame):
            frame.f_trace_lines = False
            return _hand_result_to_caller
        return None

    def _until_imported(self, frame: types.FrameType, event: str, _: Any) -> Any:
        self._is_importing = event != "return"
        return self._until_imported

    def _enter_module(self, module: nn.Module) -> None:
        """One from outside the model, whose call nothing intercepts."""
        if id(module) not in self._modules and id(module) in self.known:
            if any(self.note(self.known[id(module)], "hooks", None).value):
                self.refuse("calls a module from outside the model that has hooks")
            reach = _Reach(self)
            reach.take(self.known[id(module)])
            reach.look_up("forward")


def _hand_result_to_caller(frame: types.FrameType, event: str, result: Any) -> Any:
    if event == "return" and frame.f_back and isinstance(caller := frame.f_back.f_trace, _Frame):
        caller.find_in([result])
    return _hand_result_to_caller


class _Reach:
    """The long-lived objects that some code has in hand."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.objects: dict[int, Read] = {}
        self.texts: set[str] = set()
        self._searched: set[tuple[int, Any]] = set()

    def take(self, read: Read) -> None:
        value, observer = read.value, self.observer
        if type(value) is str:
            self.texts.add(value)
        elif type(value) is tuple:
            self.texts.update(item for item in value if type(item) is str)
        if value is MISSING or is_literal(value) or isinstance(value, Number):
            return
        if isinstance(value, types.ModuleType):
            observer.origin_of(value)
        elif read.how in ("field", "item", "result") and callable(value):  # called without a name
            self._note_use(value, is_by_torch=False)
        origin = observer.known.setdefault(id(value), read)
        if isinstance(value, Tensor) or id(value) in self.objects:
            return
        self.objects[id(value)] = origin
        if isinstance(value, (dict, np.ndarray, set, bytearray, *_SEQUENCES)):
            self._take_contents(origin)
        elif type(value) is types.FunctionType:
            observer._functions[value.__code__][id(value)] = origin
        elif isinstance(value, ContextVar | weakref.ref):
            self.take(observer.note(origin, "referent", None))
        elif type(value) is memoized.CACHED_FUNCTION:
            self._take_results(origin)
            self.take(observer.note(origin, "attribute", "__wrapped__"))
        for name in next((names for kind, names in _HELD.items() if isinstance(value, kind)), ()):
            self.take(observer.note(origin, "field", name))

    def _note_use(self, value: Any, is_by_torch: bool) -> None:
        if reason := outside.effect_of(value, is_by_torch):
            self.observer.refuse(reason)
        elif mode := outside.mode_read_by(value):
            self.observer.note_mode(mode)

    def _take_contents(self, origin: Read) -> None:
        value, note = origin.value, self.observer.note
        is_array = isinstance(value, np.ndarray | bytearray)
        size = value.nbytes if isinstance(value, np.ndarray) else len(value)
        if size > (_MOST_BYTES if is_array else _MOST_ITEMS):
            self.observer.refuse(f"reads {origin}, which is too large to check on every call")
        elif is_array or isinstance(value, set):
            note(origin, "content", None)
        else:
            note(origin, "length", None)
            for key in list(dict.keys(value)) if isinstance(value, dict) else range(len(value)):
                self.take(note(origin, "item", key))

    def _take_results(self, function: Read) -> None:
        """Those of a cached function come back without any frame being run."""
        keys = list(filter(self.observer.may_pass, memoized.keys_of(function.value)))
        if len(keys) > _MOST_RESULTS:
            self.observer.refuse(f"calls {function}, whose cache is too large to check every time")
            return
        for key in keys:
            self.take(self.observer.note(function, "result", key))

    def find_in(self, values: Iterable[Any], depth: int = 4) -> None:
        """Looks through values that the call itself has made."""
        for value in values:
            if type(value) is str:
                self.texts.add(value)
            elif isinstance(value, Tensor | Number) or type(value) in (int, float, bool):
                continue
            elif id(value) in self.observer.known or isinstance(value, types.ModuleType):
                self.take(self.observer.origin_of(value))
            elif depth and not isinstance(value, (*_CODE, types.FrameType, types.CodeType)):
                self.find_in(gc.get_referents(value)[:_MOST_ITEMS], depth - 1)

    def look_up(self, name: str, even_if_absent: bool = False) -> list[Any]:
        """On every object. Returns what was found."""
        found = [
            read
            for origin in list(self.objects.values())
            for read in self._reads(origin, name, even_if_absent)
        ]
        for read in found:
            self.take(read)
        return [read.value for read in found]

    def _reads(self, origin: Read, name: str, even_if_absent: bool) -> Iterator[Read]:
        owner, note = origin.value, self.observer.note
        if (mode := outside.backend_setting(owner, name, origin)) is not None:
            self.observer.note_mode(mode)
            return
        if isinstance(owner, type):
            if even_if_absent or class_attribute(owner, name) is not MISSING:
                yield note(origin, "class attribute", name)
            return
        inherited = class_attribute(type(owner), name)
        if isinstance(inherited, types.MemberDescriptorType) or name == "__class__":
            yield note(origin, "field", name)
            return
        is_mutable = (
            bool(type(owner).__flags__ & _HEAP_TYPE) and type(owner) is not memoized.CACHED_FUNCTION
        )
        if is_mutable and (inherited is not MISSING or even_if_absent):
            kind = note(origin, "field", "__class__")
            yield note(
                self.observer.known.setdefault(id(kind.value), kind), "class attribute", name
            )
        is_there = GETTERS["attribute"](owner, name) is not MISSING
        may_be_added = type(owner).__dictoffset__ or isinstance(owner, threading.local)
        if is_there or (may_be_added and (even_if_absent or inherited is not MISSING)):
            yield note(origin, "attribute", name)

    def look_up_all(self, by_text: bool) -> None:
        """For a name that is computed: every attribute that could be meant."""
        for origin in list(self.objects.values()):
            owner = origin.value
            progress = id(owner), by_text and len(self.texts)
            if progress in self._searched or outside.is_library(owner):
                continue
            self._searched.add(progress)
            own = own_attributes(owner)
            names = {
                *own,
                *(n for t in ("_parameters", "_buffers", "_modules") for n in own.get(t, ())),
            }
            if by_text:
                names = {n for n in names if any(text and text in n for text in self.texts)}
            elif isinstance(owner, _CODE):
                continue
            if isinstance(owner, nn.Module):
                names -= PLUMBING
            for name in names:
                for read in list(self._reads(origin, name, False)):
                    self.take(read)


_HEAP_TYPE = 1 << 9


class _Frame(_Reach):
    """Python's trace function for one frame of the model's own code."""

    def __init__(self, observer: Observer, frame: types.FrameType) -> None:
        super().__init__(observer)
        frame.f_trace = self  # first, or newer Pythons send no instructions on a first call
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        self._has_stepped = False
        code, variables = frame.f_code, dict(frame.f_locals)
        self._steps = bytecode.named_steps(code)
        self._is_torch = str(frame.f_globals.get("__name__")).startswith("torch.")
        self._computed_names: set[str] = set()
        if code.co_argcount and code not in observer._functions:
            self._find_method(code, variables.get(code.co_varnames[0]))
        self._functions = list(observer._functions.get(code, {}).values())
        for function in self._functions:
            for name in ("__closure__", "__defaults__", "__kwdefaults__"):
                self.take(observer.note(function, "field", name))
            for cell in function.value.__closure__ or ():
                self.take(observer.note(observer.known[id(cell)], "field", "cell_contents"))
        self.find_in(variables.values())

    def _find_method(self, code: types.CodeType, instance: Any) -> None:
        """Python calls `__call__`, `__getitem__` and the like without naming them."""
        if (origin := self.observer.known.get(id(instance))) is not None:
            for read in list(self._reads(origin, code.co_name, False)):
                self.take(read)

    def __call__(self, frame: types.FrameType, event: str, result: Any) -> Any:
        self._has_stepped |= event in ("opcode", "exception")
        if event == "return":
            if not self._has_stepped:
                self.observer.refuse("runs code that this Python does not let sparsify follow")
            self._resolve_computed_names()
            _hand_result_to_caller(frame, event, result)
        elif event == "opcode" and frame.f_lasti in self._steps and not self.observer.is_paused:
            self._run(frame, *self._steps[frame.f_lasti])
        return self

    def _run(self, frame: types.FrameType, kind: str, name: Any, stores: bool) -> None:
        observer = self.observer
        if kind == "texts":
            self.texts.update(name)
            return
        if stores:
            observer._scopes[-1].stored.add(name)
        if kind == "call":
            self._resolve_computed_names()
            return
        if kind == "import":
            for module in outside.imported(name, frame.f_globals):
                self.take(observer.origin_of(module))
            return
        if kind == "global":
            found = [self._global(frame, name, stores)]
        else:
            found = self.look_up(name, even_if_absent=stores)
        if name in _BY_TEXT or name in _ALL_ATTRIBUTES:
            self._computed_names.add(name)
            self._resolve_computed_names()
        elif name in _ALL_CHILDREN:
            self.look_up("_modules")
        for value in () if stores else found:
            self._note_use(value, self._is_torch)

    def _resolve_computed_names(self) -> None:
        """Before each call, since that may be the one that takes the name."""
        if not self._computed_names.isdisjoint(_ALL_ATTRIBUTES):
            self.look_up_all(by_text=False)
        elif self._computed_names:
            self.look_up_all(by_text=True)
        texts = list(filter(str.isidentifier, self.texts)) if self._computed_names else ()
        for origin, text in itertools.product(list(self.objects.values()), texts):
            if (id(origin.value), text) not in self._searched:
                self._searched.add((id(origin.value), text))
                for read in list(self._reads(origin, text, even_if_absent=True)):
                    self.take(read)

    def _global(self, frame: types.FrameType, name: str, stores: bool) -> Any:
        table = getattr(frame.f_globals, "real", frame.f_globals)
        if name not in table and not stores:
            return frame.f_builtins.get(name)
        module = sys.modules.get(str(table.get("__name__")))
        if getattr(module, "__dict__", None) is table:
            read = self.observer.note(self.observer.origin_of(module), "attribute", name)
        else:
            for function in self._functions[:1]:
                path = Read(function, "field", "__globals__", table)
                self.observer.known.setdefault(id(table), path)
            read = self.observer.note(self.observer.origin_of(table), "item", name)
        self.take(read)
        return read.value
