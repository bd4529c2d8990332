"""Views of a window, as torch makes them of a tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from autolayout.graph.formulas import Place, Template
from autolayout.graph.sizes import Sizes
from autolayout.operators.site import stand_in
from autolayout.program.call import Call
from autolayout.program.symbolic import one_step
from autolayout.program.windows import Window, permuted, viewed
from autolayout.support.interrupts import own
from autolayout.torch_api.tensors import storage_id

Shape = tuple[int, ...]


def view_of(
    template: Template, sizes: Sizes, windows: Sequence[Window], shape: Shape | None
) -> Window | None:
    """What a call of torch gives for these windows, or None if that is no view of the first.

    `shape` is that of the result, unless it is a tuple of views. The usual views have rules here,
    which take less time than asking torch.
    """
    x, target = windows[0], template.target
    rule = _RULES.get(target if type(target) is str else getattr(target, "__name__", ""))
    is_usual = len(windows) == 1 and template.args[:1] == (Place(0),) and not template.kwargs
    if rule and is_usual and shape is not None:
        given: Any = map_aggregate(template.args[1:], sizes.value)
        if found := rule(x, shape, *given):
            return found
    made = _by_torch(template.call(sizes), [(each.dtype, *each[3:]) for each in windows])
    return viewed(x, made[0] if shape is None else shape, *made[1:]) if made else None


@one_step
def _by_torch(call: Call, forms: list[tuple[Any, ...]]) -> tuple[Any, ...] | None:
    """The shape, the strides and the offset of its view of a meta tensor."""
    tensors = [stand_in(shape, strides, dtype) for dtype, shape, strides in forms]
    try:
        view = call.bound()(*tensors)
    except own(RuntimeError):
        return None
    if not isinstance(view, torch.Tensor):  # Later nodes make each of the views again.
        view = view[0]
    if storage_id(view) != storage_id(tensors[0]):
        return None
    return tuple(view.shape), view.stride(), view.storage_offset()


def _transpose(x: Window, shape: Shape, one: int, other: int) -> Window | None:
    if not (dims := list(range(len(shape)))):
        return None
    dims[one], dims[other] = dims[other], dims[one]
    return permuted(x, dims)


def _permute(x: Window, shape: Shape, *dims: Any) -> Window:
    return permuted(x, dims[0] if len(dims) == 1 and isinstance(dims[0], Sequence) else dims)


def _expand(x: Window, shape: Shape, *_: Any) -> Window:
    missing = len(shape) - len(x.shape)
    dims = zip(x.shape, x.strides, shape[missing:], strict=True)
    strides = [step if has == wants else 0 for has, step, wants in dims]
    return viewed(x, shape, [0] * missing + strides)


def _narrow(x: Window, shape: Shape, dim: int, start: int, length: int) -> Window:
    start = start if start >= 0 else start + x.shape[dim]
    return viewed(x, shape, x.strides, start * x.strides[dim])


def _index(x: Window, shape: Shape, index: Any) -> Window | None:
    """With integers, slices, None and an ellipsis."""
    parts = list(index) if type(index) is tuple else [index]
    if any(isinstance(part, bool | Sequence) for part in parts):
        return None
    left = len(x.shape) - sum(part is not None and part is not ... for part in parts)
    at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = [slice(None)] * left
    dim, shift, strides = 0, 0, []
    for part in parts:
        if part is None:
            strides.append(x.shape[dim] * x.strides[dim] if dim < len(x.shape) else 1)
            continue
        start = part
        if type(part) is slice:
            start = 0 if part.start is None else part.start
            strides.append(x.strides[dim] * (1 if part.step is None else part.step))
        if start < 0:
            start = max(start + x.shape[dim], 0)
        shift, dim = shift + start * x.strides[dim], dim + 1
    return viewed(x, shape, strides, shift)


_RULES: dict[str, Callable[..., Window | None]] = {
    "transpose": _transpose,
    "permute": _permute,
    "expand": _expand,
    "narrow": _narrow,
    "getitem": _index,
}
