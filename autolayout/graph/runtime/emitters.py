"""How each kind of node, apart from layers, is added to a program."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.spec.containers import map_tensors
from autolayout.graph import nodes
from autolayout.graph.affine import Affine
from autolayout.graph.formulas import Literal
from autolayout.graph.nodes import Node, Widening
from autolayout.graph.reading.precision import may_overflow, steps_of
from autolayout.graph.runtime import floats, integers, recurrence, writes
from autolayout.graph.runtime.builder import GraphBuilder, conforming
from autolayout.graph.runtime.views import view_of
from autolayout.layers.chain import Chain
from autolayout.layers.integers import Integers
from autolayout.layers.resampling import Bilinear, Pool, Pooling
from autolayout.layers.transformers import (
    Attention,
    GroupNorm,
    Lookup,
    Masking,
    Norm,
    Rotary,
    Softmax,
)
from autolayout.program.builder import Folding
from autolayout.program.call import named
from autolayout.program.program import Role
from autolayout.program.windows import (
    Window,
    broadcast,
    channels_last,
    compact,
    dense,
    permuted,
    sliced,
    with_ones,
)
from autolayout.support.dtypes import HALF_DTYPES, LAYER_DTYPES, widened
from autolayout.support.strides import Order, order_of
from autolayout.torch_api.tensors import storage_id

# A literal is kept up to this size: one for all calls, or one for each exact shape.
_FIXED_BYTES, _OPEN_BYTES = 1 << 20, 1 << 14
_NO_TENSOR = dense((0,), torch.uint8)  # Such as a tuple, which only torch's operators read.
_FLIPPED = (0, 1, 3, 2)


def _order(window: Window) -> Order:
    """Dimensions of size 1 stay out of the way of channels that lie last."""
    rank = len(window.shape)
    if rank > 2 and window.strides[1] == 1 and window.shape[1] > 1:
        return order_of(window.shape, (*window.strides[:1], 0, *window.strides[2:]))
    return order_of(window.shape, window.strides)


def _following(builder: GraphBuilder, node: Any) -> Order:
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


def _folded(builder: GraphBuilder, node: Node) -> Window:
    assert node.constant is not None
    windows = [builder.windows[x] for x in node.constant.sources]
    slots, like = tuple([window.slot for window in windows]), builder.dense_as_captured(node)
    call = named(conforming, node.constant.call, like)
    if not builder.steady.issuperset(slots):
        return builder.call(call, windows, like)
    return builder.folded(Folding(node.label, call, slots), like)


def _siblings(builder: GraphBuilder, node: Node) -> Window:
    """A mere form, unless a copy may be kept."""
    assert node.constant is not None
    is_steady = builder.steady.issuperset(builder.windows[x].slot for x in node.constant.sources)
    return _folded(builder, node) if is_steady else builder.dense_as_captured(node)


def _literal(builder: GraphBuilder, node: Node) -> Window:
    like = builder.dense_as_captured(node)
    assert node.literal is not None
    call = node.literal.flattened((), lambda template: template.call(builder.sizes))
    is_kept = like.nbytes() <= (_FIXED_BYTES if node.literal.is_fixed else _OPEN_BYTES)
    return builder.call(
        named(conforming, call, like), (), like, Role.CONSTANT if is_kept else Role.MADE
    )


def _reshape(builder: GraphBuilder, node: Node) -> Window:
    return builder.reshaped(builder.windows[node.inputs[0]], builder.shape(node))


def _rounded(builder: GraphBuilder, node: Node) -> Window:
    x = builder.widened(builder.windows[node.inputs[0]])
    return builder.converted(x, builder.captured(node.form).dtype)


def _is_wide(builder: GraphBuilder, node: Node) -> bool:
    """Whether its largest input is held in float32. Converting the others costs less."""
    floats = [x for x in map(builder.windows.get, node.inputs) if x and x.dtype in LAYER_DTYPES]
    return bool(floats) and max(floats, key=Window.elements).dtype == torch.float32


def _view(builder: GraphBuilder, node: Node) -> Window:
    """Of its input as that lies or, if that allows none, as it was captured."""
    first, *others = node.inputs
    shape = builder.shape(node) if node.form else None
    as_captured = functools.partial(builder.as_captured, dtype=builder.windows[first].dtype)
    for lay_out in (builder.windows.__getitem__, as_captured):
        windows = [lay_out(first), *map(builder.windows.__getitem__, others)]
        if found := view_of(node.op.template, builder.sizes, windows, shape):
            return found
    raise nodes.UnsupportedError(f"{node.name} is no view here")


def _opaque(builder: GraphBuilder, node: Node) -> Window:
    op, is_free = node.op, node.op.layout == "any"
    widens = op.widening is not Widening.NEVER and _is_wide(builder, node)
    if op.template.autocast == node.dtype == torch.float16:  # Its casts may overflow.
        widens &= all(x.dtype != torch.float32 for x in node.sources())
    if op.widening is Widening.MULTIPLIES and node.dtype in HALF_DTYPES:
        widens &= not builder.target.has_half_units(node.dtype)

    def read(source: Node) -> Window:
        window = builder.windows[source]
        dtype = widened(window.dtype) if widens else source.dtype or window.dtype
        return builder.converted(window, dtype) if is_free else builder.as_captured(source, dtype)

    call = (replace(op.template, autocast=None) if widens else op.template).call(builder.sizes)
    windows = list(map(read, node.inputs))
    call = named(_on_a_copy, call) if op.copies_first else call
    if node.form is None or node.is_owned:
        like = _NO_TENSOR if node.form is None else builder.captured(node.form)
        return builder.call(
            call if op.layout == "alias" else named(_detaching, call), windows, like
        )
    like = builder.dense_as_captured(node)
    like = dense(like.shape, like.dtype, _following(builder, node)) if is_free else like
    out = builder.by_torch(
        call, windows, like._replace(dtype=widened(like.dtype)) if widens else like
    )
    limits = widens and node.dtype == torch.float16 and may_overflow(node)
    return builder.in_half_range(out) if limits else out


def _on_a_copy(function: Callable[..., Any], first: Tensor, *rest: Any) -> Any:
    return function(first.clone(), *rest)


def _detaching(function: Callable[..., Any], *inputs: Any) -> Any:
    """What was new as it was captured must not turn out to be a view of the arena."""
    given = {storage_id(x) for x in inputs if isinstance(x, Tensor)}
    return map_tensors(function(*inputs), lambda x: x.clone() if storage_id(x) in given else x)


def _by_torch(builder: GraphBuilder, node: Node, layout: str = "captured") -> Window:
    assert node.plain is not None
    plain = Node(node.name, replace(node.plain.op, layout=layout), node.plain.inputs, node.form)
    return _opaque(builder, plain)


def _integers(builder: GraphBuilder, node: Node) -> Window:
    emit = integers.take if type(node.op) is nodes.Take else integers.elementwise
    return emit(builder, node) or (_literal if node.literal else _by_torch)(builder, node)


def _chain(builder: GraphBuilder, node: Node) -> Window:
    inputs = [
        broadcast(builder.widened(builder.windows[x]), builder.shape(node)) for x in node.inputs
    ]
    return builder.chain(Chain(steps_of(node), inputs, _following(builder, node)))


def _norm(builder: GraphBuilder, node: Node) -> Window:
    x, weight, bias = (builder.windows[source] for source in node.inputs)
    op, dtype = node.op, builder.captured(node.form).dtype
    norm = Norm(x, weight, bias, math.prod(x.shape[-op.dims :]), op.eps, op.centres, dtype)
    return builder.target.emit(builder, norm) or _by_torch(builder, node)


def _rotary(builder: GraphBuilder, node: Node) -> Window:
    x, cos, sin = (broadcast(builder.windows[x], builder.shape(node)) for x in node.inputs)
    rotary = Rotary(x, cos, sin, builder.captured(node.form).dtype)
    return builder.target.emit(builder, rotary) or _by_torch(builder, node)


def _group_norm(builder: GraphBuilder, node: Node) -> Window:
    x, weight, bias = (builder.windows[source] for source in node.inputs)
    norm = GroupNorm(x, weight, bias, node.op.groups, node.op.eps)
    return builder.target.emit(builder, norm) or _by_torch(builder, node)


def _softmax(builder: GraphBuilder, node: Node) -> Window:
    x, dim = builder.windows[node.inputs[0]], node.op.dim
    dims = [*(each for each in _order(x) if each != dim), dim]
    out = builder.target.emit(builder, Softmax(permuted(x, dims), node.op.takes_logarithm))
    return permuted(out, list(map(dims.index, sorted(dims)))) if out else _by_torch(builder, node)


def _lookup(builder: GraphBuilder, node: Node) -> Window:
    lookup = Lookup(*(builder.windows[x] for x in node.inputs))
    return builder.target.emit(builder, lookup) or _by_torch(builder, node)


def _attention(builder: GraphBuilder, node: Node) -> Window:
    q, k, v = (builder.windows[source] for source in node.inputs[:3])
    if not builder.target.lowering_for(builder, Attention(q, k, v, is_causal=node.op.is_causal)):
        has_rows = all(x.strides[-1] == 1 for x in (q, k, v))
        return _by_torch(builder, node, "any" if has_rows else "captured")
    q, k, v, mask = (builder.as_cast(source, node.dtype) for source in node.inputs)
    if mask is not None and mask.dtype == torch.bool:
        mask = _in_floats(builder, mask, 0.0, -math.inf)
    scale = builder.sizes.value(node.op.scale)
    return builder.target.emit(builder, Attention(q, k, v, mask, scale, node.op.is_causal))


def _written_attention(builder: GraphBuilder, node: Node) -> Window:
    op, mask = node.op, builder.windows[node.inputs[-1]]
    factors = [builder.as_cast(source, node.dtype) for source in node.inputs[:-1]]
    batch = (1, 1, *builder.sizes.values(op.scores)[:-2])[-2:]
    shapes = [(*batch, *x.shape[-2:]) for x in factors]
    q, k, v = (dense(shape, factors[0].dtype) for shape in shapes)
    if not builder.target.lowering_for(builder, Attention(q, permuted(k, _FLIPPED), v)):
        for step in op.steps:
            builder.windows[step] = EMITTERS[type(step.op)](builder, step)
        return builder.windows[op.steps[-1]]
    q, k, v = map(builder.reshaped, factors, shapes)
    if op.fill is not None:
        mask = _in_floats(builder, mask, op.fill, 0.0)
    added = Masking.ADDED_IN_HALF if op.in_half else Masking.ADDED
    masking = added if op.fill is None else Masking.FILLED
    attention = Attention(q, permuted(k, _FLIPPED), v, mask, op.scale, False, masking)
    return builder.reshaped(builder.target.emit(builder, attention), builder.shape(node))


def _in_floats(builder: GraphBuilder, mask: Window, if_true: float, if_false: float) -> Window:
    """The layers of a model share the result."""
    call, given = named(_where, if_true, if_false), compact(mask)
    like = dense(given.shape, torch.float32)
    layer = Integers("add", like, given, floats=(if_true, if_false))
    return builder.shared.get(
        (mask, if_true, if_false),
        lambda: builder.target.emit(builder, layer) or builder.by_torch(call, [given], like),
    )


def _where(if_true: float, if_false: float, mask: Tensor) -> Tensor:
    return mask.new_full(mask.shape, if_false, dtype=torch.float32).masked_fill_(mask, if_true)


def _pool(builder: GraphBuilder, node: Node) -> Window:
    x, op, shape = builder.windows[node.inputs[0]], node.op, builder.shape(node)
    is_worth_a_copy, missing = op.taps or x.strides[1] == 1, 5 - len(x.shape)
    x = with_ones(x, 2, missing)
    if op.taps:
        given = (op.taps, 1), (op.stride, 1), (op.padding, 0), (op.dilation, 1)
        settings: Any = [(filler,) * missing + values for values, filler in given]
        sizes = (1,) * missing + shape[2:]
    else:
        settings, sizes = [x.shape[2:], (1, 1, 1), (0, 0, 0), (1, 1, 1)], (1, 1, 1)
    settings += op.largest, op.counts_padding
    out = is_worth_a_copy and builder.target.emit(builder, Pool(x, Pooling(*settings), sizes))
    return builder.reshaped(out, shape) if out else _by_torch(builder, node, "any")


def _bilinear(builder: GraphBuilder, node: Node) -> Window:
    """A mere form, if it is joined."""
    if node.op.is_joined and builder.copier:
        return dense(builder.shape(node), torch.float32, channels_last(4))
    return _interpolated(builder, node)


def _interpolated(builder: GraphBuilder, node: Node, out: Window | None = None) -> Window:
    """Along an axis that keeps its size, some of torch's kernels ignore the factor."""
    x, op, shape = builder.windows[node.inputs[0]], node.op, builder.shape(node)
    axes = zip(x.shape[2:], shape[2:], op.factors, strict=True)
    is_ambiguous = any(size == wanted and factor not in (None, 1) for size, wanted, factor in axes)
    if is_ambiguous:
        return _by_torch(builder, node)
    bilinear = Bilinear(x, shape, op.factors, op.aligns_corners, out)
    return builder.target.emit(builder, bilinear) or _by_torch(builder, node, "any")


def _part(builder: GraphBuilder, node: Node) -> Window:
    whole = builder.windows[node.inputs[0]]
    return whole[node.op.at] if type(whole) is list else _by_torch(builder, node)


def _join(builder: GraphBuilder, node: Node) -> Window:
    dtype = torch.float32 if _is_wide(builder, node) else builder.captured(node.form).dtype
    out = builder.new(builder.shape(node), dtype, order := _following(builder, node))
    dim, start = node.op.dim, 0
    for source in node.inputs:
        window = builder.windows[source]
        part, start = sliced(out, dim, start, window.shape[dim]), start + window.shape[dim]
        if type(source.op) is nodes.Bilinear and window.slot < 0:
            is_fit = order == channels_last(4) and dtype == torch.float32
            window = _interpolated(builder, source, part if is_fit else None)
        if window is not part:
            builder.copy(window, part)
    return out


def _roll(builder: GraphBuilder, node: Node) -> Window:
    x = builder.windows[node.inputs[0]]
    pairs = [(x, out := builder.new(x.shape, x.dtype, _following(builder, node)))]
    for dim, shift in node.op.shifts:
        size = x.shape[dim]
        cut = builder.sizes.value(shift) % size
        pairs = [
            (sliced(source, dim, start, count), sliced(target, dim, to, count))
            for source, target in pairs
            for start, to, count in ((0, cut, size - cut), (size - cut, 0, cut))
        ]
    for pair in pairs:
        builder.copy(*pair)
    return out


def _pad(builder: GraphBuilder, node: Node) -> Window:
    x = builder.windows[node.inputs[0]]
    margins: Any = [builder.sizes.values(pair) for pair in node.op.margins]
    if not builder.copier or any(size < 0 for pair in margins for size in pair):
        return _by_torch(builder, node, "any")
    return builder.padded(x, margins, _following(builder, node)) if any(map(any, margins)) else x


EMITTERS: dict[type, Callable[[GraphBuilder, Node], Any]] = {
    Affine: lambda builder, node: builder.windows[node.inputs[-1]],  # Its layer reads its inputs.
    nodes.Folded: _folded,
    nodes.Siblings: _siblings,
    nodes.Rounded: _rounded,
    Literal: _literal,
    nodes.Reshape: _reshape,
    nodes.View: _view,
    nodes.Opaque: _opaque,
    nodes.Chain: _chain,
    nodes.Fused: _by_torch,  # Unless `fusing` computes it.
    nodes.Number: floats.emit,
    nodes.Norm: _norm,
    nodes.WrittenNorm: _norm,
    nodes.Rotary: _rotary,
    nodes.GroupNorm: _group_norm,
    nodes.Softmax: _softmax,
    nodes.Lookup: _lookup,
    nodes.Integers: _integers,
    nodes.Take: _integers,
    nodes.Attention: _attention,
    nodes.WrittenAttention: _written_attention,
    nodes.Pool: _pool,
    nodes.Bilinear: _bilinear,
    nodes.Join: _join,
    nodes.Recurrent: lambda builder, node: (
        recurrence.emit(builder, node) or _by_torch(builder, node)
    ),
    nodes.Part: _part,
    nodes.Pad: _pad,
    nodes.Roll: _roll,
    nodes.Append: writes.append,
    nodes.Write: writes.write,
}
