"""Adds the operators on integers and booleans to a program, if a kernel suits them."""

from autolayout.graph.nodes import Node
from autolayout.graph.runtime.builder import GraphBuilder
from autolayout.layers.integers import Integers
from autolayout.program.windows import Window, broadcast, viewed


def _operands(builder: GraphBuilder, node: Node) -> list[Window | None]:
    return [x and broadcast(builder.windows[x], builder.shape(node)) for x in node.inputs[:2]]


def elementwise(builder: GraphBuilder, node: Node) -> Window | None:
    (first, second), op = _operands(builder, node), node.op
    number, step = (0 + builder.sizes.value(x) for x in (op.number, op.step))
    layer = Integers(op.name, builder.dense_as_captured(node), first, second, number, step)
    return builder.target.emit(builder, layer)


def take(builder: GraphBuilder, node: Node) -> Window | None:
    (first, second), table = _operands(builder, node), builder.windows[node.inputs[2]]
    out, axes = builder.dense_as_captured(node), list(zip(*table[3:], strict=True))
    strides = [0] * len(out.shape)
    if (dim := node.op.dim) is not None:
        strides, axes = list(table.strides), [axes[dim]]
        strides[dim] = 0
        sizes = enumerate(zip(out.shape, table.shape, strict=True))
        if any(wants > has for at, (wants, has) in sizes if at != dim % len(strides)):
            return None  # Torch raises its error.
    layer = Integers("take", out, first, second, table=viewed(table, out.shape, strides))
    return builder.target.emit(builder, layer._replace(axes=tuple(axes)))
