"""A stack of recurrent layers. Each is one product over all time steps, and then the steps."""

import math

import torch

from autolayout.graph.nodes import Node
from autolayout.graph.runtime.builder import GraphBuilder
from autolayout.layers.convolution import Layer, product_layer
from autolayout.layers.recurrence import Direction, Recurrence
from autolayout.program.windows import Window, permuted, sliced

_SWAPPED = (1, 0, 2)


def emit(builder: GraphBuilder, node: Node) -> list[Window] | None:
    """The output and the last states, or None if it is left to torch."""
    op = node.op
    x, *rest = (builder.windows[source] for source in node.inputs)
    states, weights = rest[: op.states], rest[op.states :]
    if not builder.target.lowering_for(builder, Recurrence(op.kind, (), states, ())):
        return None
    last_states = [builder.new(state.shape, torch.float32) for state in states]
    is_batch_first = op.is_batch_first
    for first in range(0, states[0].shape[0], op.directions):
        directions = []
        for at in range(first, first + op.directions):
            weight, own_weight, *biases = weights[4 * at : 4 * at + 4]
            gates = _product(builder, x, weight)
            gates = permuted(gates, _SWAPPED) if is_batch_first else gates
            directions.append(Direction(gates, own_weight, (biases[0], biases[1])))
        own = ([sliced(y, 0, first, op.directions) for y in each] for each in (states, last_states))
        x = builder.target.emit(builder, Recurrence(op.kind, directions, *own))
        is_batch_first = False
    return [permuted(x, _SWAPPED) if op.is_batch_first else x, *last_states]


def _product(builder: GraphBuilder, x: Window, weight: Window) -> Window:
    rows = builder.reshaped(x, (math.prod(x.shape[:2]), x.shape[2]))
    layer = product_layer(rows, builder.laid_out(weight, (0, 1)), None)
    out = builder.target.lowerings[Layer]["in_place"].emit(builder, layer, 0)
    return builder.reshaped(permuted(out, (4, 1)), (*x.shape[:2], weight.shape[0]))
