"""Makes the program of a graph, for a recipe and the sizes of one call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from autolayout.graph import nodes
from autolayout.graph.formulas import Literal
from autolayout.graph.nodes import Graph, Node
from autolayout.graph.recipe import Recipe
from autolayout.graph.runs import runs_of, writes_parts
from autolayout.graph.runtime import layers
from autolayout.graph.runtime.builder import GraphBuilder
from autolayout.graph.runtime.emitters import EMITTERS
from autolayout.graph.runtime.fusing import Fusing, TooEarlyError
from autolayout.graph.sizes import Sizes
from autolayout.program.program import Buffer, Program, Role
from autolayout.program.windows import Window, is_dense, viewed
from autolayout.support.strides import order_of
from autolayout.targets.lookup import target_for

NUMBER = Buffer(Role.INPUT, torch.int64, (0,), (0,))  # For an argument that no operation reads.


class Emitted(NamedTuple):
    program: Program  # Its inputs are the graph's arguments, the numbers among them too.
    # For each output, its position in a list of the arguments, the results and then `numbers`.
    outputs: list[int] | None  # None if they are the results.
    numbers: list[Any]
    methods: list[str]  # Those that the layers took.


def sizes_of(graph: Graph, args: Sequence[Any]) -> Sizes:
    return Sizes({symbol: args[at] for symbol, at in graph.symbols.items() if at < len(args)})


def emit(graph: Graph, recipe: Recipe, sizes: Sizes, steady: frozenset[int]) -> Emitted:
    """`steady` has the positions of the arguments that may be copied. Raises `UnsupportedError`."""
    safe_from = 0
    while True:
        try:
            return _emit(graph, recipe, sizes, steady, safe_from)
        except TooEarlyError as error:
            safe_from = error.position + 1


def _emit(
    graph: Graph, recipe: Recipe, sizes: Sizes, steady: frozenset[int], safe_from: int
) -> Emitted:
    builder = GraphBuilder(target_for(graph.device), sizes, recipe.compiled)
    windows, builder.steady = builder.windows, set(steady)
    inputs = {x.op.position: x for x in graph.nodes if type(x.op) is nodes.Input}
    for at in range(graph.arguments):
        if (node := inputs.get(at)) is None:
            builder.buffers.append(NUMBER)
        else:
            windows[node] = builder.buffer(Role.INPUT, builder.captured(node.form))
    choices = dict(zip(graph.layers(), recipe.layers, strict=True))
    methods = {node: choice.method for node, choice in choices.items()}
    runs = runs_of(graph, sizes, [x for x in methods if writes_parts(methods[x])])
    order = sorted([x for x in graph.nodes if x not in windows], key=lambda x: not _is_early(x))
    fusing = Fusing(builder, graph, order, safe_from) if graph.fuses else None
    for node in order:
        if node.form is not None and any(size < 1 for size in builder.shape(node)):
            raise nodes.UnsupportedError(f"its tensor {node.name} is empty")
        if fusing:
            fusing.emit(node)
        elif type(node.op) is not nodes.Layer:
            windows[node] = EMITTERS[type(node.op)](builder, node)
        elif node is (run := runs.get(node, [node]))[-1]:
            methods |= layers.emit_run(builder, run, [choices[x] for x in run])
        if node in graph.rounded:
            windows[node] = builder.converted(windows[node], builder.captured(node.form).dtype)
    if fusing:
        fusing.finish()
    results: dict[Node, Window] = {}
    for node in graph.outputs:
        if type(node) is Node and node not in results:
            results[node] = _result(builder, node, {x.slot for x in results.values()})
    for pair in builder.waiting:
        builder.copy(*pair)
    places, outputs, numbers = list(results), [], list[Any]()
    for output in graph.outputs:
        if type(output) is nodes.Argument:
            outputs.append(output.position)
        elif type(output) is Node:
            outputs.append(graph.arguments + places.index(output))
        else:
            outputs.append(graph.arguments + len(places) + len(numbers))
            numbers.append(sizes.value(output))
    program = builder.finish(list(results.values()), "graph")._replace(takes_zeros=False)
    return Emitted(
        program, None if graph.outputs == places else outputs, numbers, list(methods.values())
    )


def _is_early(node: Node) -> bool:
    """Such a call of torch comes first, so that it does not cut a row of kernels in two."""
    return type(node.op) is nodes.Number or (type(node.op) is Literal and node.op.is_fixed)


def _result(builder: GraphBuilder, node: Node, taken: set[int]) -> Window:
    """An output has the strides that it was captured with, and memory of its own."""
    window = builder.windows[node]
    if node.form is None or node.is_owned:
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
