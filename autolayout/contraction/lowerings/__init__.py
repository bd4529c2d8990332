"""The ways to make one step of a path."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from autolayout.contraction.planning.recipe import Recipe, Variant
from autolayout.layers.steps import gemm, multiply, reduce, unrolled
from autolayout.layers.steps.builder import Builder, Step, View
from autolayout.targets.cpu.steps import indexed, loops, tiles


@dataclass(frozen=True)
class Lowering:
    # The variants worth trying for a step.
    variants: Callable[[Builder, Step], Iterable[Variant]]
    # Adds the step's operations, frees its inputs and returns its output. For any variant at
    # all, it does so rightly or raises `UnfitPlanError`.
    emit: Callable[[Builder, Step, Variant], View]
    compiled: bool = False


LOWERINGS = {
    "reduce": Lowering(reduce.variants, reduce.emit),
    "gemm": Lowering(gemm.variants, gemm.emit),
    "multiply": Lowering(multiply.variants, multiply.emit),
    "unrolled": Lowering(unrolled.variants, unrolled.emit),
    "loops": Lowering(loops.variants, loops.emit, compiled=True),
    "tiles": Lowering(tiles.variants, tiles.emit, compiled=True),
    "indexed": Lowering(indexed.variants, indexed.emit, compiled=True),
}


def has_kernels(recipe: Recipe) -> bool:
    return any(LOWERINGS[step.lowering].compiled for step in recipe.steps)
