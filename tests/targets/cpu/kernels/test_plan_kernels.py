"""A plan determines its kernels."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import autolayout
from autolayout.contraction.planning.recipe import Recipe
from autolayout.engine.plan import Decision, Plan
from autolayout.engine.spec.tensors import bucket
from autolayout.engine.store.access import open_store
from autolayout.layers.steps.variant import Variant
from autolayout.settings import current
from autolayout.support.strides import memory_order
from autolayout.support.tables import forget_bindings
from tests.contraction.like_torch import assert_like_torch, counting_launches
from tests.contraction.random_calls import random_call
from tests.marks import needs_compiler
from tests.targets.cpu.kernels.calls import EQUATION, launches

pytestmark = [needs_compiler, pytest.mark.usefixtures("afresh")]


def test_every_size_of_a_bucket_runs_a_kernel_that_is_built(builds):
    tuned = launches(16, 16)
    builds.clear()
    with autolayout.configure(mode="strict"):
        used = [launches(*sizes) for sizes in itertools.product(range(9, 17), repeat=2)]
    assert all(used) and used[-1] == tuned and not builds


def in_same_bucket(rng, equation, tensors):
    """Noise of other sizes, in the same orders."""
    terms, sizes = equation.partition("->")[0].split(","), {}
    for term, tensor in zip(terms, tensors, strict=True):
        shape = [
            n if n == 1 else sizes.setdefault(x, rng.randint(bucket(n) // 2 + 1, bucket(n)))
            for x, n in zip(term, tensor.shape, strict=True)
        ]
        yield torch.empty_permuted(shape, memory_order(tensor)).normal_()


def test_no_size_of_random_calls_compiles_and_nearly_all_run_kernels(builds):
    rng, with_kernels = random.Random(1), []
    for _ in range(14):
        equation, given = random_call(
            rng, torch.float32, rng.randint(2, 3), (2, 3, 7, 12, 40, 300), 4, 300_000
        )
        tensors = list(in_same_bucket(rng, equation, given))
        if autolayout.explain(equation, *tensors, strategies=["compiled"]).winner != "compiled":
            continue
        builds.clear()
        for _ in range(10):
            with autolayout.configure(mode="strict"), counting_launches() as launched:
                forget_bindings()
                others = list(in_same_bucket(rng, equation, tensors))
                assert_like_torch(equation, others, strategies=["compiled"])
            with_kernels.append(bool(launched))
        assert not builds, equation
    assert len(with_kernels) >= 100 and sum(with_kernels) >= 0.95 * len(with_kernels)


def test_the_bits_do_not_depend_on_which_kernels_are_loaded(afresh):
    launches(16, 16)
    tensors = torch.randn(400, 11, 13), torch.randn(400, 13)
    first = autolayout.einsum(EQUATION, *tensors, strategies=["compiled"])
    with autolayout.configure(mode="retune", cache_dir=f"{current().cache_dir}2"):
        launches(11, 13, 400)
    assert torch.equal(autolayout.einsum(EQUATION, *tensors, strategies=["compiled"]), first)


def plant(recipe, **machine):
    """Store a plan for 500 products of 64 by 64, perhaps as another machine's."""
    meta = torch.empty(500, 64, 64, device="meta"), torch.empty(500, 64, device="meta")
    spec = autolayout.explain(EQUATION, *meta, strategies=["compiled"]).spec
    spec = replace(spec, machine=replace(spec.machine, **machine))
    open_store(current()).put(Plan(spec, "normal", Decision(recipe.choice("compiled"), "planted")))


NARROW = Recipe(((0, 1),), (Variant("loops", vector="c", width=2),))


def test_a_plan_without_a_note_of_its_sizes_compiles_only_once_too(builds):
    plant(NARROW)
    with autolayout.configure(mode="strict"):
        assert {kernel.axes[-1].width for kernel in launches(40, 50)} == {2}
        builds.clear()
        assert launches(33, 64) and launches(64, 33, 300) and not builds


@pytest.mark.parametrize("mode", ["strict", "tune"])
def test_a_borrowed_plan_gets_the_tile_of_this_cpu(mode):
    plant(NARROW, capability="OTHER", cpu="another")
    with autolayout.configure(mode=mode):
        assert max(kernel.axes[-1].width for kernel in launches(64, 64)) > 2


@pytest.mark.parametrize("note", [[[[1], [1]]], [[[500, 64, 64], [1]]] * 3, [[[9], [-1]]] * 3])
def test_an_altered_note_is_refused(note):
    plant(replace(NARROW, tuned_on=note))
    with (
        autolayout.configure(mode="frozen"),
        pytest.warns(autolayout.AutolayoutWarning, match="other operands"),
    ):
        assert not launches(64, 64)
