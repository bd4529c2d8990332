"""The recipe of a graph's plan: how each layer is computed, and the kernels that this needs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from autolayout.engine.plan import Choice
from autolayout.engine.recipes import parse_recipe, write_choice
from autolayout.errors import UnknownNameError
from autolayout.graph import nodes
from autolayout.targets.cpu.kernels.checksum import ChecksumKernel
from autolayout.targets.cpu.kernels.sequence import Sequencer
from autolayout.targets.cpu.kernels.toolchain import Kernel, registers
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
from autolayout.targets.cpu.steps.tiles_source import TILES

NAME = "graph"
# Beside the methods of layers: torch's own operator, with the channels last or as it was captured.
BY_TORCH, AS_CAPTURED = "torch", "captured"

# The kinds of node that have one kernel for all sizes.
SOURCES = {
    nodes.Bilinear: bilinear.SOURCE,
    nodes.Chain: chain.SOURCE,
    nodes.Norm: norm.SOURCE,
    nodes.Pool: pool.SOURCE,
}
_PLAIN = {x.name: x for x in (*SOURCES.values(), copy.SOURCE, depthwise.SOURCE)}
_TILED = {x.name: x for x in (attention.SOURCE, panels.SOURCE, winograd.SOURCE, winograd.WEIGHTS)}


@dataclass(frozen=True)
class LayerChoice:
    method: str
    size: int = 0  # As in an operator's recipe.
    nanoseconds: int = 0  # Its time, and that of torch's own operator as it was captured.
    plain_nanoseconds: int = 0


@dataclass(frozen=True)
class KernelName:
    source: str
    panel: int = 0
    size: Literal[0, 2, 4] = 0


@dataclass(frozen=True)
class Recipe:
    layers: tuple[LayerChoice, ...] = ()
    compiled: bool = False
    kernels: tuple[KernelName, ...] = ()

    def choice(self) -> Choice:
        return write_choice(NAME, self)


def names_of(kernels: Iterable[Kernel]) -> tuple[KernelName, ...]:
    found = {
        (x.source.name, x.panel * (x.source.name in _TILED), x.size)
        for x in kernels
        if isinstance(x, Routine)
    }
    return tuple(KernelName(*entry) for entry in sorted(found))  # type: ignore[arg-type]


def kernels_of(choice: Choice, is_foreign: bool = False) -> frozenset[Kernel]:
    """All that a plan can need. A CPU with other registers may need any of its tiles."""
    recipe = parse_recipe(Recipe, choice)
    found: set[Kernel] = set()
    for name in recipe.kernels:
        if name.source in _PLAIN:
            found.add(routine(_PLAIN[name.source]))
        elif name.source in _TILED:
            every = [tile.registers * lanes() for tile in TILES[registers()[0]]]
            widths = every if is_foreign else [max(name.panel, 1)]
            found |= {tiled(_TILED[name.source], width, name.size) for width in widths}
        else:
            raise UnknownNameError("it names an unknown kernel")
    if recipe.compiled:
        found |= {routine(copy.SOURCE, x) for x in (torch.float32, torch.float64)}
        found |= {Sequencer(), ChecksumKernel()}
    return frozenset(found)
