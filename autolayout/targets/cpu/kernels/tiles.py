"""The tiles of registers in which `product.h` sums."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    registers: int  # Per row.
    share: float  # Of the peak rate.


# By the number of vector registers.
TILES = {
    16: (Tile(6, 2, 1.0), Tile(4, 3, 0.95), Tile(8, 1, 0.65)),
    32: (Tile(6, 4, 1.0), Tile(8, 3, 1.0), Tile(8, 2, 0.9), Tile(8, 1, 0.6)),
}


def padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
