"""Arg-reductions and scans along one axis."""

from typing import NamedTuple

from autolayout.program.windows import Window

EXTREME, RUNNING_EXTREME, RUNNING_SUM = range(3)


class Task(NamedTuple):
    kind: int
    largest: bool = True
    has_values: bool = True


class Across(NamedTuple):
    """Its results are the values and the indices, if it has them. A reduced axis has size 1."""

    x: Window
    dim: int
    task: Task
