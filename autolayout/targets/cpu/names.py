"""The names of routines in a graph's plan, by which they can be built without the graph."""

from collections.abc import Iterable

import torch

from autolayout.errors import UnknownNameError
from autolayout.hardware.devices import registers
from autolayout.program.operations import Kernel
from autolayout.targets.cpu.kernels.checksum import ChecksumKernel
from autolayout.targets.cpu.kernels.sequence import Sequencer
from autolayout.targets.cpu.kernels.tiles import TILES
from autolayout.targets.cpu.routines import (
    attention,
    bilinear,
    chain,
    copy,
    depthwise,
    norm,
    panels,
    pool,
    winograd,
)
from autolayout.targets.cpu.routines.routine import Routine, lanes, routine, tiled

Name = tuple[str, int, int]  # Its source, the columns that its tile is for, and its size.

_PLAIN = {x.SOURCE.name: x.SOURCE for x in (bilinear, chain, copy, depthwise, norm, pool)}
_TILED = {x.name: x for x in (attention.SOURCE, panels.SOURCE, winograd.SOURCE, winograd.WEIGHTS)}


def names_of(kernels: Iterable[Kernel]) -> list[Name]:
    routines = [x for x in kernels if isinstance(x, Routine)]
    return sorted({(x.name, x.panel * (x.name in _TILED), x.size) for x in routines})


def kernels_of(names: Iterable[Name], is_foreign: bool = False) -> frozenset[Kernel]:
    """With those that any program may need. A CPU with other registers may need any tile."""
    dtype = torch.float32
    found: set[Kernel] = {Sequencer(), ChecksumKernel()}
    found |= {routine(copy.SOURCE, each) for each in (dtype, torch.float64)}
    for source, panel, size in names:
        if source in _PLAIN:
            found.add(routine(_PLAIN[source], dtype))
        elif source in _TILED:
            every = [tile.registers * lanes(dtype) for tile in TILES[registers()[0]]]
            widths = every if is_foreign else [max(panel, 1)]
            found |= {tiled(_TILED[source], dtype, width, size) for width in widths}
        else:
            raise UnknownNameError("it names an unknown kernel")
    return frozenset(found)
