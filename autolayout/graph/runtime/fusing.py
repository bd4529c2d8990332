"""Emits the nodes of a graph with `Fused` ones. A value is computed only when it is needed.

A write to an input goes straight there if nothing after it can fail. Otherwise it goes to a copy,
and reaches the input at the end, so that a graph which declines can start again.
"""

from collections.abc import Sequence
from typing import Any

import torch

from autolayout.graph import nodes
from autolayout.graph.nodes import Graph, Node, Region, UnsupportedError
from autolayout.graph.runtime import lazily, views
from autolayout.graph.runtime.builder import GraphBuilder
from autolayout.graph.runtime.emitters import EMITTERS
from autolayout.layers.fused.nest import Nest
from autolayout.layers.fused.overlap import is_same, may_overlap
from autolayout.layers.fused.storing import Storer, is_too_large
from autolayout.layers.fused.values import Computed, Value, below
from autolayout.program.operations import Copy, Launch
from autolayout.program.program import Role
from autolayout.program.windows import ByWindow, Window, broadcast, reshaped, sliced, viewed
from autolayout.support.dtypes import FUSED_DTYPES
from autolayout.support.strides import order_of, span_of

_NEVER_FAILING = "nest", "copy"  # Kernels.

Box = list[tuple[int, int, int]]  # Dimensions, each with a start and a count.


class TooEarlyError(Exception):
    """An input was written to before a node that may fail."""

    def __init__(self, position: int) -> None:
        self.position = position


class Fusing:
    def __init__(
        self, builder: GraphBuilder, graph: Graph, order: Sequence[Node], safe_from: int
    ) -> None:
        """From the position `safe_from` in `order` on, no node is thought to fail."""
        self._builder, self._safe_from = builder, safe_from
        self._outputs = [x for x in graph.outputs if type(x) is Node]
        self._ends = {x: at for at, node in enumerate(order) for x in node.sources()}
        self._ends |= dict.fromkeys(self._outputs, len(order))
        self._values = {x: Value.stored(y) for x, y in builder.windows.items() if x in self._ends}
        self._now, self._has_written = -1, False
        self._storer = Storer(builder, lambda nest: builder.target.emit(builder, nest), self._live)
        self._has_nests = bool(builder.target.lowering_for(builder, Nest(*[()] * 4)))  # type: ignore[arg-type]

    def emit(self, node: Node) -> None:
        """Raises `TooEarlyError` and `UnsupportedError`."""
        self._now += 1
        first = len(self._builder.operations)
        value = self._value(node, [self._values.get(x) for x in node.inputs])
        if value is not None and value.window is None and is_too_large([value]):
            parts = below([value])
            given = [self._values[x] for x in node.sources()]
            self._storer.store([*given, *(x for x in self._live() if x in parts)], is_inner=True)
        self._require_safe(first)
        self._values = {x: y for x, y in self._values.items() if self._ends[x] > self._now}
        if value is not None and node in self._ends:
            self._values[node] = value

    def finish(self) -> None:
        first = len(self._builder.operations)
        self._provide(self._outputs)
        self._require_safe(first)

    def _require_safe(self, first: int) -> None:
        """For the operations from this one on."""
        if self._has_written and any(map(_may_fail, self._builder.operations[first:])):
            raise TooEarlyError(self._now)

    def _live(self) -> list[Value]:
        return [value for node, value in self._values.items() if self._ends[node] > self._now]

    def _provide(self, given: Sequence[Node]) -> None:
        """Give them windows, as the other emitters expect."""
        values = {x: self._values[x] for x in given if x in self._values}
        self._storer.store(values.values())
        self._builder.windows.update({x: value.window for x, value in values.items()})

    def _value(self, node: Node, inputs: list[Any]) -> Value | None:
        builder, op = self._builder, node.op
        if type(op) is nodes.Patch:
            return self._patched(node, *inputs)
        if type(op) is nodes.Flush:
            return self._flush(op, self._laid_out(inputs[0], builder.whole(op.position)))  # type: ignore[func-returns-value]
        if type(op) is nodes.Strided:
            root = self._laid_out(inputs[0], builder.captured(node.inputs[0].form))
            return Value.stored(self._part(root, op.region))
        if self._has_nests and node.form and (value := self._lazily(node, inputs)):
            return value
        self._provide(node.sources())
        builder.windows[node] = window = EMITTERS[type(op)](builder, node)
        return Value.stored(window) if node.form else None

    def _lazily(self, node: Node, inputs: list[Any]) -> Value | None:
        op, sizes, like = node.op, self._builder.sizes, self._builder.dense_as_captured(node)
        if type(op) is nodes.Fused:
            value = lazily.value_of(op.expression, inputs, sizes, like)
        elif type(op) not in (nodes.View, nodes.Reshape) or len(inputs) > 1 or inputs[0].window:
            return None
        elif type(op) is nodes.View:
            value = lazily.view_of(
                inputs[0], like.shape, lambda x: views.view_of(op.template, sizes, [x], like.shape)
            )
        elif node.shape == node.inputs[0].shape:
            value = Computed(like, "copy", inputs, like.dtype)
        else:
            value = lazily.view_of(inputs[0], like.shape, lambda x: reshaped(x, like.shape))
        if value is not None:
            value.order = order_of(like.shape, like.strides)
        return value

    def _part(self, root: Window, region: Region) -> Window:
        _, _, _, shape, strides = self._builder.captured(region.form)
        return viewed(root, shape, strides, self._builder.sizes.value(region.offset))

    def _laid_out(self, value: Value, like: Window) -> Window:
        """With the strides of `like`, gaps and all."""
        self._storer.store([value])
        assert value.window is not None
        if not _lies_as(value.window, like):
            self._builder.copy(value.window, room := self._room(like))
            value.window = room
        return value.window

    def _room(self, like: Window) -> Window:
        memory = self._builder.new((span_of(like.shape, like.strides),), like.dtype)
        return viewed(memory, like.shape, like.strides)

    def _patched(self, node: Node, base: Value, value: Value) -> Value:
        builder, op, like = self._builder, node.op, self._builder.captured(node.form)
        part = self._part(like, op.region)
        for other in [self._part(like, x) for x in op.read_too]:
            if may_overlap(other, part) and not is_same(other, part):
                raise UnsupportedError("an operator reads what it writes")
        is_lazy = self._has_nests and like.dtype in FUSED_DTYPES and value.dtype in FUSED_DTYPES
        is_lazy &= value.dtype == like.dtype or like.dtype != torch.bool
        if is_lazy and value.dtype != like.dtype:
            value = Computed(part, "copy", [value], like.dtype)
        root = base.window if base.window and _lies_as(base.window, like) else None
        is_direct = root is not None and root.slot == op.position and self._now >= self._safe_from
        if is_lazy and not is_direct and is_same(part, like):
            return Computed(like, "copy", [value], like.dtype)
        if root and (is_direct or builder.buffers[root.slot].role in (Role.TEMPORARY, Role.MADE)):
            if not (value.window and is_same(value.window, self._part(root, op.region))):
                self._storer.protect(self._part(root, op.region), value)
        else:
            self._fill(root := self._room(like), base, part)
        self._write(value, self._part(root, op.region), is_lazy)
        self._has_written |= is_direct
        builder.shared = ByWindow()  # Its copies may be stale now.
        return Value.stored(root)

    def _write(self, value: Value, target: Window, is_lazy: bool) -> None:
        if is_lazy:
            self._storer.write([(value, target)])
            return
        self._storer.store([value])
        assert value.window is not None
        if not is_same(source := value.window, target):
            if may_overlap(source, target):
                self._builder.copy(
                    value.window, source := self._builder.new(source.shape, source.dtype)
                )
            self._builder.copy(broadcast(source, target.shape), target)

    def _fill(self, root: Window, base: Value, part: Window) -> None:
        """With `base`, where `part` will not be written. A formula fills all, in one kernel."""
        is_simple = base.window is not None or not base.inputs
        for box in _around(part, root) if is_simple else [[]]:
            source = base.window and Value.stored(_boxed(base.window, box))
            self._write(source or base, _boxed(root, box), base.window is None)

    def _flush(self, op: nodes.Flush, root: Window) -> None:
        builder = self._builder
        if root.slot == op.position and root.offset == 0:
            return
        if builder.buffers[root.slot].role is Role.INPUT:
            given, root = root, self._room(root)
            builder.copy(given, root)
        for region in op.regions:
            builder.waiting.append(
                (self._part(root, region), self._part(builder.whole(op.position), region))
            )


def _may_fail(operation: Any) -> bool:
    if type(operation) is Launch:
        return operation.kernel.name not in _NEVER_FAILING
    return type(operation) is not Copy


def _lies_as(window: Window, like: Window) -> bool:
    return is_same(window, window._replace(strides=like.strides))


def _boxed(window: Window, box: Box) -> Window:
    for dim, start, count in box:
        window = sliced(window, dim, start, count)
    return window


def _around(part: Window, whole: Window) -> list[Box]:
    """Boxes that cover what a part leaves of the whole, if the part is a box. Else the whole.

    >>> whole = Window(0, None, 0, (4, 5), (5, 1))
    >>> _around(Window(0, None, 5, (3, 4), (5, 1)), whole)
    [[(0, 0, 1)], [(0, 1, 3), (1, 4, 1)]]
    """
    if len(part.shape) != len(whole.shape) or not _lies_as(part, whole):
        return [[]]
    boxes, inner, rest = list[Box](), Box(), part.offset
    for dim in order_of(whole.shape, whole.strides):
        size, count = whole.shape[dim], part.shape[dim]
        start = rest // whole.strides[dim] if size > 1 else 0
        rest, after = rest - start * whole.strides[dim], size - start - count
        if after < 0:
            return [[]]
        boxes += [[*inner, (dim, *x)] for x in ((0, start), (start + count, after)) if x[1]]
        inner.append((dim, start, count))
    return [[]] if rest else boxes
