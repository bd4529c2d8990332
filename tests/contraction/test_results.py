"""Values, dtypes, stride order and views are torch's, whichever strategy runs."""

import random
import string

import pytest
import torch
from opt_einsum.tests.test_contract import tests as opt_einsum_equations

import autolayout
from tests.contraction.like_torch import (
    assert_close_in_coarsest,
    assert_like_torch,
    assert_same_kind,
    every_strategy,
    run_script,
    shares_memory,
)
from tests.contraction.random_calls import assert_right, random_call, strided
from tests.marks import needs_compiler

pytestmark = pytest.mark.usefixtures("frozen")

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
COMPLEX = [torch.complex64, torch.complex128]
EXACT = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
TINY = (1, 2, 2, 3, 4, 5)


@every_strategy
@pytest.mark.parametrize("dtype", FLOATS + COMPLEX + EXACT, ids=str)
def test_random_calls(dtype, strategy):
    rng = random.Random(f"{dtype} {strategy}")
    for _ in range(40):
        equation, tensors = random_call(rng, dtype, max_volume=2000)
        before = [tensor.clone() for tensor in tensors]
        assert_like_torch(equation, tensors, strategies=[strategy])
        assert all(map(torch.equal, tensors, before)), equation


@every_strategy
def test_mixed_dtypes(strategy):
    rng = random.Random(strategy)
    for _ in range(150):
        equation, tensors = random_call(rng, torch.float32, sizes=(1, 1, 2, 3))
        dtypes = rng.sample(FLOATS + COMPLEX + EXACT, 2)
        tensors = [strided(rng, tensor.shape, rng.choice(dtypes)) for tensor in tensors]
        assert_like_torch(equation, tensors, strategies=[strategy])


@every_strategy
@pytest.mark.parametrize("lower", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(lower, strategy):
    rng = random.Random(f"{lower} {strategy}")
    for _ in range(60):
        equation, tensors = random_call(rng, torch.float32, sizes=TINY)
        dtypes = (torch.float32, torch.float32, rng.choice(FLOATS))
        tensors = [strided(rng, tensor.shape, rng.choice(dtypes)) for tensor in tensors]
        with torch.autocast("cpu", lower):
            try:
                expected = torch.einsum(equation, *tensors)
            except RuntimeError:
                assert_like_torch(equation, tensors, strategies=[strategy])
                continue
            result = autolayout.einsum(equation, *tensors, strategies=[strategy])
        assert_same_kind(result, expected, tensors, equation)
        assert_close_in_coarsest(result, equation, tensors, also=[lower])


def test_autocast_decides_the_dtype_by_the_equation():
    keys, queries = torch.randn(2, 8, 4, 16).bfloat16(), torch.randn(2, 8, 4, 16)
    square = torch.randn(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert autolayout.einsum("bkhd,bqhd->bqkh", keys, queries).dtype == torch.bfloat16
        assert autolayout.einsum("ij,ij->ij", square, square).dtype == torch.float32
        assert autolayout.einsum("ij,jk", square, square).dtype == torch.bfloat16
    assert autolayout.einsum("ij,jk", square, square).dtype == torch.float32
    with pytest.raises(RuntimeError):
        autolayout.einsum("bkhd,bqhd->bqkh", keys, queries)


@every_strategy
def test_ellipses_spaces_implicit_outputs_and_empty_operands(strategy):
    rng = random.Random(strategy)
    for _ in range(150):
        sizes = {label: rng.choice((0, *TINY, *TINY)) for label in "abAZ"}
        batch = [rng.choice(TINY) for _ in range(rng.randint(0, 3))]
        terms, tensors = [], []
        for _ in range(rng.randint(1, 3)):
            term = rng.choices("abAZ", k=rng.randint(0, 3))
            shape = [sizes[label] for label in term]
            if rng.random() < 0.7:
                at, hidden = rng.randint(0, len(term)), batch[rng.randint(0, len(batch)) :]
                term.insert(at, "...")
                shape[at:at] = [rng.choice((size, size, 1)) for size in hidden]
            terms.append(rng.choice(("", " ")).join(term))
            tensors.append(strided(rng, shape, torch.float32))
        equation = rng.choice((",", " , ")).join(terms)
        if rng.random() < 0.6:
            output = [x for x in (*"abAZ", "...") if x in equation and rng.random() < 0.7]
            equation += " -> " + "".join(rng.sample(output, len(output)))
        with torch.backends.opt_einsum.flags(enabled=False):
            assert_like_torch(equation, tensors, strategies=[strategy])
        try:
            expected = torch.einsum(equation, *tensors)
        except (ValueError, ArithmeticError):  # The path search refuses some valid calls.
            continue
        result = autolayout.einsum(equation, *tensors, strategies=[strategy])
        assert_same_kind(result, expected, tensors, equation)


def test_stride_order_of_overlapping_and_expanded_operands():
    rng = random.Random(0)
    memory = torch.randn(4096)
    for _ in range(400):
        equation, tensors = random_call(rng, torch.float32, sizes=TINY, labels=rng.randint(2, 4))
        tensors = [
            memory.as_strided(x.shape, [rng.choice((0, 1, 1, 2, 4)) for _ in x.shape])
            for x in tensors
        ]
        assert_like_torch(equation, tensors, strategies=["lowered"])


@pytest.mark.parametrize("setting", [{"enabled": False}, {"enabled": True, "strategy": "greedy"}])
def test_stride_order_follows_the_path_search_of_torch(setting):
    rng = random.Random(1)
    for _ in range(25):
        equation, tensors = random_call(rng, torch.float32, rng.randint(3, 5), TINY)
        assert_like_torch(equation, tensors)
        with torch.backends.opt_einsum.flags(**setting):
            assert_like_torch(equation, tensors)


@every_strategy
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bijk,bilm->bjklm", [(1, 3, 24, 20), (5, 3, 24, 20)]),
        ("bijk,bilm->bjklm", [(5, 3, 24, 20), (1, 3, 24, 20)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("a,a->", [(1,), (2,)]),
        ("ijk,ijk->i", [(2, 1, 3), (2, 0, 3)]),
        ("fd,bd->bf", [(512, 128), (16, 128)]),
        ("abij,bjk->abik", [(8, 4, 1, 10), (4, 10, 10)]),
        (",->", [(), ()]),
        ("", [()]),
        (",i,->i", [(), (3,), ()]),
        ("iii,i->i", [(3, 3, 3), (1,)]),
        ("ij->i", [(3, 1)]),
    ],
)
def test_corners(equation, shapes, strategy, may_need_no_kernel):
    tensors = [torch.randn(shape) for shape in shapes]
    assert assert_like_torch(equation, tensors, strategies=[strategy]) is not None


def test_three_operands_with_an_empty_axis():
    result = autolayout.einsum("abc,a,b->c", torch.ones(1, 1, 0), torch.ones(1), torch.ones(1))
    assert result.shape == (0,)


@pytest.mark.parametrize("equation", ["ij->ij", "ij->ji", "ii->i", "ji", "...->...", "i...->...i"])
@pytest.mark.parametrize("mode", ["tune", "strict", "off"])
def test_views(equation, mode):
    tensor = torch.randn(4, 4, dtype=torch.complex64).conj()
    with autolayout.configure(mode=mode):
        result = assert_like_torch(equation, [tensor])
    assert result is not tensor
    assert shares_memory(result, tensor)


@every_strategy
def test_conjugate_and_negative_views_do_not_share_a_binding_with_plain_tensors(strategy):
    x, y = torch.randn(2, 5, 5, dtype=torch.complex64)
    for operands in ([x, y], [x.conj(), y], [x.imag, y.real], [x.conj().imag, y.real]):
        for equation in ("ij,jk->ik", "ij,ij->ij", "ij,ij->"):
            assert_like_torch(equation, operands, strategies=[strategy])
            assert_like_torch(equation, operands)


@every_strategy
@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,ij->i", "ij,ij->ij", "ij,kl->ik"])
@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_inf(special, equation, strategy):
    x, y = torch.rand(2, 24, 24) + 0.5
    x[3, 5], y[5, 7], y[3, 5] = special, 0.0, 0.0
    result = autolayout.einsum(equation, x, y, strategies=[strategy])
    assert not result.isfinite().all()
    torch.testing.assert_close(result, torch.einsum(equation, x, y), equal_nan=True)


def test_integers_wrap_around():
    x = torch.randint(-128, 128, (9, 9), dtype=torch.int8)
    assert_like_torch("ij,jk,kl->il", [x, x, x], strategies=["lowered"])
    assert_like_torch("ij,jk->ik", [x.long() << 40, x.long() << 30], strategies=["lowered"])


@pytest.mark.parametrize("equation", opt_einsum_equations)
def test_equations_of_opt_einsum(equation):
    rng = random.Random(equation)
    sizes = {label: rng.randint(2, 4) for label in string.ascii_letters}
    terms = equation.partition("->")[0].split(",")
    tensors = [strided(rng, [sizes[x] for x in term], torch.float64) for term in terms]
    for strategy in ("native", "lowered", "chunked"):
        assert assert_like_torch(equation, tensors, strategies=[strategy]) is not None


def test_samples_of_torch():
    """Importing them freezes torch's flags, so they get a process of their own."""
    source = """
        from torch.testing._internal.common_methods_invocations import op_db

        (info,) = [info for info in op_db if info.name == "einsum"]
        autolayout.configure(mode="frozen")
        count = 0
        for dtype in (torch.float64, torch.complex128):
            for sample in info.sample_inputs("cpu", dtype, requires_grad=True):
                expected = torch.einsum(sample.args[0], sample.input)
                weights = torch.randn_like(expected)
                for strategy in ("native", "lowered", "chunked"):
                    result = autolayout.einsum(sample.args[0], sample.input, strategies=strategy)
                    torch.testing.assert_close(result, expected)
                    torch.testing.assert_close(
                        torch.autograd.grad(result, sample.input, weights),
                        torch.autograd.grad(expected, sample.input, weights, retain_graph=True),
                    )
                count += 1
        print(count)
    """
    assert int(run_script(source)) >= 20


def test_fifty_operands():
    letters = string.ascii_letters
    equation = ",".join(letters[i : i + 2] for i in range(50)) + f"->a{letters[50]}"
    tensors = [torch.rand(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(50)]
    with autolayout.configure(mode="tune", effort="quick"):
        assert_like_torch(equation, [tensor.detach() for tensor in tensors])
    ours, theirs = [
        torch.autograd.grad(einsum(equation, *tensors).sum(), tensors)
        for einsum in (autolayout.einsum, torch.einsum)
    ]
    torch.testing.assert_close(ours, theirs)


def test_more_dimensions_than_letters():
    x = torch.randn(2, 3, *[1] * 52, 4, requires_grad=True)
    y = torch.randn(3, *[1] * 52, 4)
    result = assert_like_torch("...i,...i->...", [x, y], strategies=["lowered"])
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], y.expand_as(x))


def test_tuned_calls():
    rng = random.Random(2)
    with autolayout.configure(mode="tune", effort="quick"):
        for dtype in [*FLOATS, *COMPLEX, torch.int64, torch.int32] * 3:
            assert_like_torch(*random_call(rng, dtype, max_volume=5000))


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_compiled_calls(dtype):
    rng = random.Random(3)
    tensors = [strided(rng, shape, dtype) for shape in [(33, 5, 3), (33, 3, 7)]]
    with autolayout.configure(mode="tune", effort="quick"):
        assert_like_torch("bij,bjk->kbi", tensors, strategies=["compiled"])
        report = autolayout.explain("bij,bjk->kbi", *tensors, strategies=["compiled"])
    assert report.winner == "compiled"


@every_strategy
@pytest.mark.parametrize("layout", ["contiguous", "any"])
def test_layouts(layout, strategy):
    rng = random.Random(f"{layout} {strategy}")
    for _ in range(50):
        equation, tensors = random_call(rng, torch.float32, sizes=TINY)
        result = autolayout.einsum(equation, *tensors, layout=layout, strategies=[strategy])
        assert_right(result, equation, tensors)
        assert result.is_contiguous() or layout == "any", equation
