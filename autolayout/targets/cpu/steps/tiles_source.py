"""One instance of the template in `tiles.h`, and the sizes and strides that it is called with."""

from typing import NamedTuple

import torch

from autolayout.program.costs import Rates
from autolayout.program.operations import Dim
from autolayout.targets.cpu.kernels.sequence import with_pool
from autolayout.targets.cpu.kernels.tiles import Tile, padded
from autolayout.targets.cpu.kernels.toolchain import C_TYPES, header, lanes_type, shared_headers
from autolayout.targets.cpu.steps.launch import CACHE_LINE, CYCLES_PER_SECOND

# As in tiles.h.
BLOCK_ROWS, MAX_DEPTH, MAX_COLUMNS = 48, 384, 2048
IN_PLACE, PACKED_BY_ROW, PACKED_BY_DEPTH = range(3)

LEFT, RIGHT, OUT = range(3)

_CYCLES_PER_TASK = 1500


class Group(NamedTuple):
    """The dimensions behind one index of the product, outermost first, counted in reals."""

    dims: tuple[Dim, ...]
    size: int

    def stride(self, side: int) -> int:
        return (self.dims[-1].strides[side] if self.dims else 0) or CACHE_LINE


class TileKernel(NamedTuple):
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # Left, right, and the output.
    width: int
    tile: Tile

    def headers(self) -> tuple[str, ...]:
        return *shared_headers("product.h"), header(__package__, "tiles.h")

    def text(self, name: str) -> str:
        left, right, out = [C_TYPES[dtype.to_real()] for dtype in self.dtypes]
        lanes = lanes_type(self.dtypes[2].to_real(), self.width)
        rows, registers, _ = self.tile
        reals = 2 if self.dtypes[2].is_complex else 1
        return (
            f'extern "C" bool {name}(const Index* p, void** at) {{\n'
            f"  tiles<{lanes}, {rows}, {registers}, {reals}>(p, (const {left}*)at[0],\n"
            f"    (const {right}*)at[1], ({out}*)at[2], ({out}*)at[3]);\n  return true;\n}}"
        )


class TileParameters(NamedTuple):
    threads: int
    parts: int  # The sum is cut into so many, each with an output of its own,
    part_stride: int  # this far apart.
    task_rows: int
    task_columns: int
    depth: int  # Terms per packed block.
    reading: int  # How the left input is read.
    scratch_per_thread: int
    groups: tuple[Group, Group, Group, Group]  # Batch, rows, columns and terms.
    tasks: tuple[int, int]  # Along the rows and the columns.

    def packed(self) -> bytes:
        numbers: list[int] = list(self[:8])
        for group in self.groups:
            numbers += len(group.dims), group.size
            for dim in reversed(group.dims):
                numbers += dim.size, *dim.strides
        return with_pool(numbers)

    def seconds(self, kernel: TileKernel, rates: Rates) -> float:
        (batch, rows, columns, inner), (row_tasks, column_tasks) = self.groups, self.tasks
        itemsize = kernel.dtypes[OUT].to_real().itemsize

        def touching(side: int, along: Group, across: Group) -> float:
            """The cycles to pack or store a matrix, by how far apart its neighbours are."""
            apart = min(along.stride(side), across.stride(side), CACHE_LINE // itemsize)
            in_vectors = along.stride(side) == 1 and along.dims[-1].size >= kernel.width
            in_squares = side != OUT and across.stride(side) == 1 and len(across.dims) == 1
            cycles = 0.2 if in_vectors else 0.5 if in_squares else max(1, apart * itemsize / 8)
            return along.size * across.size * cycles

        products = padded_products(kernel.tile, kernel.width, rows.size, columns.size) * (
            inner.size + 4
        )
        cycles = products / (2 * kernel.width) + row_tasks * touching(RIGHT, columns, inner)
        if self.reading != IN_PLACE:
            sides = (rows, inner) if self.reading == PACKED_BY_DEPTH else (inner, rows)
            cycles += column_tasks * touching(LEFT, *sides)
        cycles += 2 * -(-inner.size // self.depth) * touching(OUT, columns, rows)
        cycles += column_tasks * row_tasks * _CYCLES_PER_TASK
        reals = 2 if kernel.dtypes[OUT].is_complex else 1
        inputs = inner.size * (rows.size + columns.size / reals)
        elements = (inputs + self.parts * rows.size * columns.size) / reals
        return batch.size * (cycles / CYCLES_PER_SECOND / self.threads + elements / rates.elements)


def padded_products(tile: Tile, width: int, rows: int, columns: int) -> float:
    """The work per term of one matrix product, with whole tiles and at the tile's own rate."""
    return padded(rows, tile.rows) * padded(columns, tile.registers * width) / tile.share
