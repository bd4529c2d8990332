"""One instance of the template in `indexed.h`, its tables, and its cost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from autolayout.program.costs import Rates
from autolayout.targets.cpu.kernels.sequence import with_pool
from autolayout.targets.cpu.kernels.toolchain import C_TYPES, header, lanes_type, shared_headers
from autolayout.targets.cpu.steps.launch import CYCLES_PER_SECOND, LATENCY

ABSENT, SPLAT, LOAD, PERMUTE, PICK = "ABSENT", "SPLAT", "LOAD", "PERMUTE", "PICK"
LEFT, RIGHT, OUT = range(3)

_BLOCK_BYTES = 96 << 10  # Of each input, in one block.
_MAX_TURNS = 192  # Of the rows or the columns of a block.


class Loop(NamedTuple):
    """It visits 0, `step`, 2 `step` and so on, but moves its last turn back to `last`."""

    turns: int
    step: int
    last: int
    strides: tuple[int, ...]  # In the left input, the right one, and the output.


class Tile(NamedTuple):
    rows: int = 1
    columns: int = 1
    is_batched: bool = False  # Its rows move through both inputs.


class IndexedKernel(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    width: int
    readings: tuple[str, ...]
    tile: Tile

    def headers(self) -> tuple[str, ...]:
        return *shared_headers("cascade.h"), header(__package__, "indexed.h")

    def text(self, name: str) -> str:
        types = [C_TYPES[dtype] for dtype in self.dtypes]
        lanes = f"Scalar<{types[OUT]}>"
        lanes = lanes if self.width == 1 else lanes_type(self.dtypes[OUT], self.width)
        arguments = ", ".join([lanes, *self.readings, *[str(int(x)) for x in self.tile], *types])
        return (
            f'extern "C" bool {name}(const Index* p, void** at) '
            f"{{ return indexed<{arguments}>(p, at); }}"
        )

    def cycles(self, terms: int) -> float:
        """For one tile."""
        parts, (rows, columns, is_batched) = 1 + self.dtypes[OUT].is_complex, self.tile
        loads, shuffles = 2.0, 0
        for how, count in zip(self.readings, (rows, rows if is_batched else columns), strict=True):
            loads += count * parts * {ABSENT: 0, SPLAT: 1, PICK: self.width}.get(how, 1.5)
            each = {PERMUTE: parts, LOAD: parts - 1, PICK: self.width}.get(how, 0)
            shuffles += count * parts * each
        products = rows * columns * parts**2
        body = max((products + shuffles) / 2, shuffles, loads / 2, (products + loads + 3) / 3.5)
        body = max(body, LATENCY * parts * (terms > 4))
        return terms * body + 2 * rows * columns * parts**2 + 2 * (rows + columns) + 6


class IndexedParameters(NamedTuple):
    threads: int
    kernel: IndexedKernel
    lanes: tuple[Loop, ...]  # Each of these has its innermost loop first.
    others: tuple[Loop, ...]  # The last is over partial sums.
    rows: tuple[Loop, ...]
    columns: tuple[Loop, ...]
    terms: tuple[Loop, ...]
    missing: int  # The outermost loop of the terms is so much shorter in the last partial sum.
    elements: tuple[int, ...]  # Of the inputs and the output.

    def packed(self) -> bytes:
        blocks, rows, columns = self._in_blocks()
        tables = [offsets(loops) for loops in (blocks, rows, columns, self.terms)]
        for table, count in zip(tables[1:3], self.kernel.tile, strict=False):
            table += table[-1:] * (-len(table) % count)
        left, right, _ = zip(*offsets(self.lanes), strict=True)
        entries = [number for table in tables for entry in table for number in entry]
        short = turns(blocks) - turns(blocks[:-1]), self.missing * turns(self.terms[:-1])
        return with_pool([self.threads, *map(len, tables), *short, *left, *right, *entries])

    def _in_blocks(self) -> tuple[list[Loop], list[Loop], list[Loop]]:
        """The loops over blocks, and a block's rows and columns, whose inputs stay in the cache."""
        (*outer, parts), (dtypes, width, readings, tile) = self.others, self.kernel

        def inner(side: int, loops: Sequence[Loop], wanted: int) -> list[Loop]:
            lanes = 1 if readings[side] == SPLAT else width
            cached = _BLOCK_BYTES // (turns(self.terms) * dtypes[side].itemsize * lanes)
            most = min(cached, _MAX_TURNS, turns(loops) * turns(outer) // wanted)
            by = side if self.elements[side] > self.elements[OUT] else OUT
            kept, rest = _cut(sorted(loops, key=lambda x: x.step * x.strides[by]), most, tile[side])
            outer.extend(rest)
            return kept

        wanted = -(-8 * self.threads // parts.turns) if self.threads > 1 else 1
        columns = inner(RIGHT, self.columns, -(-wanted * tile.rows // turns(self.rows)))
        rows = inner(LEFT, self.rows, wanted)
        largest = max(range(3), key=self.elements.__getitem__)
        return [*sorted(outer, key=lambda x: x.step * x.strides[largest]), parts], rows, columns

    def tiles(self) -> int:
        rows, columns, _ = self.kernel.tile
        count = -(-turns(self.rows) // rows) * -(-turns(self.columns) // columns)
        return turns(self.others) * count

    def computing_seconds(self) -> float:
        """On one core, with all data in the cache."""
        cycles = self.tiles() * self.kernel.cycles(turns(self.terms)) + 8 * turns(self.others)
        return cycles / CYCLES_PER_SECOND

    def seconds(self, kernel: IndexedKernel, rates: Rates) -> float:
        busy_threads = self.tiles() / -(-self.tiles() // self.threads)
        # Unlike packed panels, its blocks come from the second-level cache.
        return 1.25 * self.computing_seconds() / busy_threads + sum(self.elements) / rates.elements


def turns(loops: Sequence[Loop]) -> int:
    return math.prod([loop.turns for loop in loops])


def offsets(loops: Sequence[Loop]) -> list[tuple[int, int, int]]:
    """
    >>> offsets([Loop(2, 1, 1, (1, 0, 1)), Loop(2, 4, 3, (10, 1, 0))])
    [(0, 0, 0), (1, 0, 1), (30, 3, 0), (31, 3, 1)]
    """
    found = [(0, 0, 0)]
    for count, step, last, (left, right, out) in loops:
        places = [min(turn * step, last) for turn in range(count)]
        found = [(a + i * left, b + i * right, c + i * out) for i in places for a, b, c in found]
    return found


def _cut(loops: list[Loop], most: int, unit: int) -> tuple[list[Loop], list[Loop]]:
    """Inner loops of about `most` turns, in whole tiles if one is cut, and the outer ones."""
    inner, outer, count = [], list[Loop](), 1
    for loop in loops:
        multiple = unit // math.gcd(count, unit)
        room = max(most // count // multiple, 1) * multiple
        blocks = -(-loop.turns // room)
        part = -(-loop.turns // (blocks * multiple)) * multiple
        if outer or part == 1:
            outer.append(loop)
        elif part >= loop.turns:
            inner.append(loop)
            count *= loop.turns
        else:
            reach = (part - 1) * loop.step
            inner.append(loop._replace(turns=part, last=reach))
            blocks = -(-loop.turns // part)
            outer.append(Loop(blocks, part * loop.step, loop.last - reach, loop.strides))
    return inner, outer
