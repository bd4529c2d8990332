"""The time of a loop nest: the cycles of its body, which choose its tile, and its traffic."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from autolayout.hardware.devices import registers
from autolayout.program.costs import Rates
from autolayout.targets.cpu.kernels.sequence import with_pool
from autolayout.targets.cpu.steps.launch import CACHE_LINE, CYCLES_PER_SECOND, LATENCY
from autolayout.targets.cpu.steps.loops_source import Axis, LoopKernel

_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12)
_TILED_AXES = 3
# A sum over more terms than this, each so far from the last, waits for every load.
_STREAMS, _FAR_BYTES = 32, 2048
_NEAR_CACHE_BYTES = 256 << 10


class LoopParameters(NamedTuple):
    threads: int
    cut_size: int  # The full length of the axis that is cut into partial sums, if one is.
    axes: tuple[Axis, ...]
    ahead: int = 0  # Elements.

    def packed(self) -> bytes:
        each = [number for axis in self.axes for number in (axis.size, *axis.strides)]
        shared, _ = _shared_loops(self.axes, self.threads)
        return with_pool([self.threads, self.cut_size, shared, self.ahead, *each])

    def seconds(self, kernel: LoopKernel, rates: Rates) -> float:
        computing, moving = nest_seconds(self.axes, kernel.dtypes, rates)
        _, tasks = _shared_loops(self.axes, self.threads)
        busy_threads = tasks / -(-tasks // self.threads)
        return (computing + moving * rates.threads + max(computing, moving)) / 1.5 / busy_threads


def _shared_loops(axes: Sequence[Axis], threads: int) -> tuple[int, int]:
    """How many outer loops to spread over the threads, and how many tasks they make."""
    shared, tasks = 0, 1
    for size, strides, tile, width in axes:
        if threads > 1 and strides[-1] and tasks < 8 * threads:
            shared, tasks = shared + 1, tasks * -(-size // (tile * width))
    return shared, tasks


def nest_seconds(
    axes: Sequence[Axis], dtypes: Sequence[torch.dtype], rates: Rates
) -> tuple[float, float]:
    """One core's time for the arithmetic, and the memory's time for the traffic."""
    working = dtypes[-1]
    moving = _traffic(axes, dtypes) / working.itemsize / rates.elements
    return cycles(axes, working) / CYCLES_PER_SECOND, moving


def cycles(axes: Sequence[Axis], dtype: torch.dtype) -> float:
    """The cycles of one core for the whole nest, with all data in the cache."""
    inputs = len(axes[0].strides) - 1 if axes else 1
    parts = 2 if dtype.is_complex else 1
    points = terms = tiles = 1
    loads = [parts] * inputs
    streams = [1] * inputs
    store, tail = 1.0, 0
    for size, strides, tile, width in axes:
        points *= tile
        if strides[-1]:
            tiles *= -(-size // (tile * width))
            store *= tile * (width if strides[-1] > 1 else 1)
        else:
            terms *= max(size // (tile * width), 1)
            store *= 4 if width > 1 else 1
            tail += size % width + size % (tile * width) // width
        for i in range(inputs):
            if not strides[-1] and strides[i] * dtype.itemsize >= _FAR_BYTES:
                streams[i] *= size
            if strides[i]:
                loads[i] *= tile * (2 * width if strides[i] > 1 and width > 1 else 1)
    loads = [n * 4 if far > _STREAMS else n for n, far in zip(loads, streams, strict=True)]
    products = points * max(inputs - 1, 1) * parts**2
    body = max(sum(loads) / 2, products / 2, (sum(loads) + products + 2) / 3.5)
    if terms > 4:
        body = max(body, LATENCY * parts)
    return tiles * ((terms + tail) * body + store * parts + 3 + len(axes))


def best_tile(axes: Sequence[Axis], dtype: torch.dtype) -> list[Axis]:
    """`axes` with the tile counts that take the fewest cycles."""
    sums = registers()[0] * 3 // 4 // (2 if dtype.is_complex else 1)
    vector = [i for i, axis in enumerate(axes) if axis.width > 1]
    kept = [i for i, axis in enumerate(axes) if axis.strides[-1] and axis.width == 1]
    # Along an axis that some input lacks, a load serves the whole tile.
    kept.sort(key=lambda i: (0 not in axes[i].strides, -i))
    tiled = vector + kept[:_TILED_AXES]

    def tilings(done: list[Axis], rest: list[int]) -> Iterator[list[Axis]]:
        if not rest:
            yield done
            return
        axis = axes[rest[0]]
        room = sums // math.prod([a.tile for a in done])
        for count in _COUNTS:
            if count <= room and count * axis.width <= axis.size:
                grown = list(done)
                grown[rest[0]] = axis._replace(tile=count)
                yield from tilings(grown, rest[1:])

    return min(tilings(list(axes), tiled), key=lambda tiling: cycles(tiling, dtype))


def _traffic(axes: Sequence[Axis], dtypes: Sequence[torch.dtype]) -> float:
    """The bytes that come from beyond the near caches.

    A loop that does not move through a tensor reads it again, unless what lies inside fits.
    """
    total = 0.0
    for t, dtype in enumerate(dtypes):
        itemsize = dtype.itemsize
        # A tile touches its neighbours together, however far out their loop is.
        tiled = [a for a in axes if a.strides[t] == 1 and a.tile * a.width > 1]
        moved = float(itemsize)
        nearest = max(itemsize, CACHE_LINE // (tiled[0].tile * tiled[0].width if tiled else 1))
        for size, strides, tile, width in reversed(axes):
            if strides[t]:
                moved *= size
                nearest = min(nearest, strides[t] * itemsize)
                wasted = nearest // itemsize
                if moved * wasted > _NEAR_CACHE_BYTES:  # Lines leave the cache partly used.
                    moved, nearest = moved * wasted, itemsize
            elif moved > _NEAR_CACHE_BYTES:
                moved *= 1 + (size / (tile * width) - 1) / 2
        total += moved
    return total
