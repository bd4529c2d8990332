"""Every lowering is forced, with no tuner to throw a wrong one out."""

import dataclasses
import random

import pytest
import torch

from autolayout.contraction.lowerings import LOWERINGS
from autolayout.contraction.lowerings.lower import cheapest, lower, try_variant
from autolayout.contraction.planning.path_search import good_paths
from autolayout.contraction.runtime.whole import Whole
from autolayout.layers.steps.builder import Step
from autolayout.layers.steps.variant import Variant
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.routines import routine
from autolayout.targets.cpu.steps import in_place, launch, tiles
from autolayout.targets.lookup import HOST
from tests.contraction.random_calls import TRIES, assert_right, binder_of, live_strides, random_call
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

# Kernels take long to build, so each dtype gets either the offered variants or scrambled ones.
each_kind = pytest.mark.parametrize(
    ("dtype", "scramble"),
    [(torch.float32, True), *((dtype, bool(i % 2)) for i, dtype in enumerate(DTYPES))],
    ids=str,
)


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

    for _ in range(TRIES):
        equation, tensors = random_call(rng, dtype, **shape)
        problem = binder_of(equation, tensors, layout=rng.choice(("same", "contiguous"))).problem
        path = rng.choice(good_paths(problem, binder_of(equation, tensors).torch_path))
        widen = dtype in HALF_DTYPES and (LOWERINGS[name].compiled or rng.random() < 0.5)
        program = lower(problem, path, widen, choose)
        if used:
            return equation, tensors, problem, Whole(problem, program)
    raise AssertionError(f"{name} never applies to {dtype}")


def scrambled(rng, variant, builder):
    """Options that no tuner would pick, as an altered or a stranger's plan may hold."""
    labels = list(builder.sizes) or ["a"]
    if variant.lowering == "indexed":
        tile = {rng.choice(("rows", "batch")): rng.choice((1, 4, 6)), "columns": rng.choice((1, 4))}
        pack, width = rng.randrange(4), rng.choice((1, 2, 4, 8))
        swap, buffered, mirror = (rng.random() < 0.5 for _ in range(3))
        options = {"width": width, "tile": tile, "terms": rng.choice((0, 0, 2, 5, 16))}
        return Variant("indexed", pack, swap, buffered, mirror=mirror, general=swap, **options)
    return dataclasses.replace(
        variant,
        pack=rng.randrange(4),
        swap=rng.random() < 0.5,
        buffered=rng.random() < 0.3,
        vector=rng.choice(labels),
        width=rng.choice((1, 2, 4, 8)),
        tile={rng.choice(labels): rng.randint(1, 3) for _ in range(2)},
        fixed={label: rng.choice((2, builder.sizes.get(label, 1))) for label in labels},
        terms=rng.choice((0, 0, 2, 5, 16)),
    )


def check_all(cases):
    toolchain.load([kernel for *_, bound in cases for kernel in bound.kernels()])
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
@each_kind
def test_loops(dtype, scramble):
    rng = random.Random(f"loops {dtype} {scramble}")
    cases = [forced(rng, "loops", dtype, scramble) for _ in range(12)]
    big = {"operands": 2, "sizes": MATRIX_SIZES, "labels": 3, "max_volume": 2_000_000}
    check_all(cases + [forced(rng, "loops", dtype, scramble, **big) for _ in range(8)])


@needs_compiler
@each_kind
def test_tiles(dtype, scramble):
    rng = random.Random(f"tiles {dtype} {scramble}")
    shape = {"operands": 2, "sizes": MATRIX_SIZES, "labels": 4, "max_volume": 3_000_000}
    check_all([forced(rng, "tiles", dtype, scramble, **shape) for _ in range(15)])


@needs_compiler
@pytest.mark.parametrize("scramble", [False, True], ids=["offered", "scrambled"])
@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES], ids=str)
def test_in_place(dtype, scramble, monkeypatch):
    monkeypatch.setattr(in_place, "_LARGE", 64)
    rng = random.Random(f"in_place {dtype} {scramble}")
    shape = {"operands": 2, "sizes": MATRIX_SIZES, "labels": 4, "max_volume": 3_000_000}
    check_all([forced(rng, "in_place", dtype, scramble, **shape) for _ in range(15)])


@needs_compiler
@each_kind
def test_indexed(dtype, scramble):
    rng = random.Random(f"indexed {dtype} {scramble}")
    big = {"operands": 2, "sizes": MATRIX_SIZES, "labels": 4, "max_volume": 3_000_000}
    circuit = {"operands": 4, "sizes": (2, 2, 2, 2, 4), "labels": 13}
    shapes = [{}, big, circuit] * 5
    check_all([forced(rng, "indexed", dtype, scramble, **shape) for shape in shapes])


@needs_compiler
@pytest.mark.parametrize("name", ["loops", "tiles", "indexed"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
def test_narrow_integers_wrap_around(name, dtype):
    limits = torch.iinfo(dtype)
    tensors = [torch.randint(limits.min, limits.max, x, dtype=dtype) for x in [(70, 50), (50, 90)]]
    problem = binder_of("ij,jk->ik", tensors).problem

    def choose(index, builder, step):
        return next(iter(LOWERINGS[name].variants(builder, step)))

    program = Whole(problem, lower(problem, ((0, 1),), False, choose))
    program.prepare()
    assert torch.equal(program(tensors), tensors[0] @ tensors[1])


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("equation", "shapes", "pack"),
    [
        ("ik,jk->ij", [(21, 403), (75, 403)], 0),
        ("ikb,jkb->bij", [(19, 37, 35), (50, 37, 35)], 3),
    ],
    ids=["blocks", "whole"],
)
@pytest.mark.parametrize("registers", [(32, 64), (16, 32), (32, 16)], ids=str)
def test_packing_by_squares_with_edges(equation, shapes, pack, dtype, registers, monkeypatch):
    for module in (launch, routine, tiles):
        monkeypatch.setattr(module, "registers", lambda: registers)
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    problem = binder_of(equation, tensors).problem
    program = lower(problem, ((0, 1),), dtype in HALF_DTYPES, lambda *_: Variant("tiles", pack))
    assert (getattr(program.program.kernels[0], "name", "") == "copy") == bool(pack)
    check_all([(equation, tensors, problem, Whole(problem, program))])


@needs_compiler
def test_a_loop_nest_that_prefetches():
    tensors = [torch.randn(3000, 20, 20), torch.randn(3000, 20)]
    problem = binder_of("bij,bj->bi", tensors).problem
    variant = Variant("loops", vector="c", width=4, tile={"b": 2}, prefetch=True)
    program = Whole(problem, lower(problem, ((0, 1),), False, lambda *_: variant))
    assert program.kernels()[0].prefetched == 0
    check_all([("bij,bj->bi", tensors, problem, program)])


@needs_compiler
@pytest.mark.parametrize("width", [1, 8])
def test_every_float16_is_widened_exactly(width):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16)
    tensors = [every, torch.ones_like(every)]
    variant = Variant("loops", vector="a", width=width)
    problem = binder_of("a,a->a", tensors).problem
    program = Whole(problem, lower(problem, ((0, 1),), True, lambda *_: variant))
    program.prepare()
    torch.testing.assert_close(program(tensors), every, rtol=0, atol=0, equal_nan=True)


def test_every_compiled_lowering_has_a_test_above():
    compiled = {name for name, x in HOST.lowerings[Step].items() if x.compiled}
    assert compiled == {"loops", "tiles", "in_place", "indexed"}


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
        [(equation, tensors, problem, Whole(problem, lower(problem, ((0,),), False, cheapest)))]
    )
