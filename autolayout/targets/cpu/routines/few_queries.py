"""Attention of a few queries over a cache, by `few_queries.h`."""

import math
from typing import Any, NamedTuple

import torch

from autolayout.layers.transformers import Attention
from autolayout.program.builder import Builder
from autolayout.program.symbolic import one_step
from autolayout.program.windows import Window, broadcast
from autolayout.targets.cpu.kernels.tiles import padded
from autolayout.targets.cpu.routines.attention import by_rows, has_usual_heads
from autolayout.targets.cpu.routines.routine import Source, Triple, launch, routine, threads_for

_MAX_QUERIES = 8  # More repay the packing of `attention.h`.
_MAX_DEPTH = 4096  # A longer sum would drift, and so would one over more keys in a part.
_PART_KEYS = 64, 16384
_ROW_HEAD = 16  # Floats, as in the header's `Row`.


class _Parameters(NamedTuple):
    batch: int
    shared: int  # The heads of keys and values.
    group: int  # The heads of queries for each of those.
    queries: int
    keys: int
    depth: int
    width: int
    q: Triple
    k: Triple
    v: Triple
    mask: Triple
    masking: int
    scale: float
    parts: int
    row_step: int


SOURCE = Source("few_queries", _Parameters, 6, ("floats", "activations", "scores"))


def suits(layer: Attention) -> bool:
    if layer.is_causal or not has_usual_heads(layer):
        return False
    return layer.q.shape[3] <= _MAX_DEPTH and layer.q.shape[2] <= _MAX_QUERIES


def emit(builder: Builder, layer: Attention) -> Window:
    (q, k, v, mask, scale), stored = layer[:5], layer.k.dtype
    (batch, heads, queries, depth), (_, shared, keys, width) = q.shape, v.shape
    stored = stored if stored == v.dtype else torch.float32
    q, k, v = by_rows(builder, q), by_rows(builder, k, stored), by_rows(builder, v, stored)
    mask = mask and by_rows(builder, broadcast(mask, (batch, heads, queries, keys)))
    kernel = routine(SOURCE, q.dtype).reading(stored)
    out = builder.new((batch, heads, queries, width), q.dtype, (0, 2, 1, 3))
    threads, parts = _tasks(batch * shared, keys, heads // shared * queries, depth + width)
    step = _ROW_HEAD + padded(width, 4 * kernel.width)
    numbers: Any = (
        *(batch, shared, heads // shared, queries, keys, depth, width),
        *(x.strides[:3] for x in (q, k, v, mask or q)),
        *(layer.masking, depth**-0.5 if scale is None else scale, parts, step),
    )
    scratch = builder.new((batch * heads * queries * parts * step,), q.dtype)
    launch(builder, kernel, threads, _Parameters(*numbers), q, k, v, mask, out, scratch)
    return out


@one_step
def _tasks(groups: int, keys: int, rows: int, floats: int) -> tuple[int, int]:
    """The threads, and the parts of the keys with which each gets as many tasks."""
    threads, (fewest, most) = threads_for(groups * keys * floats * (rows + 4) // 4), _PART_KEYS
    even = threads // math.gcd(groups, threads) if groups < 4 * threads else 1
    return threads, max(min(even, keys // fewest), -(-keys // most))
