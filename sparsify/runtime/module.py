"""The GraphModule that `compile` and `load` return."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as torch_module

from sparsify.errors import SparsifyError, SparsifyWarning, one_line
from sparsify.kernels.csr.cpu.buffers import POOL
from sparsify.runtime.convention import Convention, autocast_dtype
from sparsify.runtime.functions import AssumptionFailed
from sparsify.runtime.guard import Guard
from sparsify.runtime.layers import Region, nearest
from sparsify.runtime.partition import with_replays
from sparsify.runtime.python_part import PythonPart, WholeModel
from sparsify.runtime.replay import Pool, Replayed
from sparsify.runtime.source import Source
from sparsify.runtime.spilling import return_freed_memory, spill
from sparsify.structure import build

if TYPE_CHECKING:
    from sparsify.reporting.data import Report


class CompiledModule(fx.GraphModule):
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
    prefers_source: dict[tuple[int], bool]  # by the first input's leading size
    nested: tuple["CompiledModule", ...] = ()
    device = torch.device("cpu")
    uses_cuda_graphs = False
    tuned_inputs: Sequence[Any] = ()  # for each batch size, each input's shape and order of axes
    report: "Report | None" = None
    run_graph: Callable[..., Any]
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
        vars(self)["_replaying"] = None
        return code

    @contextlib.contextmanager
    def warming_up(self, cuda_graphs: bool, calibrated_sizes: int) -> Iterator[None]:
        """Turns CUDA graphs on, if wanted. Calls inside record them whatever other threads run."""
        self.uses_cuda_graphs, pool = cuda_graphs, Pool()
        if cuda_graphs and self.device.type == "cuda":
            for part in self.parts:
                part._enable_replay(pool, calibrated_sizes)
        yield
        pool.is_warming_up = False

    def record(self, tensors: list[Tensor]) -> None:
        """Records the CUDA graphs for inputs like these; a signature's second call does that."""
        for _ in range(2):
            vars(self)["_replaying"].forward(*tensors)

    def release_spare_memory(self) -> None:
        """Python parts may read any weight, so only a model without them gives up its own."""
        is_needed = any(self.prefers_source.values()) or self.calls_python
        if self.source is not None and not is_needed:
            self.source.park([*self.parameters(), *self.buffers()])
        if self.device.type == "cpu":
            # CPU kernels run from their own packed copies.
            spill(region.weight for part in self.parts for _, region in part.regions())
            POOL.release()
            return_freed_memory()
        elif self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _enable_replay(self, pool: Pool, calibrated_sizes: int) -> None:
        twin = with_replays(self, self.device, pool)
        for run in twin.children():
            if isinstance(run, Replayed):
                run.limit += calibrated_sizes
        vars(self)["_replaying"] = twin
        self._hooks = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        for _, region in self.regions():
            self._hooks += [region._forward_hooks, region._forward_pre_hooks]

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
        elif (twin := vars(self)["_replaying"]) is not None and not any(self._hooks):
            run = twin.forward
        try:
            result = run(*tensors)
        except AssumptionFailed as failure:
            if not self.is_pure:
                raise SparsifyError(f"the input fails the model's own check {failure}") from None
            difference = f"the input's shape takes another path {failure}"
        except RuntimeError as error:
            # The source may catch this error itself; if not, it raises it in its own words.
            if not self.is_pure or self.source is None or isinstance(error, torch.OutOfMemoryError):
                raise
            difference = f"the graph raised {one_line(error)}"
        else:
            return build(convention.result, result if type(result) is tuple else (result,))
        return self._run_source(difference, args, kwargs)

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

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        raise SparsifyError(
            "a compiled model's weights are folded and packed; load the state dict into the "
            "source model, then compile it again"
        )

    def __reduce__(self) -> Any:
        # fx would keep the graph, and drop how it is called and what it assumes.
        raise SparsifyError(
            "a compiled model cannot be copied or pickled; use sparsify.save and sparsify.load"
        )

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self.__reduce__()

    __copy__ = __deepcopy__

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise SparsifyError(
                "a compiled model cannot be trained, because its norms are folded and its weights "
                "packed; train the source model, then compile it again"
            )
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtypes = {region.dtype for part in self.parts for _, region in part.regions()}
        for dtype in dtypes:
            moved = fn(torch.empty(0, dtype=dtype, device=self.device))
            if moved.device != self.device:
                raise SparsifyError(
                    f"this model's kernels were chosen for {self.device}; for {moved.device}, move "
                    "the source model and compile again, or use sparsify.load(path, device=...)"
                )
            if moved.dtype != dtype:
                raise SparsifyError(
                    f"this model's weights are packed in {dtype}; compile the source model again "
                    f"with dtype={moved.dtype}"
                )
        return self if dtypes else super()._apply(fn, recurse)


def leading_size(tensors: list[Tensor] | tuple[Tensor, ...]) -> tuple[int]:
    return (max(1, next((len(tensor) for tensor in tensors if tensor.dim()), 1)),)


def compiled(value: object, function: str) -> CompiledModule:
    if not isinstance(value, CompiledModule) or value.report is None:
        raise SparsifyError(
            f"sparsify.{function} needs what sparsify.compile or sparsify.load returned, "
            f"got a {type(value).__name__}; compile the model first"
        )
    return value
