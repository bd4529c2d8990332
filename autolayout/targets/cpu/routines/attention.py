"""Scaled dot-product attention, by `attention.h`."""

from typing import Any, NamedTuple

from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.program.windows import broadcast
from autolayout.targets.cpu.routines.copy import laid_out
from autolayout.targets.cpu.routines.geometry import even_blocks
from autolayout.targets.cpu.routines.routine import Source, Triple, threads_for, tiled
from autolayout.targets.cpu.steps.tiles_source import padded

AS_IN_SDPA, ADDED, FILLED = range(3)  # As in the header.

_MAX_HEAD_FLOATS = 1 << 18  # Of keys and values. Torch works on longer ones block by block.
_FEW_QUERIES = 4  # They would not repay the packing.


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


SOURCE = Source("attention", _Parameters, 6, ("floats", "activations", "squares"))


def suits(q: Window, k: Window, v: Window) -> bool:
    if not len(q.shape) == len(k.shape) == len(v.shape) == 4 or k.shape[:3] != v.shape[:3]:
        return False
    fits = k.shape[2] * (k.shape[3] + v.shape[3]) <= _MAX_HEAD_FLOATS
    is_batched_alike = q.shape[0] == k.shape[0] and q.shape[1] % k.shape[1] == 0
    return fits and is_batched_alike and (q.shape[2] > _FEW_QUERIES or k.shape[2] <= 64)


def emit(
    schedule: Schedule,
    heads: tuple[Window, Window, Window],
    mask: Window | None,
    scale: float | None,
    is_causal: bool,
    masking: int = AS_IN_SDPA,
) -> Window:
    """The result has its heads side by side, as a projection takes them."""

    def by_rows(x: Window) -> Window:
        is_fine = x.strides[3] == 1 or x.shape[3] == 1
        return x if is_fine else laid_out(schedule, x, (0, 1, 2, 3))

    q, k, v = map(by_rows, heads)
    (batch, count, queries, depth), (_, shared, keys, width) = q.shape, v.shape
    mask = mask and by_rows(broadcast(mask, (batch, count, queries, keys)))
    kernel, out = tiled(SOURCE, width), schedule.new((batch, count, queries, width), (0, 2, 1, 3))
    threads = threads_for(batch * count * queries * keys * (depth + width + 32) / kernel.width)
    runs = -(-4 * threads // (batch * count))
    block = even_blocks(queries, -(-queries // runs), kernel.tile.rows)
    span = padded(keys, kernel.panel)
    step = padded(span * (depth + kernel.tile.rows) + keys * padded(width, kernel.panel), 16)
    numbers: Any = (
        *(batch, count, queries, keys, depth, width, count // shared),
        *(x.strides[:3] for x in (q, k, v, mask or q)),
        *(masking, is_causal, depth**-0.5 if scale is None else scale, block, step),
    )
    scratch = schedule.new((threads * step,))
    schedule.launch(kernel, threads, _Parameters(*numbers), q, k, v, mask, out, scratch)
    return out
