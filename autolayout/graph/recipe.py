"""The recipe of a graph's plan: how each layer is computed, and the kernels that this needs."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Literal

from autolayout.engine.plan import Choice
from autolayout.engine.recipes import parse_recipe, write_choice
from autolayout.graph import nodes
from autolayout.layers.convolution import IN_16_BITS
from autolayout.program.operations import Kernel
from autolayout.targets.lookup import HOST

NAME = "graph"
# Beside the methods of layers: torch's own operator, with the channels last or as it was captured.
BY_TORCH, AS_CAPTURED = "torch", "captured"

_Half = Literal["", "bfloat16", "float16"]

# The kinds of node that have one kernel for all sizes.
SOURCES = {
    nodes.Bilinear: "bilinear",
    nodes.Chain: "chain",
    nodes.Norm: "norm",
    nodes.Pool: "pool",
    nodes.Recurrent: "recurrence",
}


@dataclass(frozen=True)
class LayerChoice:
    method: str
    size: int = 0  # As in an operator's recipe. `IN_16_BITS` holds for torch's operator too.
    nanoseconds: int = 0  # Its time, and that of torch's own operator as it was captured.
    plain_nanoseconds: int = 0

    @property
    def is_in_16_bits(self) -> bool:
        """MKL's size is a number of rows."""
        return self.size == IN_16_BITS and self.method != "mkl"


@dataclass(frozen=True)
class KernelName:
    source: str
    panel: int = 0
    size: Literal[0, 2, 4] = 0
    widens: _Half = ""
    narrows: _Half = ""


@dataclass(frozen=True)
class Recipe:
    layers: tuple[LayerChoice, ...] = ()
    compiled: bool = False
    kernels: tuple[KernelName, ...] = ()

    def choice(self) -> Choice:
        return write_choice(NAME, self)


def names_of(kernels: Iterable[Kernel]) -> tuple[KernelName, ...]:
    return tuple(KernelName(*name) for name in HOST.names_of(kernels))  # type: ignore[arg-type]


def kernels_of(choice: Choice, is_foreign: bool = False) -> frozenset[Kernel]:
    """All that a plan can need. `is_foreign`: its CPU had other vector instructions."""
    recipe = parse_recipe(Recipe, choice)
    found = HOST.named_kernels(map(astuple, recipe.kernels), is_foreign)
    return found if recipe.compiled else frozenset()
