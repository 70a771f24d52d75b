"""Records a model's operators on one batch, so that the run can be repeated a layer at a time.

Each layer must see all the data before the next can. Running the model from its start for each
would take time in the square of its depth.
"""

import collections
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from sparsify.pruning.moments import sample_outputs
from sparsify.pruning.weights import Weight
from sparsify.support import private
from sparsify.support.example import Example
from sparsify.support.modes import Dispatched, Intercepted
from sparsify.support.shelf import Shelf
from sparsify.support.storages import address_of
from sparsify.support.structure import tensors_in

aten = torch.ops.aten
_CONVOLUTIONS = (
    *(aten.conv1d, aten.conv2d, aten._convolution_mode),
    *(aten.conv_transpose1d, aten.conv_transpose2d),
)


class Site(NamedTuple):
    """The filters that one operator reads. Attention may read a third of its weight at a time."""

    weight: Weight
    start: int
    stop: int


@dataclass(frozen=True)
class Value:
    number: int
    rank: int


@dataclass
class Operation:
    func: Any  # None if the results are those of the recorded run
    args: Any
    kwargs: dict[str, Any]
    results: list[Value]
    site: Site | None = None

    @property
    def operands(self) -> list[Any]:
        return private.pytree.tree_leaves((self.args, self.kwargs))


Visitor = Callable[[Operation, Tensor, Tensor, Tensor], None]  # the input, places and targets


class Recording:
    """Make and play it in inference mode, where `linear` and `batch_norm` are one operator each.

    `weights` are by address, and `share` is this batch's of all the data.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Example,
        weights: Mapping[int, Weight],
        share: float,
        shelf: Shelf,
        generator: torch.Generator,
    ) -> None:
        self.operations: list[Operation] = []
        self._weights, self._share, self._shelf, self._generator = weights, share, shelf, generator
        self._values = WeakTensorKeyDictionary()
        self._count = self._position = 0
        shelf.put(self._key("live"), {self._new(t).number: t.clone() for t in batch.tensors})
        # Any function mode makes attention take the path on which its projections show.
        with Intercepted(lambda f, args, kwargs: f(*args, **kwargs)), Dispatched(self._record):
            output = model(*batch.args, **batch.kwargs)
        self.readers: dict[Value, list[Operation | None]] = collections.defaultdict(list)
        self._last_read: dict[int, int] = {}
        for index, operation in enumerate(self.operations):
            for value in (v for v in operation.operands if isinstance(v, Value)):
                self.readers[value].append(operation)
                self._last_read[value.number] = index
        for tensor in filter(self._values.__contains__, tensors_in(output)):
            self.readers[self._values[tensor]].append(None)
        self.last_calls = {o.site.weight: i for i, o in enumerate(self.operations) if o.site}
        self._visited = -1

    def play_to(self, weight: Weight, visit: Visitor) -> None:
        """Shows `visit` each layer's input, and stops just before the last call of `weight`."""
        if (stop := self.last_calls.get(weight, -1)) <= self._visited:
            return
        live = self._shelf.take(self._key("live"))
        for index in range(self._position, stop + 1):
            operation = self.operations[index]
            args, kwargs = private.pytree.tree_map_only(
                Value, lambda value: live[value.number], (operation.args, operation.kwargs)
            )
            if operation.site and index > self._visited:
                visit(operation, args[0], *self._shelf.take(self._key(index)))
            if index == stop:
                break
            if operation.func is None:
                results = self._shelf.take(self._key(index))
            else:
                results = _tensors(operation.func(*args, **kwargs))
            live.update(zip((value.number for value in operation.results), results, strict=True))
            for number in [n for n in live if self._last_read.get(n, -1) <= index]:
                del live[number]
        self._position = self._visited = stop
        self._shelf.put(self._key("live"), live)

    def _key(self, name: Hashable) -> Hashable:
        return self, name

    def _new(self, tensor: Tensor) -> Value:
        self._count += 1
        self._values[tensor] = value = Value(self._count, tensor.dim())
        return value

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket in _CONVOLUTIONS:
            with Dispatched(self._record):
                return func.decompose(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        known = private.pytree.tree_map_only(
            Tensor, lambda t: self._values.get(t, t), (args, kwargs)
        )
        result = func(*args, **kwargs)
        outputs = _tensors(result)
        is_constant = not any(tensor in self._values for tensor in inputs)
        is_view = is_constant and {*map(address_of, outputs)} <= {*map(address_of, inputs)}
        is_literal = func is aten.lift_fresh.default
        if not is_literal and (is_view or not (outputs or func._schema.is_mutable)):
            return result  # a view of a weight follows it as it is pruned
        operation = Operation(func, *known, [self._new(tensor) for tensor in outputs])  # type: ignore[call-arg]
        key = self._key(len(self.operations))
        # Decisions, such as which boxes survive, stay the dense model's, and so do the shapes.
        is_decision = any(t.is_floating_point() for t in inputs) and not all(
            t.is_floating_point() or t.is_complex() for t in outputs
        )
        if is_literal or (is_decision and len(outputs) == 1 and not func._schema.is_mutable):
            operation = Operation(None, (), {}, operation.results)
            self._shelf.put(key, [tensor.clone() for tensor in outputs])
        elif func in (aten.convolution.default, aten.linear.default) and result.numel():
            operation.site = self._site(args[1])
            if operation.site:
                self._shelf.put(key, sample_outputs(args, result, self._share, self._generator))
        self.operations.append(operation)
        return result

    def _site(self, used: Tensor) -> Site | None:
        if (weight := self._weights.get(address_of(used))) is None:
            return None
        whole = weight.stored
        if used.shape == whole.shape and used.stride() == whole.stride():
            return Site(weight, 0, len(whole))
        is_rows = used.dim() == 2 and used.shape[1:] == whole.shape[1:]
        if not (is_rows and used.is_contiguous() and whole.is_contiguous()):
            return None
        start = int(used.storage_offset() - whole.storage_offset()) // whole.shape[1]
        return Site(weight, start, start + len(used))


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in private.pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
