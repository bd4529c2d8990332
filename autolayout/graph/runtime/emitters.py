"""How each kind of node, apart from layers, is added to a schedule."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.spec.containers import map_tensors
from autolayout.graph import nodes
from autolayout.graph.affine import Affine
from autolayout.graph.nodes import Node
from autolayout.graph.runtime.builder import Builder, conforming, dense_like
from autolayout.operators.site import stand_in
from autolayout.program.builder import Folding, nbytes_of
from autolayout.program.operations import Window
from autolayout.program.windows import permuted, sliced, viewed, with_ones
from autolayout.support.interrupts import own
from autolayout.support.strides import Order, order_of
from autolayout.targets.cpu.routines import attention, bilinear, chain, norm, pool
from autolayout.targets.cpu.routines.copy import copy
from autolayout.targets.cpu.routines.routine import lanes
from autolayout.torch_api.tensors import storage_id

# A literal is kept up to this size: one for all calls, or one for each exact shape.
_FIXED_BYTES, _OPEN_BYTES = 1 << 20, 1 << 14
_FLIPPED = (0, 1, 3, 2)


def _order(window: Window) -> Order:
    """Dimensions of size 1 stay out of the way of channels that lie last."""
    rank = len(window.shape)
    if rank > 2 and window.strides[1] == 1 and window.shape[1] > 1:
        return order_of(window.shape, (*window.strides[:1], 0, *window.strides[2:]))
    return order_of(window.shape, window.strides)


def _following(builder: Builder, node: Any) -> Order:
    """The order of a node's largest input that is no weight, so that nothing is transposed."""
    rank = len(node.form.shape)
    given = [builder.windows[x] for x in node.sources() if x.constant is None]
    whole = [
        x
        for x in given
        if len(x.shape) == rank and all(s or n == 1 for n, s in zip(*x[3:], strict=True))
    ]
    if not whole:
        return order_of(*builder.captured(node.form)[3:])
    return _order(max(whole, key=lambda window: math.prod(window.shape)))


def _folded(builder: Builder, node: Node) -> Window:
    assert node.constant is not None
    _, sources, evaluate = node.constant
    windows, like = [builder.windows[x] for x in sources], builder.captured(node.form)
    like = dense_like(like.shape, order_of(like.shape, like.strides), like.dtype)

    def function(*tensors: Tensor) -> Tensor:
        return evaluate(dict(zip(sources, tensors, strict=True)))

    slots = tuple([window.slot for window in windows])
    if not builder.schedule.steady.issuperset(slots):
        return builder.call(function, windows, like)
    return builder.schedule.folded(Folding(node.label, conforming(function, like), slots), like)


def _literal(builder: Builder, node: Node) -> Window:
    literal, sizes, like = node.op, builder.sizes, builder.captured(node.form)
    like = dense_like(like.shape, order_of(like.shape, like.strides), like.dtype)
    evaluate = conforming(lambda: literal.evaluate(sizes, {}), like)
    if nbytes_of(like) > (_FIXED_BYTES if literal.is_fixed else _OPEN_BYTES):
        return builder.call(evaluate, (), like)
    kept = literal.kept if literal.is_fixed else []

    def value() -> Tensor:
        if not kept:
            kept.append(evaluate())
        return kept[0]

    made = builder.schedule.call(value, (), like.shape, like.strides, like.dtype)
    builder.literals.add(made.slot)
    return made


def _reshape(builder: Builder, node: Node) -> Window:
    return builder.reshaped(builder.windows[node.inputs[0]], builder.shape(node))


def _view(builder: Builder, node: Node) -> Window:
    """Torch makes the view, of a meta tensor that lies as our window does."""
    function, first = node.op.template.bound(builder.sizes), node.inputs[0]
    others = [
        stand_in(x.shape, x.strides, x.dtype)
        for x in map(builder.windows.__getitem__, node.inputs[1:])
    ]
    for lay_out in (builder.windows.__getitem__, builder.as_captured):
        window = lay_out(first)
        meta = stand_in(window.shape, window.strides, window.dtype)
        try:
            view = function(meta, *others)
        except own(RuntimeError):
            continue
        if storage_id(view) == storage_id(meta):
            return viewed(window, view.shape, view.stride(), view.storage_offset())
    raise nodes.UnsupportedError(f"{node.name} is no view here")


def _opaque(builder: Builder, node: Node) -> Window:
    op, schedule = node.op, builder.schedule
    call = function = op.template.bound(builder.sizes)
    is_free = op.layout == "any"
    windows = [builder.windows[x] if is_free else builder.as_captured(x) for x in node.inputs]
    if op.copies_first:
        function = lambda first, *rest: call(first.clone(), *rest)  # noqa: E731
    unchecked = function if op.layout == "alias" else _detaching(function)
    if node.form is None:
        return schedule.call(unchecked, windows, (), ())
    like = builder.captured(node.form)
    if op.layout in ("owned", "alias"):
        return schedule.call(unchecked, windows, like.shape, like.strides, like.dtype)
    order = _following(builder, node) if is_free else order_of(like.shape, like.strides)
    return builder.call(function, windows, dense_like(like.shape, order, like.dtype))


def _detaching(function: Callable[..., Any]) -> Callable[..., Any]:
    """What was new as it was captured must not turn out to be a view of the arena."""

    def call(*inputs: Any) -> Any:
        given = {storage_id(x) for x in inputs if isinstance(x, Tensor)}
        return map_tensors(function(*inputs), lambda x: x.clone() if storage_id(x) in given else x)

    return call


def _by_torch(builder: Builder, node: Node, layout: str = "captured") -> Window:
    assert node.plain is not None
    plain = Node(node.name, replace(node.plain.op, layout=layout), node.plain.inputs, node.form)
    return _opaque(builder, plain)


def _chain(builder: Builder, node: Node) -> Window:
    inputs = [builder.windows[x] for x in node.inputs]
    order = _following(builder, node)
    return chain.emit(builder.schedule, node.op.steps, inputs, builder.shape(node), order)


def _norm(builder: Builder, node: Node) -> Window:
    x, weight, bias = (builder.windows[source] for source in node.inputs)
    columns = math.prod(x.shape[-node.op.dims :])
    if not builder.schedule.compiles or columns > norm.MAX_COLUMNS:
        return _by_torch(builder, node)
    matrix = builder.reshaped(x, (math.prod(x.shape) // columns, columns))
    weight, bias = (each and builder.reshaped(each, (columns,)) for each in (weight, bias))
    out = norm.emit(builder.schedule, matrix, weight, bias, node.op.eps, node.op.centres)
    return builder.reshaped(out, x.shape)


def _attention(builder: Builder, node: Node) -> Window:
    q, k, v, mask = (builder.windows[source] for source in node.inputs)
    if not (builder.schedule.compiles and attention.suits(q, k, v)):
        has_rows = all(x.strides[-1] == 1 for x in (q, k, v))
        return _by_torch(builder, node, "any" if has_rows else "captured")
    if mask is not None and mask.dtype == torch.bool:
        mask = _in_floats(builder, mask, 0.0, -math.inf)
    scale = builder.sizes.value(node.op.scale)
    return attention.emit(builder.schedule, (q, k, v), mask, scale, node.op.is_causal)


def _written_attention(builder: Builder, node: Node) -> Window:
    op, (*factors, mask) = node.op, (builder.windows[source] for source in node.inputs)
    batch = (1, 1, *builder.sizes.values(op.scores)[:-2])[-2:]
    shapes = [(*batch, *x.shape[-2:]) for x in factors]
    q, k, v = (dense_like(shape, range(4)) for shape in shapes)
    if not (builder.schedule.compiles and attention.suits(q, permuted(k, _FLIPPED), v)):
        for step in op.steps:
            builder.windows[step] = EMITTERS[type(step.op)](builder, step)
        return builder.windows[op.steps[-1]]
    q, k, v = map(builder.reshaped, factors, shapes)
    if op.fill is not None:
        mask = _in_floats(builder, mask, op.fill, 0.0)
    masking = attention.ADDED if op.fill is None else attention.FILLED
    heads = q, permuted(k, _FLIPPED), v
    out = attention.emit(builder.schedule, heads, mask, op.scale, False, masking)
    return builder.reshaped(out, builder.shape(node))


def _in_floats(builder: Builder, mask: Window, if_true: float, if_false: float) -> Window:
    def convert(mask: Tensor) -> Tensor:
        return mask.new_full(mask.shape, if_false, dtype=torch.float32).masked_fill_(mask, if_true)

    if (key := (mask, if_true, if_false)) not in builder.shared:
        shape = [size if step else 1 for size, step in zip(*mask[3:], strict=True)]
        like = dense_like(shape, range(len(shape)))
        builder.shared[key] = builder.call(convert, [viewed(mask, shape, mask.strides)], like)
    return builder.shared[key]


def _pool(builder: Builder, node: Node) -> Window:
    x, op, shape = builder.windows[node.inputs[0]], node.op, builder.shape(node)
    is_worth_a_copy = op.taps or x.strides[1] == 1
    if not (builder.schedule.compiles and x.shape[1] >= lanes() and is_worth_a_copy):
        return _by_torch(builder, node, "any")
    missing = 5 - len(x.shape)
    x = with_ones(x, 2, missing)
    if op.taps:
        given = (op.taps, 1), (op.stride, 1), (op.padding, 0), (op.dilation, 1)
        settings: Any = [(filler,) * missing + values for values, filler in given]
        sizes = (1,) * missing + shape[2:]
    else:
        settings, sizes = [x.shape[2:], (1, 1, 1), (0, 0, 0), (1, 1, 1)], (1, 1, 1)
    settings += op.largest, op.counts_padding
    return builder.reshaped(pool.emit(builder.schedule, x, pool.Pooling(*settings), sizes), shape)


def _repeat(builder: Builder, node: Node) -> Window:
    """A copy from a view that reads each pixel several times."""
    x, shape = builder.windows[node.inputs[0]], builder.shape(node)
    factors = [divmod(wanted, size) for wanted, size in zip(shape[2:], x.shape[2:], strict=True)]
    if any(rest or factor.bit_count() != 1 for factor, rest in factors):
        return _by_torch(builder, node)
    out = builder.schedule.new(shape, _order(x))
    sizes, reads, writes = list(shape[:2]), list(x.strides[:2]), list(out.strides[:2])
    for dim, (factor, _) in enumerate(factors, 2):
        sizes += x.shape[dim], factor
        reads += x.strides[dim], 0
        writes += out.strides[dim] * factor, out.strides[dim]
    copy(builder.schedule, viewed(x, sizes, reads), viewed(out, sizes, writes))
    return out


def _bilinear(builder: Builder, node: Node) -> Window:
    """Along an axis that keeps its size, some of torch's kernels ignore the factor."""
    x, op, shape = builder.windows[node.inputs[0]], node.op, builder.shape(node)
    axes = zip(x.shape[2:], shape[2:], op.factors, strict=True)
    is_ambiguous = any(size == wanted and factor not in (None, 1) for size, wanted, factor in axes)
    if not builder.schedule.compiles or x.shape[1] < lanes() or is_ambiguous:
        return _by_torch(builder, node, "captured" if is_ambiguous else "any")
    return bilinear.emit(builder.schedule, x, shape, op.factors, op.aligns_corners)


def _join(builder: Builder, node: Node) -> Window:
    out = builder.schedule.new(builder.shape(node), _following(builder, node))
    dim, start = node.op.dim, 0
    for window in [builder.windows[x] for x in node.inputs]:
        copy(builder.schedule, window, sliced(out, dim, start, window.shape[dim]))
        start += window.shape[dim]
    return out


def _pad(builder: Builder, node: Node) -> Window:
    margins: Any = [builder.sizes.values(pair) for pair in node.op.margins]
    if min(map(min, margins)) < 0:
        return _by_torch(builder, node, "any")
    x = builder.windows[node.inputs[0]]
    return builder.padded(x, margins, _order(x))


EMITTERS: dict[type, Callable[[Builder, Node], Window]] = {
    Affine: lambda builder, node: builder.windows[node.inputs[-1]],  # Its layer reads its inputs.
    nodes.Folded: _folded,
    nodes.Literal: _literal,
    nodes.Reshape: _reshape,
    nodes.View: _view,
    nodes.Opaque: _opaque,
    nodes.Chain: _chain,
    nodes.Norm: _norm,
    nodes.Attention: _attention,
    nodes.WrittenAttention: _written_attention,
    nodes.Pool: _pool,
    nodes.Repeat: _repeat,
    nodes.Bilinear: _bilinear,
    nodes.Join: _join,
    nodes.Pad: _pad,
}
