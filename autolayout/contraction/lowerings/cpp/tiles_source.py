"""One instance of the template in `tiles.h`. Sizes and strides are run-time parameters."""

from dataclasses import dataclass

import torch

from autolayout.kernels.toolchain import C_TYPES, lanes_type

# As in tiles.h.
BLOCK_ROWS, MAX_DEPTH, MAX_COLUMNS = 48, 384, 2048
IN_PLACE, PACKED_BY_ROW, PACKED_BY_DEPTH = range(3)


@dataclass(frozen=True)
class TileSource:
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # Left, right, and the output.
    width: int
    rows: int
    registers: int  # Per row.

    def headers(self) -> tuple[str, ...]:
        return "lanes.h", "tiles.h"

    def pointers(self) -> int:
        return 4

    def text(self, name: str) -> str:
        left, right, out = [C_TYPES[dtype.to_real()] for dtype in self.dtypes]
        lanes = lanes_type(self.dtypes[2].to_real(), self.width)
        reals = 2 if self.dtypes[2].is_complex else 1
        return (
            f'extern "C" void {name}'
            f"(const Index* p, const {left}* a, const {right}* b, {out}* c, {out}* scratch) {{\n"
            f"  tiles<{lanes}, {self.rows}, {self.registers}, {reals}>(p, a, b, c, scratch);\n}}"
        )
