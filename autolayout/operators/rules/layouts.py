"""Copies of arguments into another order, and of results into the plain call's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.operators.site import Site
from autolayout.program.builder import Derivation, Schedule, Wanted
from autolayout.support.strides import Order, dense_strides, is_dense_in
from autolayout.targets.cpu.kernels.sequence import Sequencer
from autolayout.targets.cpu.kernels.toolchain import Kernel
from autolayout.targets.cpu.routines import copy
from autolayout.targets.runner import Runner

Change = Callable[[Tensor], Tensor]


def copier(site: Site, like: Tensor, order: Order, compiled: bool, recycles: bool = True) -> Change:
    """Copies a tensor that lies as `like` does into `order`."""
    shape, dtype, device = like.shape, like.dtype, site.device
    strides = dense_strides(shape, order)
    if not site.on_cpu:
        return lambda x: torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(x)
    schedule = Schedule(compiled)
    source, target = schedule.given(like), schedule.new(shape, order, dtype)
    copy.copy(schedule, source, target)
    runner = Runner(schedule, [target], recycles=recycles and not site.is_limited)
    return lambda x: runner(x)[0]


def arranger(site: Site, name: str, order: Order, compiled: bool) -> Change:
    """Gives an argument the exact strides of `order`. The copy of a steady weight is kept."""
    like, keep = site.tensors[name], site.keep
    shape, strides = like.shape, dense_strides(like.shape, order)
    if is_dense_in(like, order):
        return lambda x: x.as_strided(shape, strides)
    if name not in site.steady or keep is None:
        return copier(site, like, order, compiled)
    key = "dense", order, shape, like.stride()
    derivation = Derivation(key, copier(site, like, order, compiled, recycles=False), like.nbytes)
    fetch = keep([Wanted(derivation, (0,))])
    return lambda x: fetch((x,))[0]


def copy_kernels(site: Site, compiled: bool, has_indices: bool = False) -> frozenset[Kernel]:
    dtypes = [x.dtype for x in site.tensors.values()] + [torch.int64] * has_indices
    found = [Sequencer(), *map(copy.routine_for, dtypes)] if compiled else []
    return frozenset(filter(None, found))


def restorer(site: Site, orders: Sequence[Order | None], compiled: bool) -> Callable[[Any], Any]:
    """Gives a candidate's results the plain call's strides. It learns how on the first call."""
    changes: dict[int, Change] = {}

    def restored(at: int, result: Tensor | None) -> Tensor | None:
        order = orders[at]
        if order is None:
            return None
        if result is None or result.dim() != len(order):
            raise DeclinedError("a result has another rank")
        if at not in changes:
            changes[at] = _change(site, result, order, compiled)
        return changes[at](result)

    def restore(made: Any) -> Any:
        if isinstance(made, Tensor):
            return restored(0, made)
        return tuple([restored(at, result) for at, result in enumerate(made)])

    return restore


def _change(site: Site, like: Tensor, order: Order, compiled: bool) -> Change:
    shape, strides, had = like.shape, dense_strides(like.shape, order), like.stride()
    if had == strides:
        change: Change = lambda x: x  # noqa: E731
    elif is_dense_in(like, order):
        change = lambda x: x.as_strided(shape, strides)  # noqa: E731
    else:
        change = copier(site, like, order, compiled)

    def checked(x: Tensor) -> Tensor:
        if x.stride() != had or x.shape != shape:
            raise DeclinedError("a result has other strides than before")
        return change(x)

    return checked
