"""The state of binding a graph to one call: a program so far, and the window of each node."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.graph.nodes import Node
from autolayout.graph.sizes import Sizes
from autolayout.hardware.allocation import copy_into
from autolayout.layers.chain import HALF_RANGE, Chain, Step
from autolayout.program.arena import stacked
from autolayout.program.builder import Builder
from autolayout.program.call import Call, named
from autolayout.program.windows import Window, dense, viewed
from autolayout.support.strides import order_of
from autolayout.targets.target import Target
from autolayout.torch_api.tensors import storage_id


class GraphBuilder(Builder):
    def __init__(self, target: Target, sizes: Sizes, compiles: bool) -> None:
        super().__init__((target.copier or _no_kernel) if compiles else None)
        self.target, self.sizes = target, sizes
        self.windows: dict[Any, Any] = {None: None}
        self.waiting: list[tuple[Window, Window]] = []  # The copies that end the program.
        if sizes.are_symbols:
            self.plan_arena = stacked  # type: ignore[assignment]

    def shape(self, node: Any) -> tuple[int, ...]:
        return self.sizes.values(node.form.shape)

    def captured(self, form: Any) -> Window:
        """A form in this call, without a slot."""
        shape, strides, dtype = form
        return Window(-1, dtype, 0, self.sizes.values(shape), self.sizes.values(strides))

    def dense_as_captured(self, node: Node) -> Window:
        _, dtype, _, shape, strides = self.captured(node.form)
        return dense(shape, dtype, order_of(shape, strides))

    def as_captured(self, node: Node, dtype: torch.dtype | None = None) -> Window:
        """A node's value in the order and the dtype in which it was captured, or in `dtype`.

        Gaps are not made again.
        """
        window = self.windows[node]
        if node.form is None:
            return window
        dtype, wanted = dtype or node.form.dtype, self.captured(node.form)
        if wanted.strides and not _lie_alike(window, wanted):
            window = self.laid_out(window, order_of(wanted.shape, wanted.strides), dtype)
        window = self.converted(window, dtype)
        is_alike = wanted.strides and _lie_alike(window, wanted)
        return viewed(window, wanted.shape, wanted.strides) if is_alike else window

    def chain(self, chain: Chain) -> Window:
        return self.target.emit(self, chain) or chain.by_torch(self)

    def in_half_range(self, window: Window) -> Window:
        """See `layers.half_range`."""
        steps, order = (Step(HALF_RANGE),), order_of(window.shape, window.strides)
        return self.shared.get(
            (window, HALF_RANGE), lambda: self.chain(Chain(steps, [self.widened(window)], order))
        )

    def as_cast(self, node: Node | None, dtype: torch.dtype | None) -> Any:
        """The value of a node that autocast may first cast to `dtype`, with the range of that."""
        window = self.windows[node]
        is_cast = node and dtype == torch.float16 and node.dtype in (torch.float32, torch.bfloat16)
        return self.in_half_range(window) if is_cast else window

    def by_torch(self, call: Call, windows: Sequence[Any], like: Window) -> Window:
        """Call torch for a new tensor with the form of `like`, whatever torch makes of it."""
        return self.call(named(conforming, call, like), windows, like)


def _no_kernel(source: Window | None, target: Window) -> None:
    """The copier of a device that has kernels, but leaves copies to torch."""


def _lie_alike(one: Window, other: Window) -> bool:
    steps = zip(one.shape, one.strides, other.strides, strict=True)
    return all(size == 1 or has == wants for size, has, wants in steps)


def conforming(function: Callable[..., Any], like: Window, *inputs: Any) -> Tensor:
    """Kernels will read the result, and the memory of the inputs will be used again."""
    _, dtype, _, shape, strides = like
    result = function(*inputs)
    if result.shape != shape or result.dtype != dtype:
        raise DeclinedError("an operator gave another result than it did as it was captured")
    storage = storage_id(result)
    is_lazy = result.is_neg() or result.is_conj()
    if not is_lazy and all(storage_id(x) != storage for x in inputs if isinstance(x, Tensor)):
        if result.stride() == strides:
            return result
        if _lie_alike(like, like._replace(strides=result.stride())):
            return result.as_strided(shape, strides)
    return copy_into(result.new_empty_strided(shape, strides), result)
