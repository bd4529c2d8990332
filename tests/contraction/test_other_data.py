"""A plan that was made on noise is right, element by element, on data of every other kind."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.autograd import grad

import autolayout
from autolayout.contraction import gradients
from autolayout.contraction.arguments import read_out
from autolayout.contraction.describe import describe
from autolayout.contraction.lowerings.lower import cheapest, default_recipe, lower, try_variant
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.runtime import overflow
from autolayout.contraction.runtime.bound import Bound
from autolayout.layers.steps.builder import Step
from autolayout.layers.steps.variant import Variant
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.lookup import HOST
from tests.contraction.random_calls import TRIES, binder_of, random_call, strided
from tests.data_kinds import (
    FINITE_KINDS,
    KINDS,
    assert_same_elements,
    in_float64,
    like,
    sum_of_terms,
)
from tests.marks import needs_compiler

LOWERINGS = HOST.lowerings[Step]

each_lowering = pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[needs_compiler] * LOWERINGS[x].compiled) for x in LOWERINGS],
)


def bound_to(binder, recipe):
    return Bound(binder, *binder.fitted(recipe, None))


def forced(binder, name, path, pick):
    """A bound recipe with the lowering in each step that it suits, or None if it suits none."""

    def choose(index, builder, step):
        offered = LOWERINGS[name].variants(builder, step)
        fitting = [x for x in offered if try_variant(builder, step, x)]
        return pick(fitting) if fitting else cheapest(index, builder, step)

    widen = binder.problem.dtype in HALF_DTYPES
    steps = lower(binder.problem, path, widen, choose).steps
    if any(step.lowering == name for step in steps):
        return bound_to(binder, Recipe(path, steps, widen))
    return None


def random_path(rng, count):
    numbers, path = list(range(count)), []
    while len(numbers) > 1:
        path.append(tuple(numbers.pop(rng.randrange(len(numbers))) for _ in "ab"))
        numbers.append(count + len(path) - 1)
    return tuple(path) or ((0,),)


def assert_right_on(run, equation, tensors, label):
    plain = functools.partial(torch.einsum, equation)
    assert_same_elements(
        run(tensors),
        plain(*tensors),
        terms=sum_of_terms(plain, *tensors),
        exact=in_float64(plain, *tensors),
        roundings=2 if tensors[0].dtype in HALF_DTYPES else 48,
        label=f"{equation} {[tuple(x.shape) for x in tensors]} {label}",
    )


def assert_right_on_all_kinds(run, equation, noise):
    """Which part of a complex number is infinite or NaN differs between torch's own kernels."""
    for turn, kind in enumerate(FINITE_KINDS if noise[0].is_complex() else KINDS):
        tensors = list(noise)
        tensors[turn % len(noise)] = like(noise[turn % len(noise)], kind)
        assert_right_on(run, equation, tensors, kind)


def forced_calls(name, dtype, count):
    rng, found = random.Random(f"{name} {dtype}"), []
    for _ in range(TRIES):
        equation, noise = random_call(rng, dtype)
        if name == "tiles":  # Few random calls are large enough.
            shapes = [(2, 37, 50), (2, 50, 45)]
            equation, noise = "bij,bjk->bik", [strided(rng, x, dtype) for x in shapes]
        if name == "in_place":
            shapes = [(rng.choice((1, 7, 70)), 301), (301, 230)]
            equation, noise = "ij,jk->ik", [strided(rng, x, dtype) for x in shapes]
        binder = binder_of(equation, noise)
        is_view = len(noise) == 1 and len(binder.problem.sizes) == len(binder.problem.result.shape)
        path = random_path(rng, len(noise))
        if not is_view and (bound := forced(binder, name, path, rng.choice)):
            found.append((equation, noise, bound))
        if len(found) == count:
            break
    assert len(found) == count, f"{name} suits too few calls"
    toolchain.load([kernel for *_, bound in found for kernel in bound.runner.kernels()])
    return found


@each_lowering
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.bfloat16], ids=str)
def test_each_lowering(name, dtype):
    if name == "in_place" and dtype.is_complex:
        pytest.skip("it takes no complex numbers")
    for equation, noise, bound in forced_calls(name, dtype, 4 if dtype == torch.float32 else 2):
        assert_right_on_all_kinds(bound.entry(), equation, noise)


@pytest.mark.parametrize(
    "strategy", ["native", "lowered", "chunked", pytest.param("compiled", marks=needs_compiler)]
)
def test_each_strategy(strategy, quick):
    equation = "bij,bjk,bkl->bi"
    noise = [torch.randn(300, 4, 4) for _ in range(3)]
    assert autolayout.explain(equation, *noise, strategies=[strategy]).winner == strategy
    with autolayout.configure(mode="strict"):
        run = functools.partial(autolayout.einsum, equation, strategies=[strategy])
        assert_right_on_all_kinds(run, equation, noise)


@needs_compiler
@pytest.mark.parametrize("name", ["multiply", "loops", "indexed"])
def test_a_product_keeps_the_sign_of_zero(name):
    x, y = like(torch.empty(30, 40), "signed_zeros"), torch.randn(30, 40)
    bound = forced(binder_of("ij,ij->ij", [x, y]), name, ((0, 1),), lambda fitting: fitting[0])
    bound.runner.prepare()
    assert_same_elements(bound.entry()([x, y]), x * y, signed_zeros=True)


LONG_SUMS = [
    ("i->", [(3_000_000,)]),
    ("ij->j", [(16_000, 20)]),
    ("ijk->j", [(900, 3, 17)]),
    ("i,i->", [(1_000_000,)] * 2),
    ("ij,jk->ik", [(8, 200_000), (200_000, 8)]),
    ("ij,jk->ik", [(8, 60_000), (60_000, 8)]),
    ("aibj,ajbk->ik", [(50, 8, 50, 6), (50, 6, 50, 8)]),
]


@each_lowering
def test_long_sums_are_as_exact_as_torchs(name):
    cases = []
    for equation, shapes in LONG_SUMS:
        constants = [torch.full(shape, x) for shape, x in zip(shapes, (0.1, 0.7), strict=False)]
        binder = binder_of(equation, constants)
        if bound := forced(binder, name, binder.torch_path, lambda fitting: fitting[0]):
            cases.append((equation, constants, bound))
    assert bool(cases) == (name != "unrolled")
    toolchain.load([kernel for *_, bound in cases for kernel in bound.runner.kernels()])
    for equation, constants, bound in cases:
        assert_right_on(bound.entry(), equation, constants, "constant")
        offset = [torch.rand_like(x) + 100 for x in constants]
        assert_right_on(bound.entry(), equation, offset, "offset")


@needs_compiler
def test_a_long_sum_in_pieces():
    tensors = [torch.full((16, 9000), 0.1), torch.full((16, 8), 0.7)]
    binder = binder_of("bi,bj->bj", tensors)
    recipe = Recipe(((0, 1),), (Variant("indexed"),), pieces={"a": 8})
    bound = bound_to(binder, recipe)
    assert type(bound.runner.program.operations[-1]).__name__ == "Pieces"
    bound.runner.prepare()
    assert_right_on(bound.entry(), "bi,bj->bj", tensors, "constant")


@pytest.mark.parametrize("chunks", [2, 32, 33, 1024, 1025, 3000])
def test_many_chunks_of_a_sum(chunks):
    x = torch.tensor([0.1, 0.7, 1e4 + 0.1]).repeat(chunks, 1)
    binder = binder_of("ij->j", [x])
    bound = bound_to(binder, Recipe(split={"a": 1, "b": 2}))
    assert bound.runner.count == 2 * chunks
    assert_same_elements(bound.entry()([x]), x.sum(0), roundings=8)


@pytest.mark.parametrize("has_steps", [False, True])
def test_a_chunk_in_float16_does_not_overflow(has_steps):
    x, y = torch.full((4, 2000), 30.0).half(), torch.full((2000, 4), 30.0).half()
    x[:, 1001:] *= -1
    binder = binder_of("ij,jk->ik", [x, y])
    recipe = replace(default_recipe(binder.problem, ((0, 1),)), widen=False)
    bound = bound_to(binder, replace(recipe if has_steps else Recipe(), split={"b": 500}))
    assert bound.runner.count == 4
    assert torch.equal(bound.entry()([x, y]), torch.full((4, 4), 1800.0).half())


CHAIN, SHAPES = "ij,jk,kl->il", [(20, 3), (3, 20), (20, 2)]
OTHER_PATH = ((0, 1), (2, 3))


def chain(scales, dtype=torch.float32):
    return [
        (torch.rand(shape, dtype=torch.float64) + 1).mul(scale).to(dtype)
        for shape, scale in zip(SHAPES, scales, strict=True)
    ]


def along_the_other_path(tensors):
    binder = binder_of(CHAIN, tensors)
    assert binder.torch_path[0] == (1, 2)
    return bound_to(binder, replace(default_recipe(binder.problem, OTHER_PATH), widen=False))


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        (torch.float32, (1e25, 1e25, 1e-30)),
        (torch.float32, (1e-25, 1e-25, 1e30)),
        (torch.float32, (1e-22, 1e-21, 1e25)),
        (torch.complex64, (1e25, 1e25, 1e-30)),
        (torch.float64, (1e200, 1e200, 1e-250)),
        (torch.float16, (300, 300, 1e-3)),
    ],
)
def test_an_intermediate_of_another_path_may_leave_the_range(dtype, scales):
    tensors = chain(scales, dtype)
    bound, expected = along_the_other_path(tensors), torch.einsum(CHAIN, *tensors)
    assert expected.isfinite().all() and expected.all()
    assert not torch.allclose(bound.run(tensors), expected, rtol=1e-4, atol=0)
    assert_same_elements(bound.entry()(tensors), expected)


@pytest.mark.parametrize("rows", [20, 12_000], ids=["by the result", "by the operands"])
@pytest.mark.parametrize("scales", [(1e-25, 1e-25, 1e30), (1e25, 1e25, 1e-30)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_an_intermediate_may_leave_the_range_in_one_batch_item(rows, scales, dtype):
    equation, shapes = "bij,bjk,bkl->bil", [(3, rows, 3), (3, 3, 20), (3, 20, 2)]
    tensors = [(torch.rand(shape) + 1).to(dtype) for shape in shapes]
    for tensor, scale in zip(tensors, scales, strict=True):
        tensor[1] *= scale
    binder, expected = binder_of(equation, tensors), torch.einsum(equation, *tensors)
    bound = bound_to(binder, default_recipe(binder.problem, OTHER_PATH))
    assert not torch.allclose(bound.run(tensors), expected, rtol=1e-4, atol=0)
    assert_same_elements(bound.entry()(tensors), expected)


def test_a_large_result_of_moderate_operands_is_not_looked_at():
    operands, spoilt = [torch.randn(200), torch.randn(200)], torch.full((200, 200), torch.nan)
    assert not overflow.is_suspect(spoilt, operands)
    assert overflow.is_suspect(spoilt, [x * 1e16 for x in operands])


def test_double_precision_stands_in_for_a_path_that_is_out_of_reach(monkeypatch):
    monkeypatch.setattr(overflow, "affordable_seconds", lambda *_: 0.0)
    tensors = chain((1e25, 1e25, 1e-30))
    exact = in_float64(functools.partial(torch.einsum, CHAIN), *tensors)
    assert_same_elements(along_the_other_path(tensors).entry()(tensors), exact.float(), roundings=1)


def test_an_overflow_is_mended_in_a_file_too(tmp_path, frozen):
    tensors, out = chain((1e25, 1e25, 1e-30)), np.memmap(tmp_path / "y", "f4", "w+", shape=(20, 2))
    binder = binder_of(CHAIN, tensors)
    mapped = read_out(out)
    problem = replace(binder.problem, result=describe("ad", mapped))
    bound = bound_to(replace(binder, problem=problem, has_out=True), Recipe(OTHER_PATH))
    assert_same_elements(bound.entry()(tensors, mapped), torch.einsum(CHAIN, *tensors))


def test_an_infinite_operand_that_is_expanded_along_a_sum():
    x, y, z = torch.tensor([[2.0, -1.0]] * 3), torch.ones(3, 2), torch.full((3, 1), torch.inf)
    tensors = [x, y, z.expand(3, 2)]
    binder = binder_of("ij,ij,ij->i", tensors)
    bound = bound_to(binder, default_recipe(binder.problem, binder.torch_path))
    assert_same_elements(bound.entry()(tensors), torch.einsum("ij,ij,ij->i", *tensors))


def test_ordinary_results_are_made_once(monkeypatch):
    monkeypatch.setattr(Bound, "_safer", lambda _: pytest.fail("it was made again"))
    for scales in [(1, 1, 1), (0, 1e9, 1e9), (1e-6, 1e-6, 1e-6), (1e10, 1e10, 1e10)]:
        tensors = chain(scales)
        assert_right_on(along_the_other_path(tensors).entry(), CHAIN, tensors, scales)
    for scales in [(1, 1, 1), (1e6, 1e6, 1e6), (1e-6, 1e-6, 1e-6)]:
        tensors = chain(scales)
        tensors[0][:5] = 0
        assert_right_on(along_the_other_path(tensors).entry(), CHAIN, tensors, scales)


@pytest.mark.parametrize("keeps", [False, True])
def test_gradients_along_another_path(keeps, frozen, monkeypatch):
    monkeypatch.setattr(gradients, "good_paths", lambda *_, **__: [OTHER_PATH])
    monkeypatch.setattr(gradients, "_KEPT_FROM_SECONDS", 0.0 if keeps else 1.0)
    tensors = [x.requires_grad_() for x in chain((1e25, 1e25, 1e-30))]

    def outcome(einsum):
        result = einsum(CHAIN, *tensors)
        return result, *grad(result, tensors, torch.full_like(result, 1e-20))

    expected = outcome(torch.einsum)
    assert all(x.isfinite().all() for x in expected)
    assert_same_elements(outcome(autolayout.einsum), expected)
