"""The state of binding a graph to one call: a schedule, and the window of each node so far."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.graph.nodes import Node
from autolayout.graph.sizes import Sizes
from autolayout.hardware.allocation import copy_into
from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.program.windows import is_dense, reshaped, sliced, viewed
from autolayout.support.strides import Order, dense_strides, order_of
from autolayout.targets.cpu.routines.copy import copy
from autolayout.torch_api.tensors import storage_id


class Builder:
    def __init__(self, sizes: Sizes, compiles: bool) -> None:
        self.sizes = sizes
        self.schedule = Schedule(compiles)
        self.windows: dict[Node | None, Any] = {None: None}
        self.literals: set[int] = set()  # Slots whose tensors later calls use again.
        self.shared: dict[Any, Window] = {}  # Copies that several nodes may need.

    def shape(self, node: Any) -> tuple[int, ...]:
        return self.sizes.values(node.form.shape)

    def captured(self, form: Any) -> Window:
        """A form in this call, without a slot."""
        shape, strides, dtype = form
        return Window(-1, dtype, 0, self.sizes.values(shape), self.sizes.values(strides))

    def laid_out(self, window: Window, order: Order) -> Window:
        if is_dense(window, order):
            return viewed(window, window.shape, dense_strides(window.shape, order))
        if (key := (window, tuple(order))) not in self.shared:
            self.shared[key] = self.schedule.new(window.shape, order, window.dtype)
            copy(self.schedule, window, self.shared[key])
        return self.shared[key]

    def as_captured(self, node: Node) -> Window:
        """A node's value in the order in which it was captured. Gaps are not made again."""
        window = self.windows[node]
        if node.form is None or not node.form.strides:
            return window
        wanted = self.captured(node.form)
        if not _lie_alike(window, wanted):
            window = self.laid_out(window, order_of(wanted.shape, wanted.strides))
        return (
            viewed(window, wanted.shape, wanted.strides) if _lie_alike(window, wanted) else window
        )

    def reshaped(self, window: Window, shape: Sequence[int]) -> Window:
        found = reshaped(window, shape)
        if found is None:
            window = self.laid_out(window, tuple(range(len(window.shape))))
            return viewed(window, shape, dense_strides(shape, range(len(shape))))
        return found

    def padded(self, x: Window, margins: Sequence[tuple[int, int]], order: Order) -> Window:
        """With zeros before and after each of the last dimensions."""
        margins = [*[(0, 0)] * (len(x.shape) - len(margins)), *margins]
        shape = [size + sum(pair) for size, pair in zip(x.shape, margins, strict=True)]
        out = inner = self.schedule.new(shape, order)
        for dim, (size, (before, after)) in enumerate(zip(x.shape, margins, strict=True)):
            copy(self.schedule, None, sliced(inner, dim, 0, before))
            copy(self.schedule, None, sliced(inner, dim, before + size, after))
            inner = sliced(inner, dim, before, size)
        copy(self.schedule, x, inner)
        return out

    def call(self, function: Callable[..., Any], windows: Sequence[Any], like: Window) -> Window:
        """Call torch for a new tensor that lies as `like` does, whatever torch makes of it."""
        _, dtype, _, shape, strides = like
        return self.schedule.call(conforming(function, like), windows, shape, strides, dtype)


def dense_like(
    shape: Sequence[int], order: Sequence[int], dtype: torch.dtype = torch.float32
) -> Window:
    return Window(-1, dtype, 0, tuple(shape), dense_strides(shape, order))


def _lie_alike(one: Window, other: Window) -> bool:
    steps = zip(one.shape, one.strides, other.strides, strict=True)
    return all(size == 1 or has == wants for size, has, wants in steps)


def conforming(function: Callable[..., Any], like: Window) -> Callable[..., Tensor]:
    """Kernels will read the result, and the memory of the inputs will be used again."""
    _, dtype, _, shape, strides = like

    def call(*inputs: Any) -> Tensor:
        result = function(*inputs)
        if result.shape != shape or result.dtype != dtype or result.is_neg():
            raise DeclinedError("an operator gave another result than it did as it was captured")
        storage = storage_id(result)
        if all(storage_id(x) != storage for x in inputs if isinstance(x, Tensor)):
            if result.stride() == strides:
                return result
            if _lie_alike(like, like._replace(strides=result.stride())):
                return result.as_strided(shape, strides)
        return copy_into(result.new_empty_strided(shape, strides), result)

    return call
