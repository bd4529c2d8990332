"""Copies of arguments into another order, and of results into the plain call's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.operators.rules.programs import runner_of
from autolayout.operators.site import Site
from autolayout.program.builder import Builder
from autolayout.program.operations import Kernel
from autolayout.program.windows import Window
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.support.strides import Order, dense_strides, is_dense_in
from autolayout.targets.target import Target

Change = Callable[[Tensor], Tensor]


def _copied(builder: Builder, x: Window, order: Order, is_kept: bool) -> Window:
    def emit(builder: Builder, x: Window) -> Window:
        builder.copy(x, copy := builder.new(x.shape, x.dtype, order))
        return copy

    builder.steady |= {x.slot} if is_kept else set()
    return builder.derived(x, ("dense", order), emit)


def copier(site: Site, like: Tensor, order: Order, compiled: bool, is_kept: bool = False) -> Change:
    """Copies a tensor with the shape and the strides of `like` into `order`."""
    builder = Builder(site.target.copier if compiled else None)
    x = builder.given(like.shape, like.stride(), like.dtype)
    runner = runner_of(site, builder, [_copied(builder, x, order, is_kept)])
    return lambda x: runner((x,))


def arranger(site: Site, name: str, order: Order, compiled: bool) -> Change:
    """Gives an argument the exact strides of `order`. The copy of a steady weight is kept."""
    like = site.tensors[name]
    shape, strides = like.shape, dense_strides(like.shape, order)
    if is_dense_in(like, order):
        return lambda x: x.as_strided(shape, strides)
    return copier(site, like, order, compiled, name in site.steady and site.keep is not None)


@functools.cache
def kernels_to_copy(target: Target, dtype: torch.dtype, is_kept: bool = False) -> frozenset[Kernel]:
    """Those of a compiled copy of any size. There are none if torch must make it."""
    builder = Builder(target.copier)
    copy = _copied(builder, builder.given((2, 2), (1, 2), dtype), (0, 1), is_kept)
    if dtype in HALF_DTYPES:  # Layers compute them in float32.
        copy = builder.converted(_copied(builder, builder.widened(copy), (1, 0), False), dtype)
    return frozenset(target.kernels(builder.finish([copy])))


def copy_kernels(site: Site, compiled: bool, has_indices: bool = False) -> frozenset[Kernel]:
    dtypes = [x.dtype for x in site.tensors.values()] + [torch.int64] * has_indices
    return frozenset().union(*(kernels_to_copy(site.target, x) for x in dtypes if compiled))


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
