"""A candidate that is one schedule, from the call's tensors to its results."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autolayout.errors import UnsuitedError
from autolayout.operators.site import Made, Site
from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.support.strides import Order
from autolayout.targets.cpu.routines.copy import laid_out
from autolayout.targets.runner import Runner


def start(site: Site, compiles: bool) -> tuple[Schedule, dict[str, Window]]:
    """An empty schedule that takes the call's tensors, and their windows."""
    schedule = Schedule(compiles)
    windows = {name: schedule.given(tensor) for name, tensor in site.tensors.items()}
    schedule.steady = {windows[name].slot for name in site.steady}
    return schedule, windows


def finish(
    site: Site, schedule: Schedule, results: Sequence[Window], orders: Sequence[Order | None]
) -> Made:
    if [len(x.shape) for x in results] != [None if x is None else len(x) for x in orders]:
        raise UnsuitedError
    final = [laid_out(schedule, x, order or ()) for x, order in zip(results, orders, strict=True)]
    runner = Runner(schedule, final, site.keep, recycles=not site.is_limited)
    is_single = len(final) == 1

    def run(*tensors: Tensor) -> Any:
        return runner(*tensors)[0] if is_single else tuple(runner(*tensors))

    return Made(run, runner.peak_bytes, runner.kept_bytes, runner.kernels, is_closed=True)
