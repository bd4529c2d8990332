"""One instance of the template in `indexed.h`, its tables, and its cost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from autolayout.contraction.lowerings.cpp.launch import CYCLES_PER_SECOND
from autolayout.contraction.planning.costs import Rates
from autolayout.kernels.toolchain import C_TYPES, header, lanes_type

ABSENT, SPLAT, LOAD, PERMUTE, PICK = "ABSENT", "SPLAT", "LOAD", "PERMUTE", "PICK"
LEFT, RIGHT, OUT = range(3)

_LATENCY = 4  # Cycles before a sum can take its next term.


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
        return header(__package__, "lanes.h"), header(__package__, "indexed.h")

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
        body = max(body, _LATENCY * parts * (terms > 4))
        return terms * body + 2 * rows * columns * parts**2 + 2 * (rows + columns) + 6


class IndexedParameters(NamedTuple):
    threads: int
    tile: Tile
    lanes: tuple[Loop, ...]  # Each of these has its innermost loop first.
    blocks: tuple[Loop, ...]
    rows: tuple[Loop, ...]
    columns: tuple[Loop, ...]
    terms: tuple[Loop, ...]
    missing: int  # The outermost loop of the terms is so much shorter in the last of the blocks'.
    elements: int  # Of the inputs and the output.

    def numbers(self) -> list[int]:
        tables = [offsets(loops) for loops in self[3:7]]
        for table, count in zip(tables[1:3], self.tile, strict=False):
            table += table[-1:] * (-len(table) % count)
        left, right, _ = zip(*offsets(self.lanes), strict=True)
        entries = [number for table in tables for entry in table for number in entry]
        short = turns(self.blocks) - turns(self.blocks[:-1]), self.missing * turns(self.terms[:-1])
        return [self.threads, *map(len, tables), *short, *left, *right, *entries]

    def computing_seconds(self, kernel: IndexedKernel) -> float:
        """On one core, with all data in the cache."""
        tiles = -(-turns(self.rows) // self.tile.rows) * -(
            -turns(self.columns) // self.tile.columns
        )
        return (
            turns(self.blocks) * (tiles * kernel.cycles(turns(self.terms)) + 8) / CYCLES_PER_SECOND
        )

    def seconds(self, kernel: IndexedKernel, rates: Rates) -> float:
        blocks = turns(self.blocks)
        busy_threads = blocks / -(-blocks // self.threads)
        # Unlike packed panels, its blocks come from the second-level cache.
        return 1.25 * self.computing_seconds(kernel) / busy_threads + self.elements / rates.elements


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
