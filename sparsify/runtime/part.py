"""A compiled graph, and the choice on each call between it and the source model."""

import contextlib
import functools
import gc
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsify.errors import SparsifyError, SparsifyWarning, is_out_of_memory, one_line
from sparsify.kernels.cpu.buffers import POOL
from sparsify.reporting.data import QuantisationReport
from sparsify.reporting.report import Report
from sparsify.runtime.convention import Convention
from sparsify.runtime.cuda_graphs import has_graphs, is_only_thread, release_idle_workspaces
from sparsify.runtime.functions import AnotherPath, AssumptionFailed, assume
from sparsify.runtime.guard import Guard
from sparsify.runtime.layers import CompiledLayer, hook_tables, nearest
from sparsify.runtime.overrides import Override, own_method
from sparsify.runtime.program import ANY_SIZE, Program, Size
from sparsify.runtime.python_part import Journal, PythonPart, WholeModel, replaying
from sparsify.runtime.replay import Lanes
from sparsify.runtime.source import Source, SourceModel
from sparsify.runtime.source_cache import Cache, SourceCache, remember
from sparsify.runtime.watched import ReadOnly
from sparsify.support.modes import autocast_dtype, has_global_hooks, refuse_torch_export
from sparsify.support.spilling import dismiss_threads, return_freed_memory, spill
from sparsify.support.structure import Slot, build

_POOLED_TENSORS = 8  # of the largest size that the model was tuned for
_OTHER_CALL = "call it like the example, or compile for such calls too"
_OTHER_PATH = "call it like the example, or compile with every_branch=True"
_CHANGED = "undo the change, or call sparsify.refit(fast) to compile it in"


class Observer:
    """A hook of sparsify's own, which changes nothing and so need not fire."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        self._function(*args)


class TracedPart(fx.GraphModule):
    """A graph over flat tensors, called like the module that it was traced from.

    The model's root is one of these. So is each traced part inside a module that stayed Python.
    Users hold a `StandIn` for the root.
    """

    path: str = ""
    is_traced = True  # False for the root of a model that itself stayed Python
    convention: Convention | None = None
    source_model: SourceModel | None = None
    source: Source | None = None  # None if that is missing, or is not what the graph computes
    guard: Guard | None = None
    source_digest: str | None = None  # of the source's weights, if this was loaded without them
    assumed_names: frozenset[str] = frozenset()  # the source's attributes that any graph read
    plain_attributes: nn.Module | None = None  # has the source's, if that is missing
    is_pure = False  # running the graph changes nothing
    may_restart = False  # only its Python parts change anything, so it may be abandoned halfway
    is_edited = False
    is_compiling = False  # then nothing warns, and global hooks count for nothing
    last_fallback: str | None = None  # why the source last answered a call, if it has
    forgives_errors = True  # the source answers a call on which the graph raises
    prefers_source: dict[tuple[int], bool]  # by the first input's leading size
    programs: dict[Size, Program]  # by `input_size`
    nested: tuple["TracedPart", ...] = ()
    device = torch.device("cpu")
    uses_cuda_graphs = False
    tuned_inputs: Sequence[Any] = ()  # for each batch size, each input's shape and order of axes
    report: Report | None = None
    quantisation: QuantisationReport | None = None  # only with `dtype=torch.int8`
    recipe: Any = None  # what `refit` needs to compile the same way again
    origin: tuple[str, str] | None = None  # the document before the first move, and a digest
    runners: dict[Size, Callable[..., Any]]  # what runs, unless a layer has a hook
    run_graph: Callable[..., Any]
    calls_python: bool
    is_specialised: bool  # it holds for some shapes only
    has_warned: list[bool]  # shared by all parts
    _hooks: Sequence[dict[Any, Any]] = ()

    def __init__(
        self, root: nn.Module | dict[str, Any], graph: fx.Graph, class_name: str = "Compiled"
    ) -> None:
        super().__init__(root, graph, class_name)
        self.prefers_source, self.has_warned = {}, []
        self.training = False

    @staticmethod
    def around(model: nn.Module, name: str) -> "TracedPart":
        graph = fx.Graph()
        arguments = (graph.placeholder("args"), graph.placeholder("kwargs"))
        graph.output(graph.call_module(name, arguments))
        root = TracedPart({name: WholeModel(model)}, graph)
        root.is_traced = False
        return root

    @property
    def parts(self) -> tuple["TracedPart", ...]:
        """Every traced graph in the model."""
        return (self, *self.nested) if self.is_traced else self.nested

    @property
    def python_model(self) -> nn.Module | None:
        """The copy that holds the Python parts, if there are any."""
        return self.source_model.model if self.source_model and self.calls_python else None

    def layers(self) -> Iterator[tuple[fx.Node, CompiledLayer]]:
        for node in self.graph.nodes:
            module = self._modules.get(node.target) if node.op == "call_module" else None
            if isinstance(module, CompiledLayer):
                yield node, module

    @property
    def caches(self) -> list[SourceCache]:
        return [child for child in self.children() if isinstance(child, SourceCache)]

    def adopt(self, whole: SourceModel) -> None:
        """Makes `whole` the model's copy of its source, whose modules then run their graphs."""
        self.source_model = whole
        for part in self.parts:
            part.has_warned = self.has_warned
            whole.guards += [part.guard] if part.guard else []
            if (part is not self or whole.has_weights) and not part.is_edited:
                module = whole.model.get_submodule(part.path)
                part.source = Source(whole, module, own_method(module, "forward"))
                Override.install(module, "forward", part.forward)
                for cache in (child for child in part.children() if isinstance(child, Cache)):
                    cache.keep_in(whole.model)
        if self.calls_python or any(guard.is_unmatched for guard in whole.guards):
            whole.expose()

    def recompile(self) -> Any:
        code = super().recompile()
        # fx gives each instance a class of its own, and has just put the graph's code there.
        own_class: Any = type(self)
        own_class.run_graph, own_class.forward = own_class.forward, TracedPart._dispatch
        del own_class.__call__  # it prints the graph's code at any error
        self.programs, self.runners = {}, {}
        self.calls_python = any(isinstance(m, PythonPart | WholeModel) for m in self.children())
        self.is_specialised = any(node.target in (assume, remember) for node in self.graph.nodes)
        return code

    def __reduce__(self) -> Any:
        raise SparsifyError(
            "a part of a compiled model cannot be copied by itself; use the whole model that "
            "sparsify.compile returned"
        )

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__reduce__()

    def _recompile_submodules(self) -> list[Any]:
        return []  # a user's own graphs are not ours to touch

    def note_edit(self) -> None:
        """The graph has parted from its source, and from all that was planned for it."""
        self.is_edited, self.source = True, None
        self.programs, self.runners, self.prefers_source = {}, {}, {}

    @contextlib.contextmanager
    def warming_up(self, cuda_graphs: bool) -> Iterator[None]:
        """Turns programs on, and CUDA graphs if wanted. Calls inside record those, whatever other
        threads run."""
        self.uses_cuda_graphs, lanes = cuda_graphs, Lanes(self.device)
        replays = cuda_graphs and has_graphs(self.device)
        for part in self.parts:
            part._build_runners(lanes if replays else None)
        yield
        lanes.is_warming_up = False

    @contextlib.contextmanager
    def run_by(self, runner: Callable[..., Any]) -> Iterator[None]:
        """Inside, `runner(part, *tensors)` answers for the graph of each part of the model."""
        try:
            for part in self.parts:
                part.runners = {ANY_SIZE: functools.partial(runner, part)}
            yield
        finally:
            for part in self.parts:
                part.runners = {}

    def record(self, tensors: list[Tensor]) -> None:
        """Records the CUDA graphs for inputs like these; a signature's second call does that."""
        for _ in range(2):
            self.runner_for(tensors)(*tensors)

    def finish(self) -> None:
        """Gives back what only compiling or loading needed, and makes the weights read-only."""
        modules = [layer for part in self.parts for _, layer in part.layers()]
        if self.device.type == "cpu":
            # CPU kernels run from packed copies. This comes first: the source may share a weight.
            spill(layer.weight for layer in modules)
        if self.source_model is not None and not any(self.prefers_source.values()):
            cached = (t for part in self.parts for cache in part.caches for t in cache.tensors())
            self.source_model.park([*self.parameters(), *self.buffers(), *cached])
        for part in self.parts:
            part.is_compiling = False
            for name, tensor in part._buffers.items():
                part._buffers[name] = (
                    tensor if tensor is None else ReadOnly(repr(name)).view_of(tensor)
                )
        for layer in modules:
            layer.seal(() if self.source_model else self.assumed_names)
        if self.device.type == "cpu":
            POOL.release()
            layers = [plan.layer for layer in modules for plan in layer.plans.values()]
            shapes = (shape for k in layers for shape in (k.input_shape, k.output_shape))
            POOL.reserve(self, _POOLED_TENSORS * 4 * max(map(math.prod, shapes), default=0))
            return_freed_memory()
        elif self.device.type == "cuda":
            if self.uses_cuda_graphs and is_only_thread():
                release_idle_workspaces(self.device)
            gc.collect()
            torch.cuda.empty_cache()
        dismiss_threads()

    def _build_runners(self, lanes: Lanes | None) -> None:
        # Without fusion, a CPU still has a program for each batch, since each has its own kernels.
        first = next((layer for _, layer in self.layers() if layer.plans), None)
        sizes = [(batch, 1) for batch, _, _ in first.plans] if first and lanes is None else []
        programs = self.programs.values() or map(Program, sizes or [ANY_SIZE])
        self.runners = {p.size: p.runner(self, self.device, lanes) for p in programs}
        self._hooks = hook_tables(layer for _, layer in self.layers())

    def _dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        convention = self.convention
        if convention is None:
            return self.run_graph(args, kwargs)
        tensors = convention.match(args, kwargs)
        if isinstance(tensors, str):
            return self._run_source(tensors, _OTHER_CALL, args, kwargs)
        if self.guard is not None and (changed := self.guard.changes()):
            return self._run_source(f"{changed[0]} has changed", _CHANGED, args, kwargs)
        run, is_hooked = self.run_graph, any(self._hooks)
        if is_hooked and has_global_hooks() and self.source and not self.is_compiling:
            return self._run_source("a hook is set for all modules", "remove it", args, kwargs)
        if autocast_dtype(convention.device) != convention.autocast:
            if self.source is not None or convention.fixes_dtypes:
                return self._run_source("autocast differs", _OTHER_CALL, args, kwargs)
        elif self.source is not None and self._source_is_preferred(tensors):
            return self._run_preferred_source(self.source, args, kwargs)
        elif self.runners and not is_hooked:
            run = self.runner_for(tensors)
        journal = Journal(self.guard) if self.calls_python else None
        try:
            if journal is None:
                result = run(*tensors)
            else:
                with journal:
                    result = run(*tensors)
        except Exception as error:
            cause = self._why_source(error, journal)
            fix = _OTHER_PATH if isinstance(error, AnotherPath) else _OTHER_CALL
        else:
            if type(result) is Tensor and type(convention.result) is Slot:
                return result
            return build(convention.result, result if type(result) is tuple else (result,))
        with replaying(journal.calls if journal else ()):
            return self._run_source(cause, fix, args, kwargs)

    def _why_source(self, error: Exception, journal: Journal | None) -> str:
        """The source may handle an error itself. If not, it raises it in its own words."""
        is_assumption = isinstance(error, AssumptionFailed)
        is_final = isinstance(error, SparsifyError | Warning) or is_out_of_memory(error)
        if is_final or not (is_assumption or self.forgives_errors):
            raise error
        cause = str(error) if is_assumption else f"the graph raised {one_line(error)}"
        may_restart = self.may_restart and (journal is None or journal.may_start_again())
        if may_restart and self.source is not None and not self._has_own_hooks():
            return cause
        message = self._refusal(cause)
        if not may_restart:
            message = (
                f"{cause}, and the call has had effects by then, so the source model cannot take "
                "it over; compile with an example like this call"
            )
        if is_assumption:
            raise SparsifyError(message) from None
        try:
            both = type(type(error).__name__, (SparsifyError, type(error)), {})(message)
        except TypeError:
            both = SparsifyError(message)
        raise both from error  # callers that catch the source's own error still do

    def runner_for(self, tensors: list[Tensor]) -> Callable[..., Any]:
        runners = self.runners
        if len(runners) <= 1:
            return next(iter(runners.values()), self.run_graph)
        size = input_size(tensors)
        return runners.get(size) or runners[nearest(runners, size)]

    def _source_is_preferred(self, tensors: list[Tensor]) -> bool:
        choices = self.prefers_source
        if True not in choices.values():
            return False
        return choices[nearest(choices, leading_size(tensors))] and not self._has_own_hooks()

    def _run_preferred_source(self, source: Source, args: Any, kwargs: dict[str, Any]) -> Any:
        # Unless shapes can lead it elsewhere, it does what was traced, and so changes nothing.
        if self.is_specialised and not self.is_compiling:
            source.whole.expose()
        source.whole.unpark()
        return source.forward(*args, **kwargs)

    def _has_own_hooks(self) -> bool:
        """Whether a user has hooked a compiled layer, which the source knows nothing of."""
        hooks = (hook for table in self._hooks[2:] for hook in table.values())
        return not all(isinstance(hook, Observer) for hook in hooks)

    def _refusal(self, cause: str) -> str:
        fix = "use sparsify.load(path, model=...) with the model and the weights that were compiled"
        if self.is_edited:
            fix = "make the edit in the source model and compile that, since it lacks the graph's"
        elif self.source is not None:
            fix = "remove the hooks on compiled layers, which it would not run"
        return (
            f"this call needs the source model, because {cause}; call it like the example, or {fix}"
        )

    def _run_source(self, cause: str, fix: str, args: Any, kwargs: dict[str, Any]) -> Any:
        refuse_torch_export()
        if self.source is None or (any(self._hooks) and self._has_own_hooks()):
            raise SparsifyError(self._refusal(cause))
        self.source.whole.expose()
        self.last_fallback = cause
        result = self.source.forward(*args, **kwargs)
        if not (self.has_warned or self.is_compiling or torch.compiler.is_dynamo_compiling()):
            self.has_warned.append(True)
            subject = f"the source of {self.path!r}" if self.path else "the source model"
            warnings.warn(
                f"this call ran {subject}, because {cause}; {fix}", SparsifyWarning, stacklevel=2
            )
        return result


def leading_size(tensors: list[Tensor] | tuple[Tensor, ...]) -> tuple[int]:
    return (max(1, next((len(tensor) for tensor in tensors if tensor.dim()), 1)),)


def input_size(tensors: Sequence[Tensor]) -> tuple[int, int]:
    """The first input's leading size, and the elements of each of its rows."""
    first = next((tensor for tensor in tensors if tensor.dim() and tensor.numel()), None)
    return (1, 1) if first is None else (len(first), first.numel() // len(first))
