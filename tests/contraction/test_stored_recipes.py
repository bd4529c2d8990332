"""A stored recipe, however it was altered, gives the right values or is refused with a warning."""

import copy
import random
import warnings

import pytest
import torch

import autolayout
from autolayout.contraction.lowerings import LOWERINGS
from autolayout.contraction.lowerings.lower import default_recipe
from autolayout.contraction.plan_kernels import retiled
from autolayout.contraction.planning.recipe import Recipe
from autolayout.engine.plan import Choice
from autolayout.layers.steps.variant import Variant
from tests.contraction.like_torch import assert_like_torch, counting_launches
from tests.contraction.random_calls import binder_of, random_call
from tests.marks import needs_compiler
from tests.stored_recipes import NUMBERS, alter, with_plan

pytestmark = pytest.mark.usefixtures("frozen")

UNCOMPILED = [name for name, lowering in LOWERINGS.items() if not lowering.compiled]


def plant(equation, tensors, choice):
    """Make `choice` the stored plan of a call, and return the warnings of making the call."""
    meta = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors]
    meta = [new.conj() if old.is_conj() else new for new, old in zip(meta, tensors, strict=True)]
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        report = autolayout.explain(equation, *meta)

    def run():
        assert assert_like_torch(equation, tensors) is not None
        return autolayout.explain(equation, *tensors)

    report, warned = with_plan(report.spec, choice, run)
    # It runs as planted, or a warning says why not. Only kernels may go without one.
    ran = report.reason == "planted" and report.winner in (choice.strategy, "chunked")
    assert ran or warned or 'the effort is "quick"' in report.reason, choice
    assert not (ran and any("cannot be used" in message for message in warned)), choice
    return warned


def altered(rng, recipe, labels, lowerings):
    recipe = copy.deepcopy(recipe)

    def sizes():
        return {rng.choice([*labels, *labels, "#"]): rng.choice(NUMBERS[1:]) for _ in range(2)}

    def number():
        return rng.choice(NUMBERS)

    def flag():
        return rng.random() < 0.5

    of_step = {"lowering": lambda: rng.choice(lowerings), "vector": lambda: rng.choice(labels)}
    of_step |= {"pack": number, "width": number, "terms": number}
    of_step |= {"swap": flag, "buffered": flag, "tile": sizes, "fixed": sizes}
    if "indexed" in lowerings:
        counts = ("rows", "batch", "columns")
        of_step["tile"] = lambda: {rng.choice(counts): rng.choice(NUMBERS[1:]) for _ in range(2)}
        of_step |= {"mirror": flag, "general": flag}
    numbers = [number for step in recipe["path"] for number in step]
    rng.shuffle(numbers)
    of_recipe = {"widen": flag, "split": sizes, "steps": list, "other": flag}
    of_recipe["path"] = lambda: [numbers[i : i + 2] for i in range(0, len(numbers), 2)]
    of_recipe["uncompiled"] = lambda: [{"lowering": rng.choice(lowerings)} for _ in numbers[::2]]
    steps = recipe["steps"]
    for step in steps:
        step["lowering"] = rng.choice([step["lowering"], *lowerings])
    for _ in range(rng.randint(1, 4)):
        target, makers = (rng.choice(steps), of_step) if flag() else (recipe, of_recipe)
        alter(rng, target, makers)
    return recipe


def refusals(rng, dtype, lowerings, rounds):
    refused = 0
    for _ in range(rounds):
        equation, tensors = random_call(rng, dtype, rng.randint(2, 4), max_volume=600)
        binder = binder_of(equation, tensors)
        recipe = default_recipe(binder.problem, binder.torch_path).choice("lowered").recipe
        recipe = altered(rng, recipe, list(binder.problem.sizes) or ["a"], lowerings)
        choice = Choice(rng.choice(["lowered", "chunked", "compiled"]), recipe)
        refused += bool(plant(equation, tensors, choice))
    return refused


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64], ids=str
)
def test_altered_recipes(dtype):
    assert 10 < refusals(random.Random(str(dtype)), dtype, UNCOMPILED, 100) < 90


@needs_compiler
@pytest.mark.parametrize(
    ("lowerings", "rounds", "kernels"), [(["loops", "tiles"], 48, 8), (["indexed"], 48, 2)], ids=str
)
def test_altered_recipes_with_kernels(lowerings, rounds, kernels):
    with autolayout.configure(effort="normal"), counting_launches() as launches:
        assert refusals(random.Random(0), torch.float32, lowerings, rounds) <= 32
    assert len(set(launches)) >= kernels


@pytest.mark.parametrize(
    "choice",
    [
        Choice("eval"),
        Choice("lowered", {"path": [[0, 0]]}),
        Choice("lowered", {"path": [[0, 1]], "steps": [{"lowering": "os.system"}]}),
        Choice("chunked", {"split": {"a": 0}}),
        Choice("chunked", {"split": {"z": 1}}),
    ],
)
def test_recipes_that_do_not_fit_are_refused(choice):
    (message,) = plant("ij,jk->ik", [torch.randn(4, 4)] * 2, choice)
    assert "cannot be used" in message


@pytest.mark.parametrize(
    ("equation", "recipe"),
    [
        ("ij,jk->ik", {"split": {"a": 1, "b": 1, "c": 1}}),
        ("ij,kl,jk->il", {"path": [[0, 1], [3, 2]]}),
    ],
    ids=["millions of chunks", "an outer product of gigabytes"],
)
def test_ruinous_recipes_are_refused(equation, recipe):
    tensors = [torch.randn(150, 150) for _ in equation.split(",")]
    (message,) = plant(equation, tensors, Choice("chunked", recipe))
    assert "far slower" in message


def test_a_kernel_that_the_device_lacks_is_retiled_as_an_uncompiled_step():
    tensors = [torch.ones(8, 8), torch.ones(8, 8)]
    problem = binder_of("ij,jk->ik", tensors, device=torch.device("cuda:0")).problem
    recipe = retiled(problem, Recipe(((0, 1),), (Variant("loops"),)))
    assert recipe.steps == default_recipe(problem, recipe.path).steps


@pytest.mark.parametrize("name", ["product_sum", "transposing", "tiled"])
def test_a_plan_with_a_kernel_for_gpus_runs_torchs_product_on_the_cpu(name):
    choice = Choice("compiled", {"path": [[0, 1]], "steps": [{"lowering": name}]})
    with counting_launches() as launches:
        assert not plant("ij,jk->ik", [torch.randn(4, 4)] * 2, choice)
    assert not launches
