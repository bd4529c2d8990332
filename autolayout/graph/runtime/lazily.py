"""Makes the value of an expression or of a view, without computing it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autolayout.graph.expressions import Apply, Cat, Contract, Flip, Reduce, Roll
from autolayout.graph.formulas import Place
from autolayout.graph.sizes import Sizes
from autolayout.layers.fused.storing import is_too_large
from autolayout.layers.fused.values import (
    TINY,
    Computed,
    Flipped,
    Joined,
    Reduced,
    Rolled,
    Unrolled,
    Value,
    Viewed,
)
from autolayout.program.windows import Window, dense
from autolayout.support.strides import Order


def value_of(
    expression: Any, inputs: Sequence[Value], sizes: Sizes, like: Window | None = None
) -> Any:
    """`like` has the shape and the order of the plain call's result. None if torch is better."""
    if type(expression) is Place:
        return inputs[expression.at]
    if not isinstance(expression, tuple):
        return sizes.value(expression)

    def of(operand: Any) -> Any:
        return value_of(operand, inputs, sizes)

    match expression:
        case Apply(name, operands, given, dtype):
            made = list(map(of, operands))
            return Computed(like or _broadcast(made, dtype), name, made, given)
        case Reduce(name, operand, dims, keeps_dims):
            return _reduced(name, of(operand), dims, keeps_dims)
        case Contract(operands, labels, result):
            return _contracted(list(map(of, operands)), labels, result)
        case Roll(operand, shifts):
            source = of(operand)
            return Rolled(source, [(dim, sizes.value(x)) for dim, x in shifts], source.order)
        case Flip(operand, dims):
            return Flipped(source := of(operand), dims, source.order)
        case Cat(operands, dim, is_stack):
            assert like is not None
            places = [*range(dim), None, *range(dim, len(like.shape) - 1)]
            return Joined(
                like, [_picked(of(x), places) if is_stack else of(x) for x in operands], dim
            )


def view_of(
    source: Value, shape: Sequence[int], view: Callable[[Window], Window | None]
) -> Value | None:
    """`view` is shown a window for each dimension, whose addresses are the indices along that."""
    dims = range(len(source.shape))
    probes = [
        Window(-1, source.dtype, 0, source.shape, tuple([int(x == dim) for x in dims]))
        for dim in dims
    ]
    found: list[Any] = list(map(view, probes))
    if None in found:
        return None
    return Viewed(source, shape, [(x.offset, x.strides) for x in found], tuple(range(len(shape))))


def _picked(source: Value, dims: Sequence[int | None], shape: Sequence[int] | None = None) -> Value:
    """With these of its dimensions. None makes a new one, and those left out have size 1."""
    shape = shape or [1 if dim is None else source.shape[dim] for dim in dims]
    mapping = [
        (0, [int(x == dim and size != 1) for x in dims]) for dim, size in enumerate(source.shape)
    ]
    ranks = [-1 if dim is None else source.order.index(dim) for dim in dims]
    return Viewed(source, shape, mapping, tuple(sorted(range(len(dims)), key=ranks.__getitem__)))


def _broadcast(operands: Sequence[Any], dtype: torch.dtype) -> Window:
    """For a part of an expression, whose tensors all have one rank."""
    given = [x for x in operands if isinstance(x, Value)]
    rank = max(len(x.shape) for x in given)
    shapes = [(1,) * (rank - len(x.shape)) + x.shape for x in given]
    order: Order = next(x.order for x in given if len(x.shape) == rank)
    return dense([max(sizes) for sizes in zip(*shapes, strict=True)], dtype, order)


def _reduced(name: str, source: Value, dims: Sequence[int], keeps_dims: bool) -> Value:
    """Tiny dimensions are unrolled, as long as that makes few terms."""
    found, long, kind = source, list[int](), "sum" if name == "mean" else name
    for dim in sorted(dims, key=source.order.index, reverse=True):
        is_tiny = source.shape[dim] <= TINY and (found is source or source.shape[dim] == 1)
        found = Unrolled(kind, [found], dim, source.order) if is_tiny else found
        long += [dim] * (not is_tiny)
    found = Reduced(kind, found, tuple(sorted(long)), source.order) if long else found
    if name == "mean":
        count = math.prod([source.shape[dim] for dim in dims])
        found = Computed(_broadcast([found], source.dtype), "div", [found, count], source.dtype)
    return (
        found
        if keeps_dims
        else _picked(found, [x for x in range(len(found.shape)) if x not in dims])
    )


def _contracted(operands: list[Value], labels: Sequence[str], result: str) -> Value | None:
    """A short sum is unrolled. A long one pays if it spares storing a matrix for few vectors."""
    sizes: dict[str, int] = {}
    for own, operand in zip(labels, operands, strict=True):
        sizes |= {x: n for x, n in zip(own, operand.shape, strict=True) if x not in sizes or n != 1}
    summed = [label for label in sizes if label not in result]
    every = [*result, *summed]
    shape, kept = [sizes[label] for label in every], list(range(len(result)))
    factors = [
        _picked(operand, [own.index(x) if x in own else None for x in every], shape)
        for own, operand in zip(labels, operands, strict=True)
    ]
    if len(summed) == 1 and shape[-1] <= TINY:
        total = Unrolled("sum", factors, len(result), tuple(range(len(every))))
        return None if is_too_large([total], own_only=True) else _picked(total, kept)
    largest = max(range(2), key=lambda at: operands[at].elements())
    is_spared = operands[largest].window is None
    if not is_spared or math.prod(shape) > TINY * operands[largest].elements():
        return None
    like = dense(shape, operands[0].dtype, factors[largest].order)
    products = Computed(like, "mul", factors, like.dtype)
    return _reduced("sum", products, range(len(result), len(every)), False) if summed else products
