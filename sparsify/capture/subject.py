"""What the traces of one model share, and how each tells the next what it has learnt."""

import enum
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from sparsify.capture import bytecode
from sparsify.capture.first_run import Effects
from sparsify.capture.sizes import Untraceable


class StartAgain(BaseException):
    """Something that the trace took for granted has turned out false, and has been noted."""


class DependsOnShapes(Untraceable):
    """The module may yet be a graph of its own, where a call can start again."""


class Leeway(enum.Enum):
    """How far a graph may depend on the example's shapes."""

    NONE = enum.auto()
    BRANCHES = enum.auto()  # it may take the example's path, and fill caches
    SIZES = enum.auto()  # its own module may use the example's sizes in any way


@dataclass(frozen=True)
class Subject:
    """What every trace of one model shares."""

    paths: dict[nn.Module, str]
    forwards: dict[nn.Module, Callable[..., Any]]
    effects: Effects  # a trace adds to its `untraceable`
    shared: Container[int]
    device: torch.device
    taken_names: Container[str]
    plain_branches: set[bytecode.Site] = field(default_factory=set)  # found to test no cache
    may_stand_alone: set[nn.Module] = field(default_factory=set)  # untraceable only in a parent
