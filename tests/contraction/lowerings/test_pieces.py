"""All steps as one kernel, on pieces of the result."""

import random

import pytest
import torch

from autolayout.contraction.lowerings.lower import build, lower, ranked_variants
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.runtime.whole import Whole
from autolayout.contraction.search.inputs import trial_inputs
from autolayout.contraction.search.steps import StepTuner
from autolayout.engine.tuning.budget import Budget
from autolayout.errors import UnfitPlanError
from autolayout.hardware.devices import backend_for
from autolayout.layers.steps.variant import Variant
from autolayout.program.operations import Pieces
from tests.contraction.lowerings.test_lowerings import check_all
from tests.contraction.random_calls import TRIES, binder_of, random_call
from tests.marks import needs_compiler

pytestmark = needs_compiler


def in_pieces(rng, dtype):
    def choose(index, builder, step):
        drafts = ranked_variants(builder, step, True) or ranked_variants(builder, step)
        return rng.choice(drafts[:6]).variant

    for _ in range(TRIES):
        shape = {"sizes": (2, 3, 5, 8, 17, 40), "labels": 5, "max_volume": 1_000_000}
        equation, tensors = random_call(rng, dtype, rng.randint(2, 4), **shape)
        binder = binder_of(equation, tensors)
        problem = binder.problem
        labels = [x for x in problem.result.labels if problem.sizes[x] > 1][:2]
        pieces = {x: rng.randrange(1, problem.sizes[x]) for x in labels}
        try:
            lowered = lower(problem, binder.torch_path, False, choose, None, pieces)
        except UnfitPlanError:
            continue
        if type(lowered.program.operations[-1]) is Pieces:
            return equation, tensors, problem, Whole(problem, lowered)
    raise AssertionError(f"no call in {dtype} runs in pieces")


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.int64], ids=str)
def test_random_calls(dtype):
    rng = random.Random(str(dtype))
    check_all([in_pieces(rng, dtype) for _ in range(12)])


def test_a_step_without_the_pieces_labels_is_made_once():
    equation, tensors = "ab,bc,ic->ia", [torch.randn(x) for x in [(20, 30), (30, 40), (1003, 40)]]
    problem = binder_of(equation, tensors).problem
    recipe = Recipe(
        ((0, 1), (2, 3)), (Variant("gemm", buffered=True), Variant("tiles")), pieces={"d": 64}
    )
    lowered = build(problem, recipe)
    assert [type(x).__name__ for x in lowered.program.operations] == ["Matmul", "Pieces"]
    check_all([(equation, tensors, problem, Whole(problem, lowered))])


@pytest.mark.parametrize(
    ("step", "pieces"),
    [(Variant("gemm"), {"a": 8}), (Variant("tiles"), {"b": 8})],
    ids=["torch", "summed"],
)
def test_a_recipe_that_cannot_be_in_pieces_runs_whole(step, pieces):
    equation, tensors = "ab,bc->ac", [torch.randn(50, 30), torch.randn(30, 40)]
    problem = binder_of(equation, tensors).problem
    lowered = build(problem, Recipe(((0, 1),), (step,), pieces=pieces))
    assert Pieces not in map(type, lowered.program.operations)
    check_all([(equation, tensors, problem, Whole(problem, lowered))])


def test_timing_a_pieces_steps_resizes_nothing(recwarn):
    equation, tensors = "ab,bc->ac", [torch.randn(16, 50_000), torch.randn(50_000, 16)]
    binder = binder_of(equation, tensors)
    trial = trial_inputs(binder, tensors, None, binder.torch_path, 1.0)
    tuner = StepTuner(trial, backend_for(tensors[0].device).seconds, Budget(60), 12, True)
    start = Recipe(((0, 1),), (Variant("gemm"),), pieces={"c": 8})
    lowered = build(binder.problem, tuner.tune(start, 60, True, True))
    assert not recwarn.list
    assert type(lowered.program.operations[-1]) is Pieces
    check_all([(equation, tensors, binder.problem, Whole(binder.problem, lowered))])
