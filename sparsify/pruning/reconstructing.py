"""Prunes a copy of the model layer by layer, each on what the pruned layers before it give."""

import collections
import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sparsify.calibration.data import Batches
from sparsify.calibration.progress import progress_bar
from sparsify.capture.copying import baked_copy
from sparsify.errors import SparsifyError, SparsifyWarning
from sparsify.pruning.moments import Moments, patches
from sparsify.pruning.patterns import Sparsity
from sparsify.pruning.recording import Operation, Recording, Site, Value, aten
from sparsify.pruning.solving import Problem
from sparsify.pruning.weights import Weight
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.support.log import logger
from sparsify.support.shelf import Shelf
from sparsify.support.storages import address_of

_MOST_TERMS = 16_384  # of one filter; their Gram matrix takes a gigabyte
_MOST_OPERATIONS = 150_000  # of all batches' recordings, which stay in memory at 3 KB each
_CHECKED_SHARE = 0.005  # of the places that are sampled
_PLAYING_ERROR = 0.2  # well above bfloat16's rounding


@dataclass(frozen=True)
class Fit:
    """One site's problem, and the tensors of the copy that its solution goes into."""

    site: Site
    problem: Problem
    offset: Tensor | None  # the layer's bias, or the running mean of the norm that follows it
    sign: int

    @property
    def rows(self) -> Tensor:
        return self.site.weight.stored[self.site.start : self.site.stop]

    def write(self, filters: Tensor) -> None:
        self.rows.copy_(self.site.weight.from_filters(filters))
        if self.offset is not None:
            self.offset.add_(self.problem.shift(filters).to(self.offset.dtype), alpha=self.sign)


def working_copy(model: nn.Module) -> nn.Module:
    return baked_copy(model).eval()


class Walk:
    """Goes through the layers of a copy of the model in the order in which they run.

    `fitted` are the weights that it will stop at. `effort` scales how many places are sampled.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Iterable[Weight],
        batches: Batches,
        indices: Sequence[int],
        shelf: Shelf,
        progress: bool | None,
        effort: float = 1.0,
    ) -> None:
        self.twin = working_copy(model)
        self.own = {weight: weight.within(self.twin) for weight in weights}
        self.sources = _unshared_tensors(model, self.twin)
        candidates = {}
        for weight, own in self.own.items():
            holders = sum(p is weight.stored for m in model.modules() for p in m.parameters(False))
            if holders > 1:  # tied, as to an embedding, which must not change with it
                setattr(own.module, own.name, nn.Parameter(own.stored.clone(), False))
            elif own.as_filters(own.stored)[0].numel() <= _MOST_TERMS:
                candidates[address_of(own.stored)] = own
        self._rehearse = Rehearsal(None)
        self._recordings: list[Recording] = []
        generator = torch.Generator().manual_seed(0)

        def record(index: int, share: float) -> Recording:
            with self._rehearse(), torch.inference_mode(), batches.blaming(index) as batch:
                return Recording(self.twin, batch, candidates, share, shelf, generator)

        trial = record(indices[0], _CHECKED_SHARE)
        unfaithful = self._played_wrongly(trial)
        candidates = {key: own for key, own in candidates.items() if own not in unfaithful}
        if (count := max(1, _MOST_OPERATIONS // (1 + len(trial.operations)))) < len(indices):
            logger.info("fitting on %d of the %d batches, evenly spaced", count, len(indices))
            indices = [indices[place * len(indices) // count] for place in range(count)]
        total = sum(batches.sizes[index] for index in indices)
        with progress_bar(progress, "Running the dense model", len(indices)) as step:
            for index in indices:
                self._recordings.append(record(index, effort * batches.sizes[index] / total))
                step()
        self._survey()

    def __iter__(self) -> Iterator[tuple[Weight, list[Fit]]]:
        """What the caller writes into a layer is what the next ones see."""
        moments: dict[Site, Moments] = {}
        waiting = {self.own[weight] for weight in self.fitted}

        def visit(operation: Operation, x: Tensor, places: Tensor, targets: Tensor) -> None:
            if (site := operation.site) and site.weight in waiting:
                own = moments.setdefault(site, Moments(site.weight.groups))
                own.add(operation.args, x, places, targets)

        for weight in self.fitted:
            own = self.own[weight]
            with self._rehearse(), torch.inference_mode():
                for recording in self._recordings:
                    recording.play_to(own, visit)
            waiting.remove(own)
            yield weight, [self._fit(site, moments.pop(site)) for site in self._sites[own]]

    @contextlib.contextmanager
    def trying(self, fits: Sequence[Fit], solutions: Sequence[Tensor]) -> Iterator[None]:
        changed = [t for fit in fits for t in (fit.rows, fit.offset) if t is not None]
        before = [tensor.clone() for tensor in changed]
        for fit, filters in zip(fits, solutions, strict=True):
            fit.write(filters)
        yield
        for tensor, old in zip(changed, before, strict=True):
            tensor.copy_(old)

    def _played_wrongly(self, recording: Recording) -> set[Weight]:
        """The layers after work that no operator shows, as by NumPy or a kernel of the model's."""
        found = set()

        def visit(operation: Operation, x: Tensor, places: Tensor, targets: Tensor) -> None:
            assert operation.site is not None
            weight = operation.site.weight
            filters = weight.as_filters(operation.args[1]).float().flatten(1)
            rows = patches(operation.args, x, places).unflatten(1, (weight.groups, -1))
            outputs = torch.einsum("ngt,gft->ngf", rows, filters.unflatten(0, (weight.groups, -1)))
            error, size = (outputs.flatten(1) - targets).norm(), targets.norm()
            if size.isfinite() and not error <= _PLAYING_ERROR * size:
                found.add(weight)

        if recording.last_calls:
            with self._rehearse(), torch.inference_mode():
                recording.play_to(
                    max(recording.last_calls, key=recording.last_calls.__getitem__), visit
                )
        return found

    def _survey(self) -> None:
        sites: dict[Weight, set[Site]] = collections.defaultdict(set)
        self._biases: dict[Site, list[object]] = collections.defaultdict(list)
        self._norms: dict[Site, list[Operation | None]] = collections.defaultdict(list)
        self._readers: dict[int, set[Site | None]] = collections.defaultdict(set)
        order: dict[Weight, int] = {}
        for recording in self._recordings:
            owners: dict[int, Site] = {}
            for operation in recording.operations:
                if site := operation.site:
                    sites[site.weight].add(site)
                    self._biases[site].append((*operation.args, None)[2])
                    self._norms[site].append(norm := _norm_after(operation, recording))
                    owners[id(norm)] = site
                for tensor in operation.operands:
                    if isinstance(tensor, Tensor) and address_of(tensor):
                        self._readers[tensor.data_ptr()].add(site or owners.get(id(operation)))
            for weight, index in recording.last_calls.items():
                order[weight] = max(index, order.get(weight, 0))
        self._sites = {w: sorted(own, key=lambda site: site.start) for w, own in sites.items()}
        covered = [w for w, own in self.own.items() if _covers(self._sites.get(own, []))]
        self.fitted = sorted(covered, key=lambda weight: order[self.own[weight]])

    def _fit(self, site: Site, moments: Moments) -> Fit:
        dense = site.weight.as_filters(site.weight.stored[site.start : site.stop])
        norms = self._norms[site]
        mean = self._exclusive(site, [norm and norm.args[3] for norm in norms])
        bias = self._exclusive(site, self._biases[site])
        gains = dense.new_ones(len(dense), dtype=torch.float32)
        if mean is not None and norms[0] is not None:
            _, scale, _, _, variance, _, _, epsilon = norms[0].args[:8]
            if isinstance(variance, Tensor) and not isinstance(scale, Value):
                gains = (variance.float() + epsilon).rsqrt() * (1 if scale is None else scale.abs())
        offset, sign = (mean, -1) if bias is None else (bias, 1)
        problem = Problem(moments, dense, gains, is_centred=offset is not None)
        if not problem.is_finite:
            raise SparsifyError(
                f"the model gives NaN or infinity at {str(site.weight)!r} on this data; check its "
                "weights and the preprocessing, or prune it in float32"
            )
        return Fit(site, problem, offset, sign)

    def _exclusive(self, site: Site, seen: Sequence[object]) -> Tensor | None:
        """The tensor of the model that every call of this site reads, if nothing else does."""
        tensors = [tensor for tensor in seen if isinstance(tensor, Tensor)]
        if len(tensors) < len(seen) or len({tensor.data_ptr() for tensor in tensors}) != 1:
            return None
        is_own = self._readers[tensors[0].data_ptr()] == {site}
        return tensors[0] if is_own and address_of(tensors[0]) in self.sources else None


def reconstruct(
    model: nn.Module, plan: Mapping[Weight, Sparsity], batches: Batches, progress: bool | None
) -> tuple[dict[Weight, Tensor], dict[Tensor, Tensor]]:
    """The masks, and new values for the model's tensors. The model itself is not changed."""
    masks: dict[Weight, Tensor] = {}
    values: dict[Tensor, Tensor] = {}
    with Shelf() as shelf:
        walk = Walk(model, plan, batches, range(len(batches)), shelf, progress)
        for weight in (weight for weight in plan if weight not in walk.fitted):
            masks[weight] = weight.largest(plan[weight])
            walk.own[weight].stored.mul_(masks[weight])
        if masks:
            warnings.warn(
                f"{', '.join(map(str, masks))}: pruned by magnitude alone, because the data does "
                "not reach the stored weight through torch's operators, or it is tied to another, "
                f"or a filter has over {_MOST_TERMS:,} weights; to keep one dense, name it in skip",
                SparsifyWarning,
                stacklevel=3,
            )
        with progress_bar(progress, "Pruning layers", len(walk.fitted)) as step:
            for weight, fits in walk:
                parts = []
                for fit in fits:
                    filters, kept = fit.problem.solve(plan[weight])
                    fit.write(filters)
                    parts.append(weight.from_filters(kept))
                    if fit.offset is not None:
                        source, changed = walk.sources[address_of(fit.offset)]
                        values[source] = changed
                masks[weight], new = torch.cat(parts), walk.own[weight].stored
                if not new.isfinite().all():
                    raise SparsifyError(f"{weight} overflows {new.dtype}; prune it in float32")
                values[weight.stored] = new.where(weight.values * masks[weight] != 0, weight.stored)
                step()
    return masks, values


def _unshared_tensors(model: nn.Module, twin: nn.Module) -> dict[int, tuple[Tensor, Tensor]]:
    """The model's tensor and the copy's, by the address of the copy's."""
    own, copied = (
        dict(itertools.chain(m.named_parameters(), m.named_buffers())) for m in (model, twin)
    )
    counts = collections.Counter(map(address_of, copied.values()))
    pairs = ((own[name], tensor) for name, tensor in copied.items() if name in own)
    return {address_of(pair[1]): pair for pair in pairs if counts[address_of(pair[1])] == 1}


def _norm_after(layer: Operation, recording: Recording) -> Operation | None:
    """The batch norm that alone reads the layer's output."""
    readers = recording.readers[layer.results[0]]
    norm = readers[0] if len(readers) == 1 else None
    if norm is None or norm.func is not aten.batch_norm.default or norm.args[5]:
        return None
    # A Linear's filters are the norm's channels only in a matrix.
    return norm if layer.func is aten.convolution.default or layer.results[0].rank == 2 else None


def _covers(sites: list[Site]) -> bool:
    if not sites:
        return False
    ends = [0, *(site.stop for site in sites)]
    return ends == [*(site.start for site in sites), len(sites[0].weight.stored)]
