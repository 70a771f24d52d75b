"""Runs a piece of dynamo's graph with kernels that are compiled for the weights it is given.

Dynamo uses one graph for every instance of a class, and whatever their weights are by now.
"""

import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from sparsify.dynamo import reports
from sparsify.dynamo.data import DATA, PieceData
from sparsify.dynamo.gradients import Recomputed
from sparsify.dynamo.pieces import Piece, child_name, constants_behind
from sparsify.dynamo.roles import Role, value_of
from sparsify.errors import SparsifyError, SparsifyWarning
from sparsify.options import check_model, check_options
from sparsify.pipeline import build
from sparsify.reporting.report import Report
from sparsify.runtime.part import TracedPart
from sparsify.runtime.watching import Marks, Watch
from sparsify.support.cache import Entries
from sparsify.support.example import Example
from sparsify.support.modes import autocast_dtype, is_being_transformed
from sparsify.support.structure import cloned, flatten, tensors_in

COMPARE_WEIGHTS = "compare_weights"
_MOST_SETTINGS = 4  # of the arguments that are not tensors, for one set of weights
_FREE_REFITS = 4  # in quick succession; then weights must first stay put for a while
_LASTING = 16  # calls
_PLAIN = {Tensor, nn.Parameter}


class _Variant:
    """One set of weights with one set of values. It lives only as long as they do."""

    def __init__(self, weights: Sequence[Tensor], forget: Any) -> None:
        self.weights = [weakref.ref(weight, forget) for weight in weights]
        self.watch = Watch(weights)
        self.calls = 0
        self.compiled: dict[Any, TracedPart | None] = {}
        self.entries: list[reports.Entry] = []


class Segment:
    def __init__(
        self, piece: Piece, roles: dict[fx.Node, Role], options: Mapping[str, Any]
    ) -> None:
        self._count = len(piece.weights)
        self._piece = piece
        self._dense = piece.as_function()
        self._options = options
        self._origins = _origins(piece, roles)
        self._needs_grad = _outputs_that_need_grad(piece)
        self._variants: dict[tuple[int, ...], _Variant] = {}
        self._seen = WeakIdKeyDictionary()
        self._measurements: Entries = {}
        self._data = PieceData(options.get(DATA), piece.has_dynamic_batch)
        self._hasty_refits = 0
        self._lock = threading.RLock()

    def __call__(self, *operands: Any) -> tuple[Any, ...]:
        weights, inputs = operands[: self._count], operands[self._count :]
        tensors = (*weights, *tensors_in(inputs))
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if (needs_grad and self._needs_grad is None) or not _may_use_kernels(tensors):
            return self._dense(*operands)
        if not needs_grad and (result := self._run_ahead(weights, inputs)) is not None:
            return result
        with self._lock:
            fast = self._compiled_for(weights, inputs)
        if fast is None or (needs_grad and not fast.is_pure):
            return self._dense(*operands)
        if not needs_grad:
            return fast(*inputs)
        # Later code may write to an input that the dense graph would not have needed to keep.
        kept = (value.clone() if isinstance(value, Tensor) else value for value in inputs)
        return Recomputed.apply(
            lambda *_: fast(*inputs), self._dense_for_backward, self._needs_grad, *weights, *kept
        )

    def _run_ahead(self, weights: Sequence[Tensor], inputs: Any) -> tuple[Any, ...] | None:
        """Queues the kernels behind the weights' comparison, so that the GPU never waits for the
        host. If a weight has changed, their result is thrown away."""
        variant = self._variants.get(tuple(map(id, weights)))
        fast = variant and variant.compiled.get(_setting_of(weights, inputs))
        if not (variant and fast and fast.is_pure and (holds := variant.watch.start(weights))):
            return None
        try:
            result = fast(*inputs)
        finally:
            is_current = holds()
        if not is_current:
            return None
        self._count_call(variant)
        return result  # type: ignore[no-any-return]

    def _count_call(self, variant: _Variant) -> None:
        variant.calls += 1
        if variant.calls == _LASTING:
            self._hasty_refits = 0

    def _dense_for_backward(self, *operands: Any) -> tuple[Any, ...]:
        self._needs_grad = None  # gradients are really wanted, so stop computing things twice
        return self._dense(*operands)

    def _compiled_for(self, weights: Sequence[Tensor], inputs: Any) -> TracedPart | None:
        if self._data.is_gathering(_setting_of(weights, inputs), inputs):
            return None
        key = tuple(map(id, weights))
        variant = self._variants.get(key)
        if variant is None or not variant.watch.holds(weights):
            self._meet(weights)
            variant = _Variant(weights, functools.partial(_forget, weakref.ref(self), key))
            self._variants[key] = variant
        self._count_call(variant)
        if not variant.compiled:
            # Weights that change on every call, or every few, are never worth compiling.
            if variant.calls <= self._hasty_refits - _FREE_REFITS + 1:
                return None
            self._hasty_refits += 1
        setting = _setting_of(weights, inputs)
        if setting not in variant.compiled and len(variant.compiled) < _MOST_SETTINGS:
            trusts_marks = not self._options.get(COMPARE_WEIGHTS, True)
            variant.watch.settle(weights, trusts_marks and weights[0].is_cpu)
            variant.compiled[setting] = self._compile(variant, weights, inputs)
        return variant.compiled.get(setting)

    def _meet(self, weights: Sequence[Tensor]) -> None:
        """Another model's parameters do not suffer for this one's haste."""
        for weight in weights:
            if type(weight) is nn.Parameter and weight not in self._seen:
                self._seen[weight], self._hasty_refits = None, 0

    def _compile(
        self, variant: _Variant, weights: Sequence[Tensor], inputs: Any
    ) -> TracedPart | None:
        pairs = zip(variant.watch.copies, weights, strict=True)
        with torch.inference_mode(False):
            model = self._piece.as_model([copy.to(weight.device) for copy, weight in pairs])
        named = {
            key: value for key, value in self._options.items() if key not in (COMPARE_WEIGHTS, DATA)
        }
        if not self._piece.has_dynamic_batch:
            named.pop("batch_sizes", None)  # the graph holds for this batch alone
        try:
            example = Example(tuple(inputs), {}, check_model(model) or weights[0].device)
            data = self._data.batches(_setting_of(weights, inputs), inputs, example)
            options = check_options(example, **named)
            fast = build(model, example, options, self._measurements, data=data)._root
        except SparsifyError as error:
            self._dense(*weights, *cloned(inputs))  # a bad input raises here, and is forgotten
            message = f"a part of the model runs as it is, because {error}"
            warnings.warn(message, SparsifyWarning, stacklevel=2)
            return None
        self._measurements, fast.recipe = fast.recipe.measurements, None
        assert isinstance(fast.report, Report)
        entry = reports.Entry(fast.report, self._origins, variant.weights, self._options)
        variant.entries.append(reports.register(entry))
        # Untraced, it would gain nothing, and keep any state in copies of the weights.
        return None if fast.convention is None else fast


def _setting_of(weights: Sequence[Tensor], inputs: Any) -> Any:
    return flatten(inputs, strict=False)[0], autocast_dtype(weights[0].device)


def _forget(segment: "weakref.ref[Segment]", key: tuple[int, ...], _: object) -> None:
    if (alive := segment()) is not None:
        alive._variants.pop(key, None)


class MaskedWeights:
    """What prune hooks set as `weight`, computed again only if it would differ."""

    def __init__(self, piece: Piece, options: Mapping[str, Any]) -> None:
        self._dense = piece.as_function()
        self._uses_marks = not options.get(COMPARE_WEIGHTS, True)
        self._known = WeakIdKeyDictionary()

    def __call__(self, *weights: Tensor) -> tuple[Tensor, ...]:
        needs_grad = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        if needs_grad or not (self._uses_marks and weights[0].is_cpu and _may_use_kernels(weights)):
            return self._dense(*weights)
        results, marks = self._known.get(weights[-1], ((), None))
        if marks is None or marks.touched((*weights, *results)):
            with torch.inference_mode(False), torch.no_grad():
                results = self._dense(*weights)
            self._known[weights[-1]] = results, Marks((*weights, *results))
        return results


def _may_use_kernels(tensors: Sequence[Tensor]) -> bool:
    if not _PLAIN.issuperset(map(type, tensors)) or is_being_transformed() or _is_in_training():
        return False
    # The caller's CUDA graph would go on replaying today's weights.
    return not (tensors[0].is_cuda and torch.cuda.is_current_stream_capturing())


def _is_in_training() -> bool:
    """Of the innermost module being called. The graph shows it only if it has dropout or norms."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not nn.Module._call_impl.__code__:
        frame = frame.f_back
    return frame is not None and frame.f_locals["self"].training


def _outputs_that_need_grad(piece: Piece) -> list[bool] | None:
    """None if `Recomputed` cannot stand in for the piece."""
    inputs, outputs = ([value_of(node) for node in own] for own in (piece.inputs, piece.outputs))
    if not all(isinstance(value, Tensor) for value in outputs) or any(
        isinstance(value, tuple | list) for value in inputs
    ):
        return None
    given = tensors_in([*inputs, *map(value_of, piece.weights)])
    memory = {StorageWeakRef(tensor.untyped_storage()) for tensor in outputs}
    is_shared = any(StorageWeakRef(tensor.untyped_storage()) in memory for tensor in given)
    return None if is_shared or len(memory) < len(outputs) else [t.requires_grad for t in outputs]


def _origins(piece: Piece, roles: dict[fx.Node, Role]) -> dict[str, reports.Origin]:
    positions = {node: index for index, node in enumerate(piece.weights)}
    return {
        child_name(node): reports.Origin.of(
            node, [positions[n] for n in constants_behind([node], roles) if n in positions]
        )
        for node in piece.nodes
    }
