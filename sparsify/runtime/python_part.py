"""A module that could not be traced, as a node of a graph."""

from typing import Any

from torch import nn

from sparsify.structure import Structure, build


class PythonPart(nn.Module):
    """Calls `module` as its parent did, hooks and all, from a flat list of the graph's values."""

    def __init__(self, path: str, module: nn.Module, arguments: Structure) -> None:
        super().__init__()
        self.path = path
        self.module = module
        self.arguments = arguments
        self.training = False

    def forward(self, *values: Any) -> Any:
        args, kwargs = build(self.arguments, values)
        return self.module(*args, **kwargs)


class WholeModel(nn.Module):
    """The same for the model itself, whose arguments may be anything."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.path = ""
        self.module = module
        self.training = False

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.module(*args, **kwargs)
