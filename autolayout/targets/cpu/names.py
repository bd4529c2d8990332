"""The names of routines in a graph's plan, by which they can be built without the graph."""

from collections.abc import Iterable

import torch

from autolayout.errors import UnknownNameError
from autolayout.hardware.devices import registers
from autolayout.program.operations import Kernel
from autolayout.targets.cpu.kernels.checksum import ChecksumKernel
from autolayout.targets.cpu.kernels.sequence import Sequencer
from autolayout.targets.cpu.kernels.tiles import TILES
from autolayout.targets.cpu.kernels.watch import WatchKernel
from autolayout.targets.cpu.routines import (
    attention,
    bilinear,
    chain,
    copy,
    depthwise,
    few_queries,
    group_norm,
    in_place,
    integers,
    long_filter,
    lookup,
    norm,
    pairs,
    panels,
    pool,
    recurrence,
    rotary,
    softmax,
    winograd,
)
from autolayout.targets.cpu.routines.routine import Routine, lanes, routine, tiled

# Its source, the columns that its tile is for, its size, and the 16-bit dtypes `From` and `To`.
Name = tuple[str, int, int, str, str]

# Each plan has these without naming them, since an earlier release's plan may need them too.
_UNNAMED = group_norm.SOURCE, integers.SOURCE, lookup.SOURCE, softmax.SOURCE
_WITH_ATTENTION = few_queries, norm, rotary  # Likewise, each plan that has that.
_PLAIN = {
    x.SOURCE.name: x.SOURCE
    for x in (bilinear, chain, copy, depthwise, long_filter, pool, recurrence, *_WITH_ATTENTION)
}
_TILED = {x.name: x for x in (attention.SOURCE, panels.SOURCE, winograd.SOURCE, winograd.WEIGHTS)}
_IN_PAIRS = in_place.SOURCE.name, panels.SOURCE.name  # If their size is 2.
_DTYPES = {"": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def names_of(kernels: Iterable[Kernel]) -> list[Name]:
    return sorted(
        {_name_of(x) for x in kernels if isinstance(x, Routine) and x.source not in _UNNAMED}
    )


def _name_of(kernel: Routine) -> Name:
    dtypes = _DTYPE_NAMES[kernel.widens], _DTYPE_NAMES[kernel.narrows]
    return kernel.name, kernel.panel * (kernel.name in _TILED), kernel.size, *dtypes


def kernels_of(names: Iterable[Name], is_foreign: bool = False) -> frozenset[Kernel]:
    """With those that any program may need. A CPU with other registers may need any tile."""
    dtype = torch.float32
    found: set[Kernel] = {Sequencer(), ChecksumKernel(), WatchKernel()}
    found |= {routine(source, dtype) for source in _UNNAMED}
    copies = {(dtype, dtype), (torch.float64, torch.float64)}
    for source, panel, size, *halves in names:
        widens, narrows = map(_DTYPES.get, halves)
        for half in filter(None, (widens, narrows)):
            copies |= {(half, half), (half, dtype), (dtype, half)}
        size *= source not in _IN_PAIRS or pairs.suit(torch.bfloat16)
        if source == attention.SOURCE.name:
            found |= {routine(x.SOURCE, dtype) for x in _WITH_ATTENTION}
        if source in _PLAIN:
            kernels = [routine(_PLAIN[source], dtype)] * (source != copy.SOURCE.name)
        elif source == in_place.SOURCE.name:
            kernels = [tiled(in_place.SOURCE, dtype, size=each) for each in (0, size)]
        elif source in _TILED:
            every = [tile.registers * lanes(dtype) for tile in TILES[registers()[0]]]
            widths = every if is_foreign else [max(panel, 1)]
            kernels = [tiled(_TILED[source], dtype, width, size) for width in widths]
        else:
            raise UnknownNameError("it names an unknown kernel")
        found |= {kernel._replace(widens=widens, narrows=narrows) for kernel in kernels}
    return frozenset(found | {copy.routine_for(*pair) for pair in copies})
