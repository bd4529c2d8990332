"""What one watched run of a function has shown."""

from dataclasses import dataclass, field
from typing import Any

import torch

from autolayout.functions.effects.path import Path


@dataclass
class Findings:
    """A `Watch` fills in what Python code did, and a `Probe` what operators did."""

    effect: str | None = None  # Why the function must not run again: the gravest reason so far.
    may_be_set_up: bool = False  # That effect is on outside state, and may happen only once.
    is_notice: bool = False  # It is a warning or a line in a log, which is often given only once.
    keeps_state: bool = False  # It writes to or replaces a tensor, or returns an object or input.
    buffers: set[int] = field(default_factory=set)  # The storages of those that it updates.
    layout_matters: str | None = None  # Why its values depend on the layout of its arguments.
    # The layouts that each random operator saw: a number goes to an element by its place in memory.
    draws: list[tuple[str, list[Any]]] = field(default_factory=list)
    # Those of each operator whose kernels for two layouts differ by more than rounding.
    delicate: list[tuple[str, list[Any]]] = field(default_factory=list)
    # A run that is stopped midway might keep a lock, leave a passing change, or catch the stop.
    is_fragile: bool = False
    branches: bool = False  # Python code read a tensor's values.
    path: Path = field(default_factory=Path)
    operators: set[str] = field(default_factory=set)  # Those that compute, so no views.
    operator_calls: int = 0  # Of all operators, so about the size of a captured graph.
    fusable_calls: int = 0  # Of operators that could be part of a nest...
    fusable_seconds: float = 0.0  # ...and about their time.
    unsafe: str | None = None  # Something in it that may raise for some values.
    has_long_operators: bool = False  # Some have plans of their own.
    terms: int = 1  # About how many roundings a result has been through.
    dtypes: set[torch.dtype] = field(default_factory=set)

    @property
    def has_state(self) -> bool:
        """Whether a run moves a generator or a buffer on, so that only a sandbox may repeat it."""
        return bool(self.draws or self.buffers)

    @property
    def has_grave_effect(self) -> bool:
        return self.effect is not None and not self.is_notice

    def add_effect(self, reason: str, may_be_set_up: bool = False, is_notice: bool = False) -> None:
        if not self.has_grave_effect:
            self.effect, self.may_be_set_up, self.is_notice = reason, may_be_set_up, is_notice
