"""The GraphModule that `compile` and `load` return."""

import contextlib
import gc
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch
from torch import Tensor, fx, nn

from sparsify.errors import SparsifyError, SparsifyWarning, one_line
from sparsify.kernels.csr.cpu.buffers import POOL
from sparsify.runtime.convention import Convention, autocast_dtype
from sparsify.runtime.functions import AssumptionFailed
from sparsify.runtime.guard import Guard
from sparsify.runtime.layers import Region, hook_tables, nearest
from sparsify.runtime.partition import with_replays
from sparsify.runtime.portability import Portable
from sparsify.runtime.python_part import PythonPart, WholeModel
from sparsify.runtime.replay import Pool, Replayed, is_only_thread
from sparsify.runtime.source import Source
from sparsify.runtime.spilling import dismiss_threads, return_freed_memory, spill
from sparsify.runtime.taping import taped_twins
from sparsify.runtime.workspaces import release_workspaces
from sparsify.structure import build

if TYPE_CHECKING:
    from sparsify.reporting.data import Report

_POOLED_TENSORS = 8  # of the largest size that the model was tuned for


class Scheduled(Protocol):
    """A faster way to run a graph, at one size of input."""

    @property
    def is_replayed(self) -> bool: ...

    def twin(self, part: "CompiledModule") -> fx.GraphModule: ...


class CompiledModule(Portable):
    """A graph over flat tensors, called like the module that it was traced from.

    The model is one of these. So is each traced part inside a module that stayed Python.
    """

    path: str = ""
    convention: Convention | None = None  # None if the model itself stayed Python
    source: Source | None = None
    python_model: nn.Module | None = None  # the copy that holds the Python parts, if any
    guard: Guard | None = None  # only where Python code runs too
    source_digest: str | None = None  # of the source's weights, if this was loaded without them
    is_pure = False  # running the graph changes nothing, so it may be abandoned halfway
    forgives_errors = True  # the source answers a call on which a pure graph raises
    prefers_source: dict[tuple[int], bool]  # by the first input's leading size
    schedules: dict[tuple[int, int], Scheduled]  # by `input_size`
    nested: tuple["CompiledModule", ...] = ()
    device = torch.device("cpu")
    uses_cuda_graphs = False
    tuned_inputs: Sequence[Any] = ()  # for each batch size, each input's shape and order of axes
    report: "Report | None" = None
    recipe: Any = None  # what `refit` needs to compile the same way again
    twins: dict[tuple[int, int], Callable[..., Any]]  # what runs, unless a layer has a hook
    run_graph: Callable[..., Any]
    _hooks: Sequence[dict[Any, Any]] = ()
    _has_warned = False

    def __init__(
        self, root: nn.Module | dict[str, Any], graph: fx.Graph, class_name: str = "Compiled"
    ) -> None:
        super().__init__(root, graph, class_name)
        self.prefers_source = {}
        self.training = False

    @staticmethod
    def around(model: nn.Module) -> "CompiledModule":
        graph = fx.Graph()
        arguments = (graph.placeholder("args"), graph.placeholder("kwargs"))
        graph.output(graph.call_module("model", arguments))
        return CompiledModule({"model": WholeModel(model)}, graph)

    @property
    def parts(self) -> tuple["CompiledModule", ...]:
        """Every traced graph in the model."""
        return self.nested if self.convention is None else (self, *self.nested)

    @property
    def calls_python(self) -> bool:
        return any(isinstance(child, PythonPart | WholeModel) for child in self.children())

    def keep_python_model(self, model: nn.Module) -> None:
        vars(self)["python_model"] = model  # not as a child: only parts of it run

    def regions(self) -> Iterator[tuple[fx.Node, Region]]:
        for node in self.graph.nodes:
            module = self._modules.get(node.target) if node.op == "call_module" else None
            if isinstance(module, Region):
                yield node, module

    def recompile(self) -> Any:
        code = super().recompile()
        # fx gives each instance a class of its own, and has just put the graph's code there.
        own_class: Any = type(self)
        own_class.run_graph, own_class.forward = own_class.forward, CompiledModule._dispatch
        self._forget_shortcuts()
        return code

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module | Tensor):
            self._note_replacement(name)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._note_replacement(name)
        super().add_module(name, module)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._note_replacement(name)
        super().register_buffer(name, tensor, persistent)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._note_replacement(name)
        super().register_parameter(name, param)

    def _note_replacement(self, name: str) -> None:
        if vars(self).get("twins") and any(node.target == name for node in self.graph.nodes):
            self._forget_shortcuts()

    def _forget_shortcuts(self) -> None:
        """They follow the graph, its layers and its constants as they were."""
        self.schedules, self.twins = {}, {}

    @contextlib.contextmanager
    def warming_up(self, cuda_graphs: bool, calibrated_sizes: int) -> Iterator[None]:
        """Turns schedules on, and CUDA graphs if wanted. Calls inside record those, whatever other
        threads run."""
        self.uses_cuda_graphs, pool = cuda_graphs, Pool()
        replays = cuda_graphs and self.device.type == "cuda"
        for part in self.parts:
            part._build_twins(pool if replays else None, calibrated_sizes)
        yield
        pool.is_warming_up = False

    def record(self, tensors: list[Tensor]) -> None:
        """Records the CUDA graphs for inputs like these; a signature's second call does that."""
        for _ in range(2):
            self._twin_for(tensors)(*tensors)

    def release_spare_memory(self) -> None:
        """Python parts may read any weight, so only a model without them gives up its own."""
        if self.device.type == "cpu":
            # CPU kernels run from packed copies. This comes first: the source may share a weight.
            spill(region.weight for part in self.parts for _, region in part.regions())
        is_needed = any(self.prefers_source.values()) or self.calls_python
        if self.source is not None and not is_needed:
            self.source.park([*self.parameters(), *self.buffers()])
        if self.device.type == "cpu":
            POOL.release()
            plans = (p for q in self.parts for _, r in q.regions() for p in r.plans.values())
            shapes = (s for p in plans for s in (p.layer.input_shape, p.layer.output_shape))
            POOL.reserve(self, _POOLED_TENSORS * 4 * max(map(math.prod, shapes), default=0))
            return_freed_memory()
        elif self.device.type == "cuda":
            if self.uses_cuda_graphs and is_only_thread():
                # Running the source left one, and no graph can be captured on this stream.
                release_workspaces([torch.cuda.default_stream(self.device)])
            gc.collect()
            torch.cuda.empty_cache()
        dismiss_threads()

    def _build_twins(self, pool: Pool | None, calibrated_sizes: int) -> None:
        def runner(graph: fx.GraphModule, is_replayed: bool, sizes: int) -> Callable[..., Any]:
            if pool is None or not is_replayed:
                return graph.forward
            twin = with_replays(graph, self.device, pool)
            for run in twin.children():
                if isinstance(run, Replayed):
                    run.limit += sizes
            return twin.forward

        self.twins = {
            size: runner(schedule.twin(self), schedule.is_replayed, 1)
            for size, schedule in self.schedules.items()
        }
        if pool is not None and not self.twins:
            self.twins = {(1, 1): runner(self, True, calibrated_sizes)}
        elif self.device.type == "cpu" and not self.twins:
            self.twins = taped_twins(self)
        self._hooks = hook_tables(region for _, region in self.regions())

    def _dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        convention = self.convention
        if convention is None:
            return self.run_graph(args, kwargs)
        tensors = convention.match(args, kwargs)
        if isinstance(tensors, str):
            return self._run_source(tensors, args, kwargs)
        if self.guard is not None and not self.guard.holds():
            return self._run_source("Python code has changed what was traced", args, kwargs)
        run = self.run_graph
        if autocast_dtype(convention.device) != convention.autocast:
            if self.source is not None or convention.fixes_dtypes:
                return self._run_source("autocast differs from when it was compiled", args, kwargs)
        elif self.source is not None and self._source_is_preferred(tensors):
            return self.source(*args, **kwargs)
        elif self.twins and not any(self._hooks):
            run = self._twin_for(tensors)
        try:
            result = run(*tensors)
        except AssumptionFailed as failure:
            if not self.is_pure:
                raise SparsifyError(f"the input fails the model's own check {failure}") from None
            difference = f"the input's shape takes another path {failure}"
        except RuntimeError as error:
            # The source may catch this error itself; if not, it raises it in its own words.
            may_retry = self.is_pure and self.forgives_errors and self.source is not None
            if not may_retry or isinstance(error, torch.OutOfMemoryError):
                raise
            difference = f"the graph raised {one_line(error)}"
        else:
            return build(convention.result, result if type(result) is tuple else (result,))
        return self._run_source(difference, args, kwargs)

    def _twin_for(self, tensors: list[Tensor]) -> Callable[..., Any]:
        twins = self.twins
        if len(twins) == 1:
            return next(iter(twins.values()))
        size = input_size(tensors)
        return twins.get(size) or twins[nearest(twins, size)]

    def _source_is_preferred(self, tensors: list[Tensor]) -> bool:
        choices = self.prefers_source
        return any(choices.values()) and choices[nearest(choices, leading_size(tensors))]

    def _run_source(self, difference: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.source is None:
            raise SparsifyError(
                f"this call needs the source model, because {difference}; call it like the "
                "example, or use sparsify.load(path, model=...) with the model and the weights "
                "that were compiled"
            )
        result = self.source(*args, **kwargs)
        # Only the model itself warns, and only it has a report.
        if self.report is not None and not (self._has_warned or torch.compiler.is_compiling()):
            self._has_warned = True
            warnings.warn(
                f"this call ran the source model, because {difference}; compile for such calls too",
                SparsifyWarning,
                stacklevel=2,
            )
        return result

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise SparsifyError(
                "a compiled model cannot be trained, because its norms are folded and its weights "
                "packed; train the source model, then compile it again"
            )
        return self


def leading_size(tensors: list[Tensor] | tuple[Tensor, ...]) -> tuple[int]:
    return (max(1, next((len(tensor) for tensor in tensors if tensor.dim()), 1)),)


def input_size(tensors: Sequence[Tensor]) -> tuple[int, int]:
    """The first input's leading size, and the elements of each of its rows."""
    first = next((tensor for tensor in tensors if tensor.dim() and tensor.numel()), None)
    return (1, 1) if first is None else (len(first), first.numel() // len(first))


def compiled(value: object, function: str) -> CompiledModule:
    if not isinstance(value, CompiledModule) or value.report is None:
        raise SparsifyError(
            f"sparsify.{function} needs what sparsify.compile or sparsify.load returned, "
            f"got a {type(value).__name__}; compile the model first, with sparsify.compile"
        )
    return value
