"""A template binds exactly what the long way would, or nothing."""

import functools
import random

import pytest
import torch

import autolayout
from autolayout.contraction import api, templates
from autolayout.contraction.arguments import Options
from autolayout.contraction.lowerings.lower import lower, ranked_variants
from autolayout.contraction.planning.recipe import Recipe
from autolayout.program.symbolic import trace
from tests.contraction.like_torch import assert_like_torch
from tests.contraction.random_calls import binder_of, random_call
from tests.marks import needs_compiler


def numbers_of(tensors):
    return [number for tensor in tensors for number in (*tensor.shape, *tensor.stride())]


def random_recipe(rng, binder):
    def choose(index, builder, step):
        drafts = ranked_variants(builder, step) + ranked_variants(builder, step, compiled=True)
        return rng.choice(drafts).variant

    if rng.random() < 0.15:
        return Recipe()
    return Recipe(binder.torch_path, lower(binder.problem, binder.torch_path, False, choose).steps)


def resized(rng, equation, tensors, label):
    """The operands with one label a little shorter: as slices, or as copies of those."""
    cut, copies = rng.randrange(4), rng.random() < 0.5
    for term, tensor in zip(equation.partition("->")[0].split(","), tensors, strict=True):
        ends = [
            max(n - cut, 1) if x == label else n for x, n in zip(term, tensor.shape, strict=True)
        ]
        part = tensor[tuple(map(slice, ends))]
        yield part.clone() if copies and label in term else part


@pytest.mark.parametrize("layout", ["same", "contiguous", "any"])
def test_a_filled_template_equals_the_program_of_the_long_way(layout):
    rng, filled, refused = random.Random(layout), 0, 0
    for _ in range(160):
        equation, tensors = random_call(
            rng, torch.float32, rng.randint(1, 3), (2, 4, 8, 15, 16, 64)
        )
        binder = binder_of(equation, tensors, layout=layout)
        if not (labels := sorted(filter(str.isalpha, equation))) or binder.problem.dtype is None:
            continue
        if len(tensors) == 1 and len(binder.problem.sizes) == len(binder.problem.result.labels):
            continue
        recipe, numbers = random_recipe(rng, binder), numbers_of(tensors)
        again = functools.partial(templates._lower_again, binder, recipe, Options(layout))
        if (fill := trace(again, numbers, range(len(numbers)))) is None:
            continue
        for _ in range(8):
            others = list(resized(rng, equation, tensors, rng.choice(labels)))
            if found := fill(*numbers_of(others)):
                slow = binder_of(equation, others, layout=layout)
                assert found == (slow, slow.lowered(recipe)), equation
                assert again(numbers_of(others)), "it is of another spec"
            filled += bool(found) and numbers_of(others) != numbers
            refused += not found
    assert filled > 80 and refused > 80


@pytest.fixture
def slow_binds(monkeypatch):
    made, prepare = [], api.prepare
    monkeypatch.setattr(api, "prepare", lambda *given: made.append(given[0]) or prepare(*given))
    return made


@pytest.mark.parametrize(
    "strategy", ["native", "lowered", pytest.param("compiled", marks=needs_compiler)]
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_decoding_takes_the_long_way_only_a_few_times(strategy, requires_grad, slow_binds):
    query, cache = torch.randn(2, 4, 32, requires_grad=requires_grad), torch.randn(2, 4, 300, 32)
    for length in range(130, 256):
        assert_like_torch("bhd,bhsd->bhs", [query, cache[:, :, :length]], strategies=[strategy])
    assert 3 <= len(slow_binds) <= 12


def test_a_template_does_not_reach_into_another_bucket():
    right = torch.randn(8, 8)
    for rows in range(33, 65):
        autolayout.einsum("ij,jk->ik", torch.randn(rows, 8), right)
    with autolayout.configure(mode="strict"):
        for rows in range(33, 65):
            autolayout.einsum("ij,jk->ik", torch.randn(rows, 8), right)
        for left in (torch.randn(32, 8), torch.randn(65, 8), torch.randn(8, 40).T):
            with pytest.raises(autolayout.PlanMissError):
                autolayout.einsum("ij,jk->ik", left, right)


def test_sizes_that_do_not_match_still_raise():
    for inner in range(33, 50):
        autolayout.einsum("ij,jk->ik", torch.randn(8, inner), torch.randn(inner, 8))
    with pytest.raises(RuntimeError, match="has size 50 in operand 0"):
        autolayout.einsum("ij,jk->ik", torch.randn(8, 50), torch.randn(51, 8))


def test_a_call_without_a_plan_gets_no_template(frozen, slow_binds):
    """The cost model's choice follows the exact sizes, and must not follow earlier calls."""
    for rows in range(33, 43):
        autolayout.einsum("ij,jk->ik", torch.randn(rows, 8), torch.randn(8, 8))
    assert len(slow_binds) == 10
