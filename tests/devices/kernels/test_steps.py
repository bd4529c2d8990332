"""Each Triton lowering of a contraction's step, forced. A kernel that is dropped would warn."""

import math
import random
from dataclasses import replace

import pytest
import torch

from autolayout.targets.cuda import steps
from tests.contraction.random_calls import SMALL, TRIES, assert_right, binder_of, random_call
from tests.data_kinds import KINDS, assert_same_elements, like
from tests.devices.kernels.forcing import CASES, JOINED, forced, moved, runner_of, stages_of

MATRICES = {"operands": 2, "sizes": (2, 3, 8, 13, 16, 24, 50, 70, 136), "labels": 4}
SHAPES = {
    "product_sum": {"sizes": (*SMALL, 70)},
    JOINED: {"operands": 3},
    "transposing": MATRICES,
    "tiled": MATRICES,
}


@pytest.mark.parametrize("dtype", steps.DTYPES, ids=str)
@pytest.mark.parametrize("name", SHAPES)
def test_random_calls(device, name, dtype):
    rng, count = random.Random(f"{name} {dtype}"), 0

    def pick(variants):
        return replace(rng.choice(variants), general=rng.random() < 0.5)

    for _ in range(TRIES):
        equation, tensors = random_call(rng, dtype, **SHAPES[name], max_volume=60_000)
        there, layout = [moved(x, device) for x in tensors], rng.choice(("same", "contiguous"))
        runner = runner_of(name, equation, there, pick, layout=layout)
        if not runner.kernels():
            continue
        # NaN shows an element that was never written, and the margins a write out of bounds.
        result, count = binder_of(equation, there, layout=layout).problem.result, count + 1
        flat = torch.full((math.prod(result.shape) + 128,), math.nan, dtype=dtype).to(device)
        for _ in range(2):  # The first is checked.
            made = runner(there, flat.as_strided(result.shape, result.strides, 64))
            assert_right(made.cpu(), equation, tensors)
        assert torch.cat([flat[:64], flat[-64:]]).cpu().isnan().all(), equation
        if count == CASES:
            break
    assert count == CASES, f"{name} suits too few calls"


@pytest.mark.parametrize("name", ["product_sum", "transposing", "tiled"])
def test_data_unlike_noise(device, name):
    equation, shapes = "bik,kbj->jbi", [(2, 19, 33), (33, 2, 21)]
    for kind in KINDS:
        a, b = (like(torch.empty(x), kind if at else "noise") for at, x in enumerate(shapes))
        got = forced(name, equation, a.to(device), b.to(device)).cpu()
        exact = torch.einsum(equation, a.double(), b.double())
        terms = torch.einsum(equation, a.double().abs(), b.double().abs())
        want = torch.einsum(equation, a, b)
        assert_same_elements(got, want, exact=exact, terms=terms, roundings=16, label=kind)


@pytest.mark.parametrize(
    ("name", "equation", "shapes", "dtype"),
    [
        ("product_sum", "ij,ji->", [(301, 257), (257, 301)], torch.float32),
        ("product_sum", "ki,k->i", [(9001, 5), (9001,)], torch.complex64),
        (JOINED, "ij,j,jk->k", [(70, 300), (300,), (300, 3)], torch.float64),
        ("tiled", "bki,kbj->bij", [(2, 2500, 9), (2500, 2, 7)], torch.float32),
        ("tiled", "kli,ljk->ij", [(24, 50, 9), (50, 7, 24)], torch.complex128),
        ("tiled", "ik,kj->ij", [(8, 40_000), (40_000, 8)], torch.bfloat16),
    ],
)
def test_a_long_sum_with_few_results_is_split_and_gives_the_same_bits(
    device, name, equation, shapes, dtype
):
    tensors = [torch.rand(shape, dtype=dtype) for shape in shapes]  # Of one sign, to show a drift.
    there = [x.to(device) for x in tensors]
    runner = runner_of(name, equation, there)
    first, second = runner(there).cpu(), runner(there).cpu()
    assert stages_of(runner) == [2] and torch.equal(first, second)
    assert_right(first, equation, tensors)


@pytest.mark.parametrize("dtype", steps.DTYPES, ids=str)
def test_the_largest_tiles(device, dtype):
    for rows, terms, columns in ((136, 40, 72), (131, 37, 129)):
        a, b = torch.randn(rows, terms, dtype=dtype), torch.randn(columns, terms, dtype=dtype)
        got = forced("tiled", "ik,jk->ij", a.to(device), b.to(device))
        assert_right(got.cpu(), "ik,jk->ij", [a, b])


@pytest.mark.parametrize("name", ["product_sum", "transposing", "tiled"])
def test_offsets_past_two_to_the_31(device, name):
    """Only the pages that are written take memory on the host."""
    if device.type == "sim":
        pytest.importorskip("tests.devices.simulator").machine.reset(8 << 30)
    a, b, step = torch.randn(9, 24).half(), torch.randn(24, 8).half(), (1 << 28) + 8
    far = _uninitialised(8 * step + 24, device).as_strided(a.shape, (step, 1)).copy_(a)
    got = forced(name, "ik,kj->ij", far, b.to(device))
    assert_right(got.cpu(), "ik,kj->ij", [a, b])


def _uninitialised(count, device):
    if device.type != "sim":
        return torch.empty(count, dtype=torch.float16, device=device)
    from tests.devices.simulator import SimTensor

    return SimTensor(torch.empty(count, dtype=torch.float16), None)


def test_a_loop_of_over_two_to_the_31_turns_has_wide_counters(device):
    def is_wide(size):
        x = torch.empty(size, device="meta")
        (kernel,) = runner_of("product_sum", "i,i->i", [x, x], device=device).kernels()
        return "tl.int32) * 1024" not in kernel.functions[0].text

    assert is_wide(1 << 31) and not is_wide(1 << 30)


@pytest.mark.parametrize("name", ["product_sum", "transposing", "tiled", JOINED])
def test_other_sizes_and_strides_need_no_other_kernel(device, name):
    def kernels(i, j, k, gap):
        tensors = [torch.empty(i, k + gap)[:, :k], torch.empty(j, k), torch.empty(j, 40)]
        there = [moved(x, device) for x in tensors]
        pick = lambda variants: replace(variants[0], general=True)  # noqa: E731
        return runner_of(name, "ik,jk,jl->il", there, pick).kernels()

    assert kernels(64, 64, 48, 8) == kernels(61, 59, 43, 1)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_is_used_only_if_allowed_and_then_rounds(device, precision, set_precision):
    set_precision(precision)
    a, b = torch.full((32, 16), 1 + 2**-11 + 2**-12), torch.ones(16, 32) / 16
    got = forced("tiled", "ik,kj->ij", a.to(device), b.to(device)).cpu()
    assert (got == (a[0, 0] if precision == "ieee" else 1 + 2**-10)).all()


@pytest.mark.parametrize("split", [{"b": 20}, {"c": 16, "a": 2}], ids=["kept", "summed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", SHAPES)
def test_streamed_chunks(device, name, dtype, split):
    shapes = (3, 47, 37), (37, 3, 18), (3,)
    tensors = [torch.randn(shape, dtype=dtype) for shape in shapes]
    got = forced(name, "abc,cad,a->dab", *tensors, device=device, split=split)
    assert got.is_cpu
    assert_right(got, "abc,cad,a->dab", tensors)
