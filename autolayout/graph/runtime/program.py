"""A graph that is bound to one exact shape."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autolayout.graph import nodes
from autolayout.graph.nodes import Graph, Node
from autolayout.graph.recipe import Recipe
from autolayout.graph.runs import runs_of
from autolayout.graph.runtime import layers
from autolayout.graph.runtime.builder import Builder
from autolayout.graph.runtime.emitters import EMITTERS
from autolayout.graph.sizes import Sizes
from autolayout.program.builder import Keep
from autolayout.program.operations import Window
from autolayout.program.windows import is_dense, viewed
from autolayout.support.strides import order_of
from autolayout.targets.cpu import bands
from autolayout.targets.cpu.routines.copy import copy
from autolayout.targets.runner import Runner


def sizes_of(graph: Graph, args: Sequence[Any]) -> Sizes:
    return Sizes({symbol: args[position] for symbol, position in graph.symbols.items()})


class Program:
    """`steady` has the positions of the arguments that may be copied."""

    def __init__(
        self,
        graph: Graph,
        recipe: Recipe,
        args: Sequence[Any],
        steady: frozenset[int],
        keep: Keep,
        recycles: bool,
    ) -> None:
        builder = Builder(sizes_of(graph, args), recipe.compiled)
        schedule, windows = builder.schedule, builder.windows
        choices = dict(zip(graph.layers(), recipe.layers, strict=True))
        methods = {node: choice.method for node, choice in choices.items()}
        runs = runs_of(graph, builder.sizes, [x for x in methods if methods[x] in bands.METHODS])
        self.steady = steady
        self.positions: list[int] = []  # Of the tensors among the arguments.
        for node in graph.nodes:
            kind = type(node.op)
            if node.form is not None and kind is not nodes.Input and 0 in builder.shape(node):
                raise nodes.UnsupportedError("a tensor in it is empty")
            if kind is nodes.Input:
                self.positions.append(node.op.position)
                windows[node] = schedule.given(args[node.op.position])
                if node.op.position in steady:
                    schedule.steady.add(windows[node].slot)
            elif kind is nodes.Layer:
                run = runs.get(node, [node])
                if node is run[-1]:
                    methods |= layers.emit_run(builder, run, [choices[x] for x in run])
            else:
                windows[node] = EMITTERS[kind](builder, node)
        self.methods = list(methods.values())  # Those that the layers took.
        results: dict[Node, Window] = {}
        for node in graph.outputs:
            if type(node) is Node and node not in results:
                results[node] = _result(builder, node, {x.slot for x in results.values()})
        places = list(results)
        self._outputs = [
            (places.index(x), None) if type(x) is Node else (None, builder.sizes.value(x))
            for x in graph.outputs
        ]
        self.runner = Runner(schedule, list(results.values()), keep, recycles)

    def __call__(self, tensors: list[Tensor], copies: list[Tensor]) -> tuple[Any, ...]:
        made = self.runner(*tensors, copies=copies)
        return tuple([value if at is None else made[at] for at, value in self._outputs])


def _result(builder: Builder, node: Node, taken: set[int]) -> Window:
    """An output has the strides that it was captured with, and memory of its own."""
    window, schedule = builder.windows[node], builder.schedule
    is_torchs = type(node.op) is nodes.Opaque and node.op.layout in ("owned", "alias")
    if node.form is None or is_torchs:
        return window
    _, dtype, _, shape, strides = builder.captured(node.form)
    order, whole = order_of(shape, strides), schedule.slots[window.slot]
    is_ours = window.slot not in (*taken, *schedule.inputs, *schedule.foldings, *builder.literals)
    is_whole = math.prod(whole.shape) == math.prod(shape) and not window.offset
    if not (is_ours and is_whole and is_dense(window, order)):
        source, window = window, schedule.new(shape, order, dtype)
        copy(schedule, source, window)
    return viewed(window, shape, strides)
