"""Recipes of format version 1, as stores and bundles hold them. These must always bind."""

import pytest
import torch

from autolayout.contraction.planning.recipe import read_recipe
from autolayout.engine.plan import Choice
from tests.contraction.random_calls import assert_right, binder_of
from tests.marks import needs_compiler

PATH = [[0, 1], [3, 2]]
GEMMS = [{"lowering": "gemm", "pack": 3, "swap": True, "buffered": True}, {"lowering": "gemm"}]
LOOPS = {"lowering": "loops", "vector": "c", "width": 4, "tile": {"a": 2}, "fixed": {"b": 4}}
KERNELS = [LOOPS, {"lowering": "tiles", "terms": 8}]
RECIPES = [
    {"path": PATH, "split": {"a": 8}},
    {"path": PATH, "steps": GEMMS, "widen": True},
    {"path": PATH, "steps": [{"lowering": "unrolled"}, {"lowering": "multiply"}]},
    pytest.param(
        {"path": PATH, "steps": KERNELS, "uncompiled": GEMMS, "split": {"d": 16}},
        marks=needs_compiler,
    ),
]


@pytest.mark.parametrize("stored", RECIPES)
def test_a_version_1_recipe_runs_as_written(stored):
    tensors = [torch.randn(shape) for shape in ((20, 4), (4, 24), (24, 32))]
    binder, recipe = binder_of("ab,bc,cd", tensors), read_recipe(Choice("lowered", stored))
    binder.validate(recipe)
    runner = binder.runner(recipe)
    runner.prepare()
    assert_right(runner(tensors), "ab,bc,cd", tensors)
    assert recipe.choice("lowered").recipe == stored
    if recipe.steps:
        assert tuple(runner.steps) == recipe.steps
