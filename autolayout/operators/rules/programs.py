"""A candidate that is one program, from the call's tensors to its results."""

from collections.abc import Sequence

import torch

from autolayout.errors import UnsuitedError
from autolayout.operators.site import Made, Site
from autolayout.program.builder import Builder
from autolayout.program.windows import Window
from autolayout.support.strides import Order
from autolayout.targets.runner import Runner


def start(site: Site, compiles: bool) -> tuple[Builder, dict[str, Window]]:
    """A builder whose inputs are the call's tensors, and their windows."""
    builder = Builder(site.target.copier if compiles else None)
    windows = {
        name: builder.given(x.shape, x.stride(), x.dtype) for name, x in site.tensors.items()
    }
    builder.steady = {windows[name].slot for name in site.steady}
    return builder, windows


def windows_of(site: Site) -> dict[str, Window]:
    return start(site, False)[1]


def runner_of(site: Site, builder: Builder, results: Sequence[Window]) -> Runner:
    program = builder.finish(results, site.operator.name)
    return Runner(program, site.device, site.keep, recycles=not site.is_limited)


def finish(
    site: Site,
    builder: Builder,
    results: Sequence[Window],
    orders: Sequence[Order | None],
    dtype: torch.dtype | None = None,
) -> Made:
    if [len(x.shape) for x in results] != [None if x is None else len(x) for x in orders]:
        raise UnsuitedError
    final = [
        builder.laid_out(x, order or (), dtype) for x, order in zip(results, orders, strict=True)
    ]
    runner = runner_of(site, builder, final)
    memory = runner.program.peak_bytes, sum(packed.nbytes for packed in runner.program.packed)
    return Made(lambda *tensors: runner(tensors), *memory, frozenset(runner.kernels()), True)
