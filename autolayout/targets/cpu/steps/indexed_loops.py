"""Arranges the dimensions of a step into the lanes, the tile and the blocks of `indexed.h`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from autolayout.errors import UnfitPlanError
from autolayout.hardware.devices import registers
from autolayout.layers.steps.builder import StepBuilder
from autolayout.program.arena import ALIGNMENT
from autolayout.program.operations import Dim, Launch
from autolayout.program.windows import Window
from autolayout.targets.cpu.steps import launch
from autolayout.targets.cpu.steps.indexed_source import (
    ABSENT,
    LEFT,
    LOAD,
    OUT,
    PERMUTE,
    PICK,
    RIGHT,
    SPLAT,
    IndexedKernel,
    IndexedParameters,
    Loop,
    Tile,
    offsets,
    turns,
)
from autolayout.targets.cpu.steps.nests import MAX_TERMS

# Lanes are permuted out of a whole register, which may reach so far beyond a buffer's end.
_OVERREAD_BYTES = 2 * ALIGNMENT

_TILES = (Tile(6, 4), Tile(4, 4), Tile(4, 3), Tile(4, 2), Tile(2, 2), Tile(4, 1), Tile(4, 1, True))
_PARALLEL_FROM_SECONDS = 2e-5


class Product(NamedTuple):
    """Dimensions with a stride in each of three windows. With one input, it is both."""

    dims: Sequence[Dim]
    windows: tuple[Window, ...]
    has_two_inputs: bool
    parts: Dim = Dim("", 1, (0, 0, 0))  # Over partial sums. The last has fewer terms,
    missing: int = 0  # by so many turns of the first summed dimension.

    def mirrored(self) -> "Product":
        parts, *dims = [x._replace(strides=_mirror(x.strides)) for x in (self.parts, *self.dims)]
        return Product(dims, _mirror(self.windows), True, parts, self.missing)

    def elements(self, side: int) -> int:
        return math.prod([dim.size for dim in (self.parts, *self.dims) if dim.strides[side]])


def _mirror(three: tuple[Any, ...]) -> tuple[Any, ...]:
    return three[RIGHT], three[LEFT], three[OUT]


class _Lanes(NamedTuple):
    loops: tuple[Loop, ...]
    others: list[Loop]  # Over the rest of the output.
    readings: tuple[str, ...]


def shapes(product: Product, builder: StepBuilder) -> Iterator[tuple[float, IndexedKernel, bool]]:
    """The seconds of each kernel that fits, and whether the inputs change places for it."""
    dtype = product.windows[OUT].dtype
    sums = registers()[0] * 3 // 4 // (1 + dtype.is_complex)
    widths = [launch.widest(dtype) >> i for i in range(launch.widest(dtype).bit_length())]
    terms = math.prod([dim.size for dim in product.dims if not dim.strides[OUT]])
    for is_mirrored in (False, True)[: 1 + product.has_two_inputs]:
        own, fitting = product.mirrored() if is_mirrored else product, 0
        dtypes = tuple([window.dtype for window in own.windows])
        for width in widths:
            if fitting == 2 or (lanes := _lanes(own, width, builder)) is None:
                continue
            fitting += 1
            for tile in _TILES if product.has_two_inputs else (Tile(4, 1),):
                if tile.rows * tile.columns <= sums:
                    rows, columns, rest = map(turns, _grouped(lanes.others, tile))
                    count = rest * -(-rows // tile.rows) * -(-columns // tile.columns)
                    kernel = IndexedKernel(dtypes, width, lanes.readings, tile)
                    cycles = product.parts.size * count * kernel.cycles(terms)
                    yield cycles / launch.CYCLES_PER_SECOND, kernel, is_mirrored


def arranged(product: Product, width: int, tile: Tile, builder: StepBuilder) -> Launch:
    """The launch, for which the arena gets a margin. Raises `UnfitPlanError`."""
    terms = [_loop(dim) for dim in reversed(product.dims) if not dim.strides[OUT]]
    is_known = tile in (*_TILES, Tile()) and (product.has_two_inputs or tile[1:] == (1, False))
    lanes = _lanes(product, width, builder) if is_known and width in (1, 2, 4, 8, 16) else None
    if lanes is None or turns(terms) > MAX_TERMS:
        raise UnfitPlanError("there is no such kernel")
    dtypes = tuple([window.dtype for window in product.windows])
    kernel = IndexedKernel(dtypes, width, lanes.readings, tile)
    sizes = tuple([product.elements(side) for side in range(3)])
    rows, columns, rest = map(tuple, _grouped(lanes.others, tile))
    groups = lanes.loops, (*rest, _loop(product.parts)), rows, columns, tuple(terms)
    parameters = IndexedParameters(1, kernel, *groups, product.missing, sizes)
    serial = parameters.computing_seconds() + sum(sizes) * dtypes[OUT].itemsize * 2e-11
    threads = 1 if serial < _PARALLEL_FROM_SECONDS else builder.rates.threads
    builder.program.margin = _OVERREAD_BYTES
    return Launch(product.windows, kernel, parameters._replace(threads=threads))


def _loop(dim: Dim, step: int = 1) -> Loop:
    return Loop(-(-dim.size // step), step, dim.size - step, dim.strides)


def _lanes(product: Product, width: int, builder: StepBuilder) -> _Lanes | None:
    """The innermost `width` elements of the output, if its dimensions give so many."""
    loops, others, count = [], [], 1
    kept = [dim for dim in product.dims if dim.strides[OUT]]
    for dim in sorted(kept, key=lambda dim: dim.strides[OUT]):
        taken = min(dim.size, width // count) if dim.strides[OUT] == count else 1
        count *= taken
        loops += [Loop(taken, 1, taken - 1, dim.strides)] * (taken > 1)
        others += [_loop(dim, taken)] * (taken < dim.size)
    if count != width:
        return None

    def reading(side: int) -> str:
        places = [entry[side] for entry in offsets(loops)]
        if not any(places):
            return SPLAT
        if places == list(range(width)):
            return LOAD
        is_in_arena = product.windows[side].slot > builder.result.slot
        return PERMUTE if max(places) < width and is_in_arena else PICK

    readings = reading(LEFT), reading(RIGHT) if product.has_two_inputs else ABSENT
    return _Lanes(tuple(loops), others, readings)


def _grouped(loops: list[Loop], tile: Tile) -> tuple[list[Loop], list[Loop], list[Loop]]:
    """Those that can be rows, those that can be columns, and the rest."""
    if tile.is_batched or tile == Tile():
        rows = [x for x in loops if tile.is_batched or not x.strides[RIGHT]]
        return rows, [], [x for x in loops if not tile.is_batched and x.strides[RIGHT]]
    rows = [x for x in loops if not x.strides[RIGHT]]
    columns = [x for x in loops if x.strides[RIGHT] and not x.strides[LEFT]]
    return rows, columns, [x for x in loops if x.strides[RIGHT] and x.strides[LEFT]]
