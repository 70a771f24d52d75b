"""Turns Triton's interpreter on, without the work that it does in vain."""

import dataclasses
import functools
import importlib.util
import os

import numpy as np


def turn_on():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    for hasten in (_skip_overflow_checks, _patch_once, _remember_dtypes, _reduce_whole_slices):
        hasten(interpreter)


def _skip_overflow_checks(interpreter):
    """It repeats all integer arithmetic in 64 bits, for an assertion that only `debug` turns on."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once(interpreter):
    """It patches the language for each call of a device function. Once in a launch will do."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_anew(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew


def _remember_dtypes(interpreter):
    find, known = interpreter._get_np_dtype, {}

    def remembered(kind):
        if (name := kind.scalar.name) not in known:
            known[name] = find(kind)
        return known[name]

    interpreter._get_np_dtype = remembered


def _reduce_whole_slices(interpreter):
    """It calls a reduction's own function for one element at a time."""
    by_elements = interpreter.ReduceOps.generic_reduce

    def by_slices(self, inputs):
        if len(inputs) > 1 or self.axis is None or self.keep_dims or len(inputs[0].shape) < 2:
            return by_elements(self, inputs)
        slices = np.moveaxis(inputs[0].handle.data, self.axis, 0)
        tensors = (self.to_tensor(values, inputs[0].dtype) for values in slices)
        return [functools.reduce(self.combine_fn.fn, tensors)]

    interpreter.ReduceOps.generic_reduce = by_slices
