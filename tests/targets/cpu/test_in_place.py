"""The kernel that reads weights in place, forced, in each dtype and orientation."""

import ctypes
import math
import mmap

import pytest
import torch

from autolayout.layers.convolution import ACTIVATIONS, IN_16_BITS, RELU, Activation
from autolayout.support.strides import span
from autolayout.targets.cpu.routines import geometry, pairs, routine
from tests.data_kinds import KINDS, assert_same_elements, like, sum_of_terms
from tests.marks import needs_compiler
from tests.targets.cpu.products import DTYPES, SIZES, exact_cases, laid, product, whole_numbers

pytestmark = [needs_compiler, pytest.mark.usefixtures("shared_kernels")]

_IN_PAIRS = {"dtype": torch.bfloat16, "variant": IN_16_BITS}
_has_pairs = pytest.mark.skipif(not pairs.suit(torch.bfloat16), reason="needs AVX-512 BF16")
each_kernel = pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *(pytest.param(dtype, {}, id=str(dtype)) for dtype in DTYPES),
        pytest.param(torch.bfloat16, _IN_PAIRS, id="pairs", marks=_has_pairs),
        pytest.param(torch.float32, _IN_PAIRS, id="autocast", marks=_has_pairs),
    ],
)


def assert_exact(cases):
    for runner, args, want in cases:
        assert torch.equal(runner(args), want), [(x.shape, x.stride()) for x in args]


@each_kernel
@pytest.mark.parametrize("at_end", [True, False], ids=["end", "start"])
def test_odd_sizes_at_the_edge_of_a_mapped_file(dtype, options, at_end, tmp_path):
    """The pages on either side may not be read, so a read beyond the weight is a crash."""
    size, page = 2 << 20, mmap.PAGESIZE
    with (tmp_path / "weights").open("w+b") as file:
        file.truncate(size + 2 * page)
        memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    for start in (0, page + size):
        address = ctypes.c_void_p(memory.data_ptr() + start)
        assert not ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0)
    room = memory[page:-page].view(dtype)

    def place(weight):
        flat = room[-span(weight) :] if at_end else room
        return flat.as_strided(weight.shape, weight.stride()).copy_(weight)

    assert_exact(exact_cases(dtype, place=place, **options))


@each_kernel
def test_what_lies_between_the_rows_of_a_weight_is_not_multiplied(dtype, options):
    def place(weight):
        wider = torch.full([size + 3 for size in weight.shape], math.nan, dtype=dtype)
        return laid(wider, weight.stride(1) == 1)[1:-2, 1:-2].copy_(weight)

    assert_exact(exact_cases(dtype, place=place, **options))


@pytest.mark.parametrize("registers", [(16, 32), (32, 16)], ids=["avx2", "neon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_registers_of_other_cpus(dtype, registers, monkeypatch):
    for module in (routine, geometry):
        monkeypatch.setattr(module, "registers", lambda: registers)
    routine.tiled.cache_clear()
    try:
        assert_exact(exact_cases(dtype))
    finally:
        routine.tiled.cache_clear()


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_other_numbers_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_exact(exact_cases(torch.float32, SIZES[-8:]))
    finally:
        torch.set_num_threads(before)


@each_kernel
@pytest.mark.parametrize("rows", [1, 9, 75])
def test_siblings_with_all_that_follows_them(dtype, options, rows):
    widths, by_terms = (64, 21, 130, 5, 40, 70), (True,) * 5 + (False,)
    weights = [
        laid(whole_numbers(n, 45, dtype=dtype), x) for n, x in zip(widths, by_terms, strict=True)
    ]
    x, vectors = whole_numbers(rows, 45), whole_numbers(3, sum(widths))
    finishing = *vectors, whole_numbers(rows, sum(widths))
    runner = product(x, weights, *finishing, activation=RELU, **options)
    bias, scale, shift, residual = finishing
    want = ((x @ torch.cat(weights).float().T + bias) * scale + shift + residual).relu()
    assert torch.equal(runner([x, *weights, *finishing]), want)
    assert (
        len(runner.program.operations) == 3
    )  # Four weights, a fifth, and one that lies otherwise.


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("rows", [2, 11, 70])
def test_activations(name, rows):
    x, weight = torch.randn(rows, 40), torch.randn(150, 40) / 4
    activation = Activation(name, 0.25, 2.0)
    got = product(x, [weight], activation=activation)([x, weight])
    torch.testing.assert_close(got, activation.apply(x @ weight.T), atol=1e-5, rtol=1e-5)


@each_kernel
@pytest.mark.parametrize("by_terms", [True, False])
@pytest.mark.parametrize("rows", [1, 10, 67])
def test_data_unlike_noise(dtype, options, by_terms, rows):
    """The factors are rounded beforehand, so the sums must be as exact as float32's."""
    coarsest = options.get("dtype", dtype)
    noise = [torch.randn(shape).to(coarsest) for shape in [(rows, 1100), (37, 1100)]]
    runner = product(noise[0].float(), [laid(noise[1].to(dtype), by_terms)], **options)
    for kind in KINDS:
        for x, weight in [(like(noise[0], kind), noise[1]), (noise[0], like(noise[1], kind))]:
            x, wide = x.float(), weight.float().T
            got = runner([x, laid(weight.to(dtype), by_terms)])
            exact, terms = x.double() @ wide.double(), sum_of_terms(torch.mm, x, wide)
            assert_same_elements(got, x @ wide, exact=exact, terms=terms, roundings=32, label=kind)


@_has_pairs
@pytest.mark.parametrize("by_terms", [True, False])
def test_pairs_round_both_factors_as_torch_does(by_terms):
    values, one = torch.randn(70, 70) * torch.logspace(-30, 30, 70), torch.eye(70)
    values[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # Ties.
    runner = product(values, [laid(one, by_terms)], **_IN_PAIRS)
    assert torch.equal(runner([values, laid(one, by_terms)]), values.bfloat16().float())
    assert torch.equal(runner([one, laid(values, by_terms)]), values.bfloat16().float().T)


@pytest.mark.parametrize("rows", [1, 9, 72])
def test_a_sum_beyond_the_range_of_float16_stays_infinite(rows):
    """Even though the scale that follows would bring it back."""
    x, weight = torch.full((rows, 8), 100.0), torch.ones(80, 8, dtype=torch.float16)
    weight[::2], weight[1] = 100, -100
    finishing = torch.zeros(80), torch.full((80,), 0.125), torch.zeros(80), torch.zeros(rows, 80)
    got = product(x, [weight], *finishing, dtype=torch.float16)([x, weight, *finishing])
    assert torch.equal(got, (x.half() @ weight.T * 0.125).float())
    assert got[0, :4].tolist() == [math.inf, -math.inf, math.inf, 100.0]
