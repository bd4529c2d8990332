"""A graph that is bound to one exact shape."""

import math
from collections.abc import Sequence
from typing import Any

from autolayout.graph import nodes
from autolayout.graph.nodes import Graph, Node
from autolayout.graph.recipe import Recipe
from autolayout.graph.runs import runs_of, writes_parts
from autolayout.graph.runtime import layers
from autolayout.graph.runtime.builder import GraphBuilder
from autolayout.graph.runtime.emitters import EMITTERS
from autolayout.graph.sizes import Sizes
from autolayout.hardware.devices import CPU
from autolayout.program.operations import Kernel
from autolayout.program.program import Role
from autolayout.program.windows import Window, is_dense, viewed
from autolayout.support.strides import order_of
from autolayout.targets.lookup import HOST
from autolayout.targets.runner import Keep, Runner
from autolayout.torch_api.dispatcher import without_autocast


def sizes_of(graph: Graph, args: Sequence[Any]) -> Sizes:
    return Sizes({symbol: args[position] for symbol, position in graph.symbols.items()})


class BoundGraph:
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
        builder = GraphBuilder(HOST, sizes_of(graph, args), recipe.compiled)
        windows, inputs = builder.windows, [x for x in graph.nodes if type(x.op) is nodes.Input]
        self.positions: list[int] = [x.op.position for x in inputs]  # Among the arguments.
        for node, at in zip(inputs, self.positions, strict=True):
            windows[node] = builder.given(args[at].shape, args[at].stride(), args[at].dtype)
        builder.steady = {slot for slot, at in enumerate(self.positions) if at in steady}
        choices = dict(zip(graph.layers(), recipe.layers, strict=True))
        methods = {node: choice.method for node, choice in choices.items()}
        runs = runs_of(graph, builder.sizes, [x for x in methods if writes_parts(methods[x])])
        for node in [x for x in graph.nodes if x not in windows]:
            if node.form is not None and 0 in builder.shape(node):
                raise nodes.UnsupportedError("a tensor in it is empty")
            if type(node.op) is not nodes.Layer:
                windows[node] = EMITTERS[type(node.op)](builder, node)
            elif node is (run := runs.get(node, [node]))[-1]:
                methods |= layers.emit_run(builder, run, [choices[x] for x in run])
            if node in graph.rounded:
                windows[node] = builder.converted(windows[node], builder.captured(node.form).dtype)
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
        self.program = builder.finish(list(results.values()), "graph")
        self._runner = Runner(self.program, CPU, keep, recycles=recycles)

    def kernels(self) -> frozenset[Kernel]:
        return frozenset(self._runner.kernels())

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        with without_autocast():
            made = self._runner([args[at] for at in self.positions])
        made = (made,) if len(self.program.results) == 1 else made
        return tuple([value if at is None else made[at] for at, value in self._outputs])


def _result(builder: GraphBuilder, node: Node, taken: set[int]) -> Window:
    """An output has the strides that it was captured with, and memory of its own."""
    window = builder.windows[node]
    is_torchs = type(node.op) is nodes.Opaque and node.op.layout in ("owned", "alias")
    if node.form is None or is_torchs:
        return window
    _, dtype, _, shape, strides = wanted = builder.captured(node.form)
    order, whole = order_of(shape, strides), builder.buffers[window.slot]
    if not is_dense(wanted, order):  # Such as a slice that took everything as it was captured.
        raise nodes.UnsupportedError("a result has gaps, or repeats its elements")
    is_ours = window.slot not in taken and whole.role in (Role.TEMPORARY, Role.MADE)
    is_whole = math.prod(whole.shape) == math.prod(shape) and not window.offset
    if not (is_ours and is_whole and is_dense(window, order) and window.dtype == dtype):
        source, window = window, builder.new(shape, dtype, order)
        builder.copy(source, window)
    return viewed(window, shape, strides)
