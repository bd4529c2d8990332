"""Folds and fuses nodes. A node that absorbs a later one takes its place in the order."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autolayout.graph import nodes
from autolayout.graph.affine import affine, vectors_of
from autolayout.graph.formulas import Place, Template
from autolayout.graph.nodes import Chain, Graph, Layer, Node, Siblings
from autolayout.graph.reading import decoders
from autolayout.graph.reading.attention import join_attention
from autolayout.graph.reading.constants import combined, drop_repeats
from autolayout.graph.reading.precision import cast_weights, rounded_values, steps_of
from autolayout.graph.sizes import Form
from autolayout.layers.chain import MAX_INPUTS, MAX_STEPS, Step
from autolayout.layers.convolution import ACTIVATIONS, IDENTITY, Activation
from autolayout.program.call import Call, named
from autolayout.support.strides import dense_strides

Absorbed = tuple[Layer, list[Any]] | None  # The operation and the inputs of a fused layer.


def fuse(graph: Graph) -> None:
    cast_weights(graph)
    _prune(graph)
    for rewrite in REWRITES.values():
        rewrite(graph)
        _prune(graph)
    graph.rounded = rounded_values(graph)


def _prune(graph: Graph) -> None:
    """List what is needed, each node after its inputs. Torch's operators may raise, and stay."""
    kinds = *nodes.MAY_RAISE, nodes.Input
    needed = {node for node in graph.nodes if type(node.op) in kinds and not node.is_absorbed}
    needed |= {x for x in graph.outputs if type(x) is Node}
    needed -= {x for y in graph.nodes if type(y.op) is nodes.WrittenAttention for x in y.op.steps}
    waiting = list(needed)
    while waiting:
        new = set(waiting.pop().sources()) - needed
        needed |= new
        waiting += new
    listed: dict[Node, None] = {}
    for node in filter(needed.__contains__, graph.nodes):
        _list(node, listed)
    graph.nodes = list(listed)


def _list(node: Node, listed: dict[Node, None]) -> None:
    for source in node.sources():
        if source not in listed:
            _list(source, listed)
    listed[node] = None


def _dense(shape: tuple[int, ...], dtype: Any) -> Form:
    return Form(shape, dense_strides(shape, range(len(shape))), dtype)


def _folded(call: Call, parts: list[Any], shape: tuple[int, ...]) -> Node:
    form = _dense(shape, parts[0].dtype)
    return Node(parts[0].name, nodes.Folded(), [], form, combined(call, parts))


def _absorb_padding(graph: Graph) -> None:
    for node in graph.layers():
        pad, settings = node.inputs[0], node.op.settings
        if type(pad.op) is not nodes.Pad or not settings or settings["transposed"]:
            continue
        margins = pad.op.margins[2:]
        is_usual = all(type(x) is int and x >= 0 for pair in margins for x in pair)
        if is_usual and pad.op.margins[:2] == ((0, 0), (0, 0)):
            node.inputs[0], node.fused, node.plain = pad.inputs[0], pad.fused + node.fused, None
            if all(before == after for before, after in margins):
                pairs = zip(settings["padding"], margins, strict=True)
                padding = [own + more for own, (more, _) in pairs]
                node.op = replace(node.op, settings=settings | {"padding": padding})
            else:
                node.op = replace(node.op, margins=margins)


def _fuse_into_layers(graph: Graph) -> None:
    users = graph.users()
    for node in graph.nodes:
        for layer in node.sources() if type(node.op) in (nodes.BatchNorm, Chain) else ():
            is_open = type(layer.op) is Layer and layer.op.activation == IDENTITY
            if is_open and users[layer] == [node] and (found := _absorbed(layer, node)):
                node.op, node.inputs = found
                node.name, node.fused, node.plain = layer.name, layer.fused + node.fused, None
                break
        if type(node.op) is nodes.BatchNorm:
            _as_chain(node)


def _absorbed(layer: Node, node: Node) -> Absorbed:
    if node.shape != layer.shape or (type(node.op) is Chain and len(node.op.steps) > 1):
        return None
    if (layer.op.dtype == torch.float16) != (node.dtype == torch.float16):
        return None  # All of a layer has one range.
    absorb = EPILOGUES.get(node.op.steps[0].name if type(node.op) is Chain else "batch_norm")
    return absorb(layer, node) if absorb else None


def _with_activation(layer: Node, node: Node) -> Absorbed:
    (step,) = node.op.steps
    if step.name == "leaky_relu" and abs(step.low) > 1 and node.dtype == torch.float16:
        return None  # It may leave the range.
    return replace(layer.op, activation=Activation(step.name, *step[3:])), layer.inputs


def _with_residual(layer: Node, node: Node) -> Absorbed:
    x, weight, bias, residual = layer.inputs
    others = [each for each in node.inputs if each is not layer]
    return (layer.op, [x, weight, bias, *others]) if others and residual is None else None


def _with_batch_norm(layer: Node, node: Node) -> Absorbed:
    x, weight, added, residual = layer.inputs
    _, scale, shift = node.inputs
    if residual or not _is_constant(added) or not (layer.op.settings or len(layer.shape) == 2):
        return None
    bias, first_scale, first_shift = vectors_of(added)
    if first_scale is not None:
        shift = _folded(named(torch.addcmul), [shift, first_shift, scale], shift.shape)
        scale = _folded(named(torch.mul), [first_scale, scale], scale.shape)
    return layer.op, [x, weight, affine(bias, scale, shift), None]


def _is_constant(bias: Node | None) -> bool:
    return all(x is None or x.constant for x in vectors_of(bias))


def _as_chain(node: Node) -> None:
    x, *vectors = node.inputs
    shape = (*vectors[0].shape, *[1] * (len(node.shape) - 2))
    form = Form(shape, (1,) * len(shape), torch.float32)
    node.inputs = [x, *(Node(each.name, nodes.Reshape(), [each], form) for each in vectors)]
    node.op = Chain((Step("mul", 0, 1), Step("add", MAX_INPUTS, 2)))


def _join_chains(graph: Graph) -> None:
    users = graph.users()
    for node in reversed(graph.nodes):
        tried: set[Node] = set()
        while type(node.op) is Chain and users[node]:
            ready = [x for x in node.inputs if type(x.op) is Chain and users[x] == [node]]
            source = next((x for x in ready if x not in tried and x.shape == node.shape), None)
            if source is None:
                break
            tried.add(source)
            if _join(source, node):
                users[source] = []
                for each in source.inputs:
                    users[each] = list(
                        dict.fromkeys(node if x is source else x for x in users[each])
                    )


def _join(first: Node, second: Node) -> bool:
    """Put the steps of `first` before those of `second`, if they fit."""
    inputs = list(dict.fromkeys([*first.inputs, *(x for x in second.inputs if x is not first)]))
    count = len(steps_of(first))
    if len(inputs) > MAX_INPUTS or count + len(steps_of(second)) > MAX_STEPS:
        return False
    steps = []
    for node, own, shift in ((first, steps_of(first), 0), (second, second.op.steps, count)):
        moves = [MAX_INPUTS + count - 1 if x is first else inputs.index(x) for x in node.inputs]
        for step in own:
            a, b = (moves[r] if r < MAX_INPUTS else r + shift for r in (step.a, step.b))
            steps.append(step if step.name == "number" else step._replace(a=a, b=b))
    second.op, second.inputs, second.plain = Chain(tuple(steps)), inputs, None
    second.fused = first.fused + second.fused
    return True


def _fuse_gates(graph: Graph) -> None:
    """A linear layer takes in the factor of a gated MLP."""
    users = graph.users()
    for node in graph.nodes:
        if type(node.op) is not Chain or [step.name for step in node.op.steps] != ["mul"]:
            continue
        for layer, gate in itertools.permutations(node.inputs, 2):
            is_bare = layer.op == Layer(dtype=node.dtype) and layer.inputs[3] is None  # type: ignore[arg-type]
            if is_bare and users[layer] == [node] and layer.shape == gate.shape == node.shape:
                node.op, node.inputs = replace(layer.op, is_gated=True), [*layer.inputs[:3], gate]
                node.name, node.fused, node.plain = layer.name, layer.fused + node.fused, None
                break


def _interpolate_into_joins(graph: Graph) -> None:
    """Its input must still have its values by then, so torch may not write to that."""
    for node, users in graph.users().items():
        if type(node.op) is nodes.Bilinear and node.dtype == torch.float32 and len(users) == 1:
            is_join = users[0] is not None and users[0].op == nodes.Join(1)
            node.op = replace(node.op, is_joined=is_join and not node.inputs[0].is_owned)


def _join_siblings(graph: Graph) -> None:
    """Projections of one input become one product, whose result they slice.

    Their weights are joined only for a lowering that keeps a copy anyway.
    """
    families, outputs = defaultdict(list), graph.outputs
    for node in graph.layers():
        x, weight, bias, residual = node.inputs
        is_bare = node.op == Layer(dtype=node.op.dtype) and residual is None and _is_constant(bias)
        if is_bare and not any(node is output for output in outputs):
            families[x, node.op.dtype, weight.dtype, bias and bias.dtype].append(node)
    for (x, dtype, *_), family in families.items():
        if len(family) < 2:
            continue
        widths = [node.inputs[1].shape[0] for node in family]
        depth, total = family[0].inputs[1].shape[1], sum(widths)
        weights = [node.inputs[1] for node in family]
        weight = replace(
            _folded(named(_cat), weights, (total, depth)), op=Siblings(), inputs=weights
        )
        columns = zip(*(vectors_of(node.inputs[2]) for node in family), strict=True)
        bias, scale, shift = map(_joined, columns, (0.0, 1.0, 0.0), [widths] * 3)
        bias = affine(bias, scale, shift) if scale and shift else bias
        form = Form((*x.shape[:-1], total), (), dtype)
        whole = Node(family[0].name, Layer(dtype=dtype), [x, weight, bias, None], form)
        whole.fused = [f"{len(family)} projections"]
        for at, node in enumerate(family):
            part = Template("narrow", (Place(0), -1, sum(widths[:at]), widths[at]), {})
            node.op, node.inputs, node.plain = nodes.View(part), [whole], None


def _joined(vectors: Sequence[Node | None], neutral: float, widths: list[int]) -> Node | None:
    """The vectors in a row, with `neutral` in the place of those that are absent."""
    present, places = [x for x in vectors if x], [x is not None for x in vectors]
    if not present:
        return None
    if all(places):
        return Node(
            present[0].name, nodes.Join(0), present, _dense((sum(widths),), present[0].dtype)
        )
    return _folded(named(_in_a_row, places, neutral, widths), present, (sum(widths),))


def _in_a_row(places: list[bool], neutral: float, widths: list[int], *parts: Tensor) -> Tensor:
    given, pairs = iter(parts), zip(places, widths, strict=True)
    return _cat(*(next(given) if has else parts[0].new_full((n,), neutral) for has, n in pairs))


def _cat(*parts: Tensor) -> Tensor:
    return torch.cat(parts)


# What a layer absorbs, by the name of the step that follows it.
EPILOGUES = {
    "batch_norm": _with_batch_norm,
    "add": _with_residual,
    **dict.fromkeys(ACTIVATIONS, _with_activation),
}
# In the order in which they run.
REWRITES = {
    "padding": _absorb_padding,
    "repeated masks": drop_repeats,
    "written attention": join_attention,
    "written norms": decoders.join_norms,
    "rotary embeddings": decoders.join_rotations,
    "shared heads": decoders.share_heads,
    "epilogues": _fuse_into_layers,
    "joined chains": _join_chains,
    "joined siblings": _join_siblings,
    "gates": _fuse_gates,
    "joined interpolation": _interpolate_into_joins,
}
