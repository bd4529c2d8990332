"""Runs a contraction chunk by chunk, wherever its operands live."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from autolayout.contraction.planning.overlap import streamed_seconds
from autolayout.contraction.planning.problem import Home, Operand, Problem
from autolayout.contraction.planning.splitting import Split, chunk_count, loop_order
from autolayout.contraction.runtime import streaming
from autolayout.contraction.runtime.streaming import Chunk, Traffic
from autolayout.contraction.runtime.whole import Whole
from autolayout.hardware.allocation import copy_into, empty_strided
from autolayout.program.operations import Kernel
from autolayout.support.dtypes import widened
from autolayout.support.interrupts import finishing
from autolayout.support.progress import ProgressBar
from autolayout.targets import kept_memory
from autolayout.targets.kept_memory import ArenaMemory, new_result
from autolayout.targets.transfers import Transfer

_FAN = 32  # No running sum of chunks gets more terms.


class _Cascade:
    """Adds up the chunks of one block. A sum that has `_FAN` terms is a term of the next level."""

    def __init__(self, like: Operand, levels: int) -> None:
        self._buffers = [
            empty_strided(like.shape, like.strides, like.dtype, like.device)
            for _ in range(1 + levels)
        ]
        self._open: list[tuple[Tensor, int, int]] = []  # Each sum, its level and its terms.

    def room(self, like: Operand) -> Tensor:
        """Where the next chunk is to be computed."""
        return self._buffers[len(self._open)].as_strided(like.shape, like.strides)

    def add(self, part: Tensor) -> None:
        level = 0
        while self._open and self._open[-1][1] == level:
            total, _, terms = self._open.pop()
            part = total.add_(part)
            if terms + 1 < _FAN:
                self._open.append((part, level, terms + 1))
                return
            level += 1
        self._open.append((part, level, 1))

    def total(self) -> Tensor:
        """The sum of all, after which the next block may begin."""
        total = self._open.pop()[0]
        while self._open:
            total = self._open.pop()[0].add_(total)
        return total


class Chunked:
    """Chunks of one block of the result follow each other, and add up in wide accumulators."""

    shortcut = None

    def __init__(
        self,
        problem: Problem,
        split: Split,
        make_inner: Callable[[Problem], Whole],
        keep_arena: bool = False,
    ) -> None:
        self.problem = problem
        self.count = chunk_count(problem, split)
        self._make_inner = make_inner
        self._recycles = keep_arena
        self._keep_arena = keep_arena and problem.target.is_host
        self.traffic = Traffic()  # Of the latest call.
        self._inners: dict[tuple[int, ...], Whole] = {}
        output = problem.result.labels
        self.split = {label: split[label] for label in loop_order(problem, split)}
        self._sums = not problem.keeps(split)
        terms = chunk_count(problem, {x: n for x, n in split.items() if x not in output})
        self._levels = next(n for n in itertools.count(1) if _FAN**n >= terms)
        self._partials: dict[tuple[int, ...], Operand] = {}
        remote = [x for x in problem.wholes if problem.home(x) is Home.REMOTE]
        self._largest_block = max((x.cut(split).nbytes() for x in remote), default=0)

        inner = self._inner(self.split)
        self.steps = inner.steps
        self.seconds = streamed_seconds(problem, split, inner.seconds)
        self.copied_bytes = inner.copied_bytes * self.count
        self._buffers = [
            (frozenset(whole.labels), streaming.staging_bytes(problem, whole, split))
            for whole in problem.wholes
        ]
        if self._sums:
            partial = frozenset(output), self._partial(self.split).nbytes()
            self._buffers += [partial] * (1 + self._levels)
        self.buffers = (*inner.buffers, *self._buffers)

    @property
    def peak_bytes(self) -> int:
        """Over the chunks built so far: the first, or after `add_edges` all."""
        inners = self._inners.values()
        return max(inner.peak_bytes for inner in inners) + sum(n for _, n in self._buffers)

    @property
    def arena_bytes(self) -> int:
        return max(inner.arena_bytes for inner in self._inners.values())

    def add_edges(self) -> None:
        """Build the programs of the smaller chunks at the ends."""
        sizes = [{n, self.problem.sizes[label] % n or n} for label, n in self.split.items()]
        for edge in itertools.product(*sizes):
            self._inner(dict(zip(self.split, edge, strict=True)))

    def kernels(self) -> list[Kernel]:
        self.add_edges()
        return [kernel for inner in self._inners.values() for kernel in inner.kernels()]

    def prepare(self) -> None:
        self.problem.target.load(self.kernels())

    def _partial(self, sizes: Split) -> Operand:
        key = tuple(sizes.values())
        if key not in self._partials:
            block = self.problem.result.cut(sizes).packed(self.problem.device)
            self._partials[key] = replace(block, dtype=widened(block.dtype))
        return self._partials[key]

    def _inner(self, sizes: Split) -> Whole:
        key = tuple(sizes.values())
        if key not in self._inners:
            chunk = self.problem.cut(sizes)
            result = streaming.as_computed(chunk, chunk.result)
            self._inners[key] = self._make_inner(
                replace(
                    chunk,
                    operands=tuple(streaming.as_computed(chunk, x) for x in chunk.operands),
                    result=self._partial(sizes) if self._sums else result,
                )
            )
        return self._inners[key]

    def _chunks(self, share: range) -> Iterator[Chunk]:
        whole = self.problem.sizes
        grid = itertools.product(*(range(0, whole[x], n) for x, n in self.split.items()))
        for corner in itertools.islice(grid, share.start, share.stop):
            starts = dict(zip(self.split, corner, strict=True))
            yield Chunk(starts, {x: min(n, whole[x] - starts[x]) for x, n in self.split.items()})

    def __call__(
        self,
        operands: Sequence[Tensor],
        out: Tensor | None = None,
        share: range | None = None,
    ) -> Tensor:
        """Compute the chunks in `share`, by default all. The rest of `out` is left alone."""
        problem, result = self.problem, self.problem.result
        if out is None:
            out = new_result(result.window(), result.device, self._recycles)
        traffic = self.traffic = Traffic()
        kind = problem.target.transfer if self._largest_block else Transfer
        transfer = kind(problem.device, self._largest_block)
        allocate = kept_memory.borrow if self._keep_arena else ArenaMemory
        arena = allocate(self.arena_bytes, transfer.device)

        def blocks(whole: Operand, tensor: Tensor) -> streaming.Local:
            if problem.home(whole) is Home.REMOTE:
                staged = streaming.Downloaded if whole is result else streaming.Uploaded
                return staged(whole, tensor, self.split, transfer, traffic)
            if whole.in_file:
                return streaming.InFile(problem, whole, tensor, traffic)
            return streaming.Local(whole, tensor)

        sources, sink = list(map(blocks, problem.operands, operands)), blocks(result, out)
        chunks = range(self.count) if share is None else share
        finishing(lambda: self._run(chunks, sources, sink, arena), transfer.drain)
        if self._keep_arena:
            kept_memory.give_back(arena)
        return out

    def _run(
        self,
        share: range,
        sources: list[streaming.Local],
        sink: streaming.Local,
        arena: ArenaMemory,
    ) -> None:
        sums = _Cascade(self._partial(self.split), self._levels) if self._sums else None
        # Of a network's many operands, few have a label that is split.
        wholes = [source.tensor for source in sources]
        moving = {i: x for i, x in enumerate(sources) if not x.stays_whole(self.split)}
        chunks = itertools.pairwise(itertools.chain([None], self._chunks(share), [None]))
        with ProgressBar(self.problem.equation.name) as bar:
            for done, (chunk, following) in enumerate(chunks):
                if chunk is not None:
                    blocks = list(wholes)
                    for index, source in moving.items():
                        blocks[index] = source.take(chunk)
                    inner = self._inners[tuple(chunk.sizes.values())]
                    if sums is not None:
                        sums.add(inner(blocks, sums.room(self._partial(chunk.sizes)), arena))
                    else:
                        inner(blocks, sink.take(chunk), arena)
                    del blocks
                    for source in moving.values():
                        source.done(chunk, following)
                    if following is None or sink.key(following) != sink.key(chunk):
                        if sums is not None:
                            copy_into(sink.take(chunk), sums.total())
                        sink.done(chunk, None)
                # Transfers come after the computing is queued, so that they overlap with it.
                if following is not None:
                    for source in moving.values():
                        source.prefetch(following)
                sink.collect(but=chunk)
                bar.update(done, len(share))
        sink.collect()
