"""Chooses the labels to slice, and the size of a chunk along each."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from autolayout.contraction.planning.costs import (
    BUS_BYTES_PER_SECOND,
    FILE_BYTES_PER_SECOND,
    rates_of,
)
from autolayout.contraction.planning.paths import Path, path_seconds, walk
from autolayout.contraction.planning.problem import Home, Operand, Problem

Split = dict[str, int]
Buffers = Sequence[tuple[frozenset[str], int]]

CONVERTED_BLOCK_BYTES = 16 << 20

_LABELS_TRIED = 16
_MAX_PIECES = 4096
_SHORT_RUN_BYTES = 256  # Reading runs of this length takes twice as long as reading in one go.
_FAULT_AROUND_BYTES = 1 << 16  # Touching a page of a file brings its neighbours too.


def chunk_count(problem: Problem, split: Mapping[str, int]) -> int:
    return math.prod(-(-problem.sizes[label] // size) for label, size in split.items())


def effective(problem: Problem, split: Mapping[str, int]) -> Split:
    """The part of `split` that really divides this problem."""
    return {label: size for label, size in split.items() if size < problem.sizes[label]}


def loop_order(problem: Problem, split: Mapping[str, int]) -> list[str]:
    """The split labels, outermost first.

    Chunks of one block of the result follow each other, and the blocks of the largest operands
    move least often.
    """
    weight = {x: sum(o.nbytes() for o in problem.operands if x in o.labels) for x in split}
    return sorted(split, key=lambda x: (x not in problem.result.labels, -weight[x], x))


def halved(problem: Problem, split: Split, label: str) -> Split:
    size = split.get(label, problem.sizes[label])
    half = -(-size // 2)
    # Whole chunks of a stored array, or else whole vector registers and matrix tiles.
    wholes = [x for x in problem.wholes if x.grain and label in x.labels]
    grain = max([x.grain[x.labels.index(label)] for x in wholes if x.grain], default=size)
    unit = grain if 1 < grain < size else 8 if half > 24 else 1
    return {**split, label: half + -half % unit}


def run_bytes(operand: Operand) -> int:
    """The length of the unbroken stretches of memory that make up a block."""
    run = 1
    for stride, size in sorted(zip(operand.strides, operand.shape, strict=True)):
        if size > 1 and 0 < stride <= run:
            run += stride * (size - 1)
    return run * operand.dtype.itemsize


def touched_bytes(block: Operand) -> int:
    """What it takes of a file to reach a block: whole chunks, or whole groups of pages."""
    if block.grain:
        covered = [size + -size % n for size, n in zip(block.shape, block.grain, strict=True)]
        return math.prod(covered) * block.dtype.itemsize
    run, runs = block.dtype.itemsize, 1
    for stride, size in sorted(zip(block.strides, block.shape, strict=True)):
        if runs == 1 and stride * block.dtype.itemsize <= run + _FAULT_AROUND_BYTES:
            run += (size - 1) * stride * block.dtype.itemsize
        else:
            runs *= size
    return run + (runs - 1) * (run + _FAULT_AROUND_BYTES)


def split_seconds(problem: Problem, path: Path, split: Split) -> float:
    """The cost model's time for all chunks: work that is repeated, transfers, and short runs."""
    chunk = problem.cut(split)
    rates = rates_of(problem)
    seconds = path_seconds(chunk, path) + rates.call * len(problem.operands)
    for block in chunk.wholes:
        if split.keys().isdisjoint(block.labels) and block is not chunk.result:
            continue
        passing = block.nbytes() / block.dtype.itemsize / rates.elements
        run = run_bytes(block)
        seconds += passing * (_SHORT_RUN_BYTES / run + (0.1 if run < block.nbytes() else 0.0))
        if block.in_file:
            seconds += (block.nbytes() + touched_bytes(block)) / FILE_BYTES_PER_SECOND
        elif problem.home(block) is Home.REMOTE and block is not chunk.result:
            seconds += block.nbytes() / BUS_BYTES_PER_SECOND
    if not problem.keeps(split):
        seconds += 3 * chunk.count(chunk.result.labels) / rates.elements
    return seconds * math.prod(problem.sizes[label] / size for label, size in split.items())


def next_split(
    problem: Problem, path: Path, split: Split, buffers: Buffers, avoid: Iterable[str] = ()
) -> Split | None:
    """Halve the label that frees the most of `buffers` for the least added time.

    Returns None when every label is down to 1.
    """
    labels = [x for x, size in problem.sizes.items() if split.get(x, size) > 1]
    labels = [x for x in labels if x not in avoid] or labels
    # The largest buffer has to shrink anyway. Cutting around it first leads to thin chunks.
    largest, _ = max(buffers, key=lambda buffer: buffer[1], default=((), 0))
    labels = [x for x in labels if x in largest] or labels
    total = sum(nbytes for _, nbytes in buffers) or 1
    relief = {x: sum(n for held, n in buffers if x in held) / total + 1e-6 for x in labels}
    labels = sorted(labels, key=relief.__getitem__, reverse=True)
    del labels[_LABELS_TRIED:]
    before = split_seconds(problem, path, split)

    def price(label: str) -> float:
        slowdown = split_seconds(problem, path, halved(problem, split, label)) / before
        return (max(slowdown - 1, 0.0) + 0.01) / relief[label]

    return halved(problem, split, min(labels, key=price)) if labels else None


def in_convertible_blocks(problem: Problem, path: Path, split: Split) -> Split:
    """`split`, refined until each converted block is small, however much memory is free."""
    converted = [x for x in problem.wholes if x.converted]
    while blocks := [
        (frozenset(x.labels), nbytes)
        for x in converted
        if (nbytes := x.cut(split).nbytes()) > CONVERTED_BLOCK_BYTES
    ]:
        split = next_split(problem, path, split, blocks) or split
    return split


def sliced_until(problem: Problem, path: Path, small_enough: Callable[[Problem], bool]) -> Problem:
    """A slice that behaves like the whole: the labels that all the work shares are cut first."""
    split: Split | None = {}
    piece = problem
    while split is not None and not small_enough(piece):
        buffers = [(frozenset(x.labels), x.nbytes()) for x in piece.wholes]
        split = next_split(problem, path, split, buffers)
        piece = problem.cut(split) if split else piece
    return piece


def cached_pieces(problem: Problem, path: Path, buffers: Buffers, nbytes: int) -> Split:
    """Pieces of the result, enough for all threads, for which `buffers` shrink to `nbytes` each."""
    kept, split = set(problem.result.labels), Split()
    buffers = [buffer for buffer in buffers if buffer[0] & kept]
    while buffers and chunk_count(problem, split) < _MAX_PIECES:
        share = {label: size / problem.sizes[label] for label, size in split.items()}
        now = [(x, int(n * math.prod(share.get(label, 1) for label in x))) for x, n in buffers]
        if max(n for _, n in now) <= nbytes and chunk_count(problem, split) >= 4 * problem.threads:
            break
        finer = next_split(problem, path, split, now, problem.sizes.keys() - kept)
        if finer is None or not finer.keys() <= kept:
            break
        split = finer
    # Whole vector registers.
    return effective(problem, {x: n if n < 6 else (n + 3) // 8 * 8 for x, n in split.items()})


def pieces_seconds(problem: Problem, path: Path, pieces: Split) -> float:
    """A lower bound: a step that depends on the pieces reads its inputs again for each."""
    rates, piece, seconds = rates_of(problem), problem.cut(pieces), 0.0
    for step in walk(problem.live_strides(), problem.result.labels, path):
        times = 1 if step.output.isdisjoint(pieces) else chunk_count(problem, pieces)
        products = piece.count(frozenset().union(*step.inputs))
        elements = sum(map(piece.count, (*step.inputs, step.output)))
        seconds += times * max(products / rates.products / 2, elements / rates.elements / 3)
    return seconds


def shared_among(problem: Problem, path: Path, split: Split, workers: int) -> Split:
    """`split`, refined until the chunks can be dealt out evenly."""
    while (count := chunk_count(problem, split)) < 8 * workers:
        if count >= workers and _imbalance(problem, split, workers) < 1.07:
            break
        finer = next_split(problem, path, split, [(frozenset(problem.sizes), 1)])
        if finer is None:
            break
        split = finer
    return split


def _imbalance(problem: Problem, split: Split, workers: int) -> float:
    share = math.prod(size / problem.sizes[label] for label, size in split.items())
    return -(-chunk_count(problem, split) // workers) * share * workers
