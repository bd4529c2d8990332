"""Every lowering is forced, with no tuner to throw a wrong one out."""

import dataclasses
import random

import pytest
import torch

from autolayout.contraction.lowerings import LOWERINGS
from autolayout.contraction.lowerings.lower import cheapest, lower, try_variant
from autolayout.contraction.planning.paths import good_paths
from autolayout.contraction.planning.problem import HALF_DTYPES
from autolayout.contraction.planning.recipe import Variant
from autolayout.contraction.runtime.program import BoundProgram
from autolayout.kernels import toolchain
from tests.contraction.random_calls import assert_right, binder_of, live_strides, random_call
from tests.marks import needs_compiler

DTYPES = [
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
    *HALF_DTYPES,
    torch.int64,
]
MATRIX_SIZES = (2, 3, 5, 13, 24, 50, 70, 130, 400)


def forced(rng, name, dtype, scramble, **shape):
    """A random call, and a program in which some step uses a random variant of the lowering."""
    used = []

    def choose(index, builder, step):
        variants = list(LOWERINGS[name].variants(builder, step))
        if scramble:
            variants = [scrambled(rng, v, builder) for v in variants or [Variant(name)]]
        variants = [v for v in variants if try_variant(builder, step, v)]
        used.extend(variants)
        return rng.choice(variants) if variants else cheapest(index, builder, step)

    for _ in range(500):
        equation, tensors = random_call(rng, dtype, **shape)
        problem = binder_of(equation, tensors, layout=rng.choice(("same", "contiguous"))).problem
        path = rng.choice(good_paths(problem, binder_of(equation, tensors).torch_path))
        widen = dtype in HALF_DTYPES and (LOWERINGS[name].compiled or rng.random() < 0.5)
        program = lower(problem, path, widen, choose)
        if used:
            return equation, tensors, problem, BoundProgram(program)
    raise AssertionError(f"{name} never applies to {dtype}")


def scrambled(rng, variant, builder):
    """Options that no tuner would pick, as an altered or a stranger's plan may hold."""
    labels = list(builder.problem.sizes) or ["a"]
    return dataclasses.replace(
        variant,
        pack=rng.randrange(4),
        swap=rng.random() < 0.5,
        buffered=rng.random() < 0.3,
        vector=rng.choice(labels),
        width=rng.choice((1, 2, 4, 8)),
        tile={rng.choice(labels): rng.randint(1, 3) for _ in range(2)},
        fixed={label: rng.choice((2, builder.problem.sizes.get(label, 1))) for label in labels},
        terms=rng.choice((0, 0, 2, 5, 16)),
    )


def check_all(cases):
    toolchain.load([kernel for *_, bound in cases for kernel in bound.program.kernels()])
    for equation, tensors, problem, program in cases:
        before = [tensor.clone() for tensor in tensors]
        # NaN shows an element that was never written, and the margins a write out of bounds.
        fill = float("nan") if problem.result.dtype != torch.int64 else -77
        elements = problem.count(problem.result.labels)
        flat = torch.full((elements + 128,), fill, dtype=problem.result.dtype)
        out = flat.as_strided(problem.result.shape, problem.result.strides, 64)
        assert_right(program(tensors, out), equation, tensors)
        margins = torch.cat([flat[:64], flat[-64:]])
        assert (margins.isnan() | (margins == -77)).all(), equation
        assert all(map(torch.equal, tensors, before)), equation
        if program.shortcut:
            result = program.shortcut(tensors)
            assert_right(result, equation, tensors)
            assert live_strides(result) == live_strides(out), equation


@pytest.mark.parametrize("scramble", [False, True], ids=["offered", "scrambled"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [name for name, x in LOWERINGS.items() if not x.compiled])
def test_uncompiled_lowering(name, dtype, scramble):
    rng = random.Random(f"{name} {dtype} {scramble}")
    check_all([forced(rng, name, dtype, scramble) for _ in range(25)])


@needs_compiler
@pytest.mark.parametrize("scramble", [False, True], ids=["offered", "scrambled"])
@pytest.mark.parametrize("dtype", DTYPES[:-1], ids=str)
def test_loops(dtype, scramble):
    rng = random.Random(f"loops {dtype} {scramble}")
    cases = [forced(rng, "loops", dtype, scramble) for _ in range(12)]
    big = {"operands": 2, "sizes": MATRIX_SIZES, "labels": 3, "max_volume": 2_000_000}
    check_all(cases + [forced(rng, "loops", dtype, scramble, **big) for _ in range(8)])


@needs_compiler
@pytest.mark.parametrize("scramble", [False, True], ids=["offered", "scrambled"])
@pytest.mark.parametrize("dtype", DTYPES[:-1], ids=str)
def test_tiles(dtype, scramble):
    rng = random.Random(f"tiles {dtype} {scramble}")
    shape = {"operands": 2, "sizes": MATRIX_SIZES, "labels": 4, "max_volume": 3_000_000}
    check_all([forced(rng, "tiles", dtype, scramble, **shape) for _ in range(15)])


def test_every_compiled_lowering_has_a_test_above():
    assert {name for name, x in LOWERINGS.items() if x.compiled} == {"loops", "tiles"}


@pytest.mark.parametrize(
    ("equation", "shape"),
    [
        ("abcd->bd", (3, 300, 4, 256)),
        ("abcde->bd", (5, 40, 30, 16, 4)),
        ("abcd->db", (2, 9, 70, 300)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_big_sums_over_scattered_labels(equation, shape, dtype):
    tensors = [(4 * torch.randn(shape)).to(dtype)]
    problem = binder_of(equation, tensors).problem
    check_all(
        [(equation, tensors, problem, BoundProgram(lower(problem, ((0,),), False, cheapest)))]
    )
