"""Scaled dot-product attention, by `attention.h`."""

from typing import Any, NamedTuple

import torch

from autolayout.layers.transformers import Attention
from autolayout.program.builder import Builder
from autolayout.program.windows import Window, broadcast, compact, viewed
from autolayout.support.strides import even_blocks
from autolayout.targets.cpu.kernels.tiles import padded
from autolayout.targets.cpu.routines.routine import Source, Triple, launch, threads_for, tiled

_MAX_HEAD_FLOATS = 1 << 18  # Of keys and values. Torch works on longer ones block by block.


class _Parameters(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    depth: int
    width: int
    group: int  # Heads that share keys and values.
    q: Triple
    k: Triple
    v: Triple
    mask: Triple
    masking: int
    is_causal: int
    scale: float
    block_queries: int
    scratch_step: int


SOURCE = Source("attention", _Parameters, 6, ("floats", "activations", "scores", "squares"))


def has_usual_heads(layer: Attention) -> bool:
    q, k, v = layer[:3]
    if not len(q.shape) == len(k.shape) == len(v.shape) == 4 or k.shape[:3] != v.shape[:3]:
        return False
    return q.shape[0] == k.shape[0] and q.shape[1] % k.shape[1] == 0


def suits(layer: Attention) -> bool:
    k, v = layer.k, layer.v
    return has_usual_heads(layer) and k.shape[2] * (k.shape[3] + v.shape[3]) <= _MAX_HEAD_FLOATS


def by_rows(builder: Builder, x: Window, dtype: torch.dtype = torch.float32) -> Window:
    """With its last dimension innermost. What is expanded along another one stays so."""
    if x.strides[3] == 1 or x.shape[3] == 1:
        return builder.converted(x, dtype)
    own = viewed(x, (*compact(x).shape[:3], x.shape[3]), x.strides)
    return broadcast(builder.laid_out(own, (0, 1, 2, 3), dtype), x.shape)


def emit(builder: Builder, layer: Attention) -> Window:
    mask, scale, is_causal, masking = layer[3:]
    q, k, v = (by_rows(builder, x) for x in layer[:3])
    (batch, count, queries, depth), (_, shared, keys, width) = q.shape, v.shape
    mask = mask and by_rows(builder, broadcast(mask, (batch, count, queries, keys)))
    kernel = tiled(SOURCE, q.dtype, width)
    out = builder.new((batch, count, queries, width), q.dtype, (0, 2, 1, 3))
    threads = threads_for(
        batch * count * queries * (keys + 32) * (depth + width + 32) / kernel.width
    )
    runs = -(-4 * threads // (batch * count))
    block = even_blocks(queries, -(-queries // runs), kernel.tile.rows)
    span = padded(keys, kernel.panel)
    step = padded(span * (depth + kernel.tile.rows) + keys * padded(width, kernel.panel), 16)
    numbers: Any = (
        *(batch, count, queries, keys, depth, width, count // shared),
        *(x.strides[:3] for x in (q, k, v, mask or q)),
        *(masking, is_causal, depth**-0.5 if scale is None else scale, block, step),
    )
    scratch = builder.new((threads * step,), kernel.dtype)
    launch(builder, kernel, threads, _Parameters(*numbers), q, k, v, mask, out, scratch)
    return out
