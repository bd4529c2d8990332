"""From a recipe to a program."""

from typing import NamedTuple

import torch

from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.planning.recipe import Recipe
from autolayout.layers.steps.builder import Step
from autolayout.layers.steps.variant import Variant
from autolayout.program.builder import Builder
from autolayout.program.program import Program
from autolayout.targets.lookup import all_lowerings

LOWERINGS = all_lowerings(Step)


class Lowered(NamedTuple):
    """A program, with what the planning of chunks and `explain` need to know of it."""

    program: Program
    dtype: torch.dtype  # What it computes in.
    steps: tuple[Variant, ...]
    buffers: tuple[tuple[frozenset[str], int], ...]  # The labels and the bytes of each.
    copied_bytes: int
    work: tuple[tuple[int, float], ...] = ()  # For torch's steps: products and elements moved.


def with_operands(problem: Problem) -> Builder:
    builder = Builder()
    for operand in problem.operands:
        builder.given(operand.shape, operand.strides, operand.dtype)
    return builder


def has_kernels(recipe: Recipe) -> bool:
    return recipe.joined or any(LOWERINGS[step.lowering].compiled for step in recipe.steps)
