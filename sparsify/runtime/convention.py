"""How a traced graph is called, and what it assumes about the call."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.runtime.watched import Watched
from sparsify.support.modes import is_being_transformed
from sparsify.support.structure import Structure, UnknownObject, flatten

TensorKind = tuple[int, torch.dtype, torch.device]


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # it would evaluate annotations, whose names may not exist
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def kind_of(tensor: Tensor) -> TensorKind:
    return tensor.dim(), tensor.dtype, tensor.device


@dataclass(frozen=True)
class Parameters:
    """Enough of a signature to see that `f(x, 2)` and `f(scale=2, x=x)` are the same call."""

    positional: tuple[str, ...]
    keyword_only: tuple[str, ...]
    defaults: dict[str, Any]

    @staticmethod
    def of(function: Callable[..., Any]) -> "Parameters":
        try:
            declared = signature_of(function).parameters.values()
        except ValueError:
            return Parameters((), (), {})
        simple = (type(None), bool, int, float, str)
        return Parameters(
            tuple(p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD),
            tuple(p.name for p in declared if p.kind == p.KEYWORD_ONLY),
            {p.name: p.default for p in declared if type(p.default) in simple},
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, in one order, without those that repeat their default."""
        bound = dict(zip(self.positional, args, strict=False))
        if len(args) > len(self.positional):
            bound["*"] = args[len(self.positional) :]
        if repeated := bound.keys() & kwargs.keys():
            raise TypeError(f"forward() got multiple values for argument {min(repeated)!r}")
        bound.update(kwargs)
        # What goes to `**kwargs` keeps the caller's order, which forward can see.
        declared = [name for name in self.positional + self.keyword_only if name in bound]
        return {
            name: bound[name] for name in (*declared, *bound) if not self._is_default(name, bound)
        }

    def _is_default(self, name: str, bound: dict[str, Any]) -> bool:
        default = self.defaults.get(name, self)
        return type(default) is type(bound[name]) and default == bound[name]


@dataclass(frozen=True)
class Convention:
    parameters: Parameters
    arguments: Structure
    tensors: tuple[TensorKind, ...]
    result: Structure
    device: torch.device
    autocast: torch.dtype | None
    fixes_dtypes: bool  # the graph holds dtypes that autocast would have changed
    hides_grad_mode: bool  # forward turns gradients off or has its own backward, or is quantised

    @functools.cached_property
    def _only_tensor(self) -> TensorKind | None:
        """Of the commonest call, which need not be bound and flattened every time."""
        call = self.parameters.bind((torch.empty(0, device="meta"),), {})
        return self.tensors[0] if flatten(call)[0] == self.arguments else None

    def match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | str:
        """The graph's inputs, or what differs from the call that was traced."""
        if is_being_transformed():
            return "it runs under a tracer, a function transform or a mode of torch's"
        if len(args) == 1 and type(x := args[0]) is Tensor and not kwargs:
            kind = x.ndim, x.dtype, x.device
            is_tracked = self.hides_grad_mode and x.requires_grad
            if kind == self._only_tensor and x.layout is torch.strided and not is_tracked:
                return [x]
        try:
            structure, tensors = flatten(self.parameters.bind(args, kwargs))
        except UnknownObject as error:
            return f"an argument is {error}"
        if structure != self.arguments:
            return "the arguments that are not tensors differ from the example's"
        for tensor, kind in zip(tensors, self.tensors, strict=True):
            if kind_of(tensor) != kind or tensor.layout != torch.strided:
                wanted, found = ("{}-D {} on {}".format(*k) for k in (kind, kind_of(tensor)))
                return f"an input is {found}, where the example's was {wanted}"
            if type(tensor) not in (Tensor, nn.Parameter) and not isinstance(tensor, Watched):
                return f"an input is a {type(tensor).__name__}, and not a plain tensor"
            if self.hides_grad_mode and tensor.requires_grad and torch.is_grad_enabled():
                return "an input requires grad, and forward controls gradients itself or has 8 bits"
        return tensors
