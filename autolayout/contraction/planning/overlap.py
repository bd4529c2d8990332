"""The time of a call whose operands cross a bus, and the splits that hide it behind computing."""

import math
from collections.abc import Iterator

from autolayout.contraction.planning.costs import BUS_BYTES_PER_SECOND
from autolayout.contraction.planning.paths import Path, path_seconds
from autolayout.contraction.planning.problem import Home, Operand, Problem
from autolayout.contraction.planning.splitting import (
    Split,
    chunk_count,
    halved,
    loop_order,
    run_bytes,
)

_CHUNK_SECONDS = 1e-4  # The host's time in queueing one chunk.
_SHORT_RUN_BYTES = 2048  # Packing runs of this length takes twice as long as copying in one go.
_PACKING = 1.1  # A block with gaps is packed even if its memory is pinned.
_ONE_HOST = 0.5  # The two directions overlap on the bus, but not where the host packs them.
_FEW_CHUNKS = 4  # Up to here a split need not gain time: it keeps whole operands off the device.
_WORTH = 0.01


def streamed_seconds(problem: Problem, split: Split, chunk_seconds: float) -> float:
    """All chunks with their transfers. Only the first upload and the last download are not hidden.

    With 4 chunks of 10 ms, an operand whose blocks take 5 ms each, and a result whose blocks
    take 2 ms, that is 5 + 4 x 10 + 2 ms. Unsplit, it would be 20 + 40 + 8 ms.
    """
    count = chunk_count(problem, split)
    remote = [x for x in problem.wholes if problem.home(x) is Home.REMOTE]
    if not remote:
        return chunk_seconds * count
    ends = sum(_block_seconds(x, split) for x in remote)
    rest = [_block_seconds(x, split) * (_moves(problem, x, split) - 1) for x in remote]
    down = rest.pop() if remote[-1] is problem.result else 0.0
    moving = max(sum(rest), down) + _ONE_HOST * min(sum(rest), down)
    hidden = max(moving, chunk_seconds * (count - 1))
    return ends + chunk_seconds + hidden + _CHUNK_SECONDS * count


def overlapping(problem: Problem, path: Path) -> Split:
    """Chunks that are halved for as long as that hides more of the transfers than it costs."""
    split = Split()
    if not problem.streams():
        return split
    seconds = _modelled(problem, path, split)
    for finer in finer_splits(problem, path):
        tolerance = 2 * _WORTH if chunk_count(problem, split) < _FEW_CHUNKS else -_WORTH
        if (then := _modelled(problem, path, finer)) > seconds * (1 + tolerance):
            break
        split, seconds = finer, then
    return split


def finer_splits(problem: Problem, path: Path) -> Iterator[Split]:
    """Ever finer splits, each the best halving of the one before."""
    split = Split()
    while labels := [x for x, size in problem.sizes.items() if split.get(x, size) > 1]:
        options = [halved(problem, split, label) for label in labels]
        split = min(options, key=lambda option: _modelled(problem, path, option))
        yield split


def _modelled(problem: Problem, path: Path, split: Split) -> float:
    return streamed_seconds(problem, split, path_seconds(problem.cut(split), path))


def _block_seconds(whole: Operand, split: Split) -> float:
    block = whole.cut(split)
    run = run_bytes(block)
    packing = _PACKING + _SHORT_RUN_BYTES / run if run < block.nbytes() else 1.0
    return block.nbytes() * packing / BUS_BYTES_PER_SECOND


def _moves(problem: Problem, whole: Operand, split: Split) -> float:
    """How many blocks cross: one per turn of the innermost loop that moves through the operand."""
    order, live = loop_order(problem, split), whole.live_strides()
    while order and order[-1] not in live:
        order.pop()
    turns = {label: problem.sizes[label] / split[label] for label in order}
    return math.prod(n if label in live else math.ceil(n) for label, n in turns.items())
