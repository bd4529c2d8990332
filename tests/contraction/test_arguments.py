"""The forms of a call, `out`, and what a bad call raises."""

import random
import warnings

import numpy as np
import pytest
import torch

import autolayout
from tests.contraction.like_torch import (
    assert_like_torch,
    every_strategy,
    shares_memory,
)
from tests.contraction.random_calls import assert_right, random_call

pytestmark = pytest.mark.usefixtures("frozen")

A, B, C = torch.randn(2, 3), torch.randn(3, 4), torch.randn(4, 5)


@pytest.mark.parametrize(
    "arguments",
    [
        (A, [0, 1], B, [1, 2], [0, 2]),
        (A, [0, 1], B, [1, 2]),
        (A, [51, 26], B, [26, 25]),
        (A, (..., 1), B, (1, 2), (2, ...)),
        (A, [1, 0]),
        (A, [0, 1], []),
        (A, np.array([0, 1]), B, range(1, 3)),
        ("ij,jk", [A, B]),
        ("ij,jk,kl", (A, B, C)),
        ("ij,jk", [[A, B]]),
        (np.str_("ij,jk"), A, B),
        ("ij,jk", torch.nn.Parameter(A), B),
    ],
)
def test_forms(arguments):
    torch.testing.assert_close(autolayout.einsum(*arguments), torch.einsum(*arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        ("i",),
        ("i", []),
        (A,),
        (A, [0, -1]),
        (A, ["a", "b"]),
        (A, [0.0, 1.0]),
        (A, [0, 1], [2]),
        (A, [0, 1], B),
        (A, 0),
        (None, A),
        (3, A, B),
        ("ij,jk", A, None),
        ("ij,", A, 2.0),
        ("ij,jk", [A], [B]),
        ("i", [1.0, 2.0]),
        ("ij,jk", A, B.double()),
        ("ij,jk", A.bool(), B.bool()),
    ],
)
def test_bad_forms(arguments):
    with pytest.raises(Exception) as theirs:
        torch.einsum(*arguments)
    with pytest.raises(theirs.type):
        autolayout.einsum(*arguments)


def test_random_text_is_accepted_or_refused_as_by_torch():
    rng = random.Random(0)
    pieces = [*"iijjkA", "...", ".", " ", "->", "-", ">", ",", "\xa0", "1", "\t"]
    weights = [8] * 6 + [6, 1, 2, 1, 0.3, 0.3, 1, 0.2, 0.2, 0.2]
    accepted = 0
    for _ in range(1500):
        ranks = [rng.randint(0, 2) for _ in range(rng.randint(1, 3))]
        terms = ["".join(rng.choices(pieces, weights, k=rank)) for rank in (*ranks, 2)]
        equation = ",".join(terms[:-1]) + rng.choice(("", "->", "->" + terms[-1]))
        tensors = [torch.randn([rng.choice((1, 2, 2, 2, 3)) for _ in range(n)]) for n in ranks]
        with torch.backends.opt_einsum.flags(enabled=False):
            accepted += assert_like_torch(equation, tensors) is not None
    assert 300 < accepted < 1200


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("ij,jk", [(2, 3), (4, 5)], r"'j' has size 3 in operand 0, .*\(2, 3\).* 4 in operand 1"),
        ("ij,jk,kl", [(2, 3), (3, 4), (5, 6)], r"'k' has size 4 in operand 1.* 5 in operand 2"),
        ("i,i,i", [(1,), (2,), (0,)], r"'i' has size 2 in operand 1.* 0 in operand 2"),
        ("...i,...i", [(2, 3), (4, 3)], r"'\.\.\.\[-1\]' has size 2 in operand 0"),
        ("ii", [(1, 3)], "'i' is repeated in operand 0.* sizes 1 and 3"),
        ("ii", [(2, 3)], "'i' is repeated in operand 0.* sizes 2 and 3"),
        ("ij", [(2,)], "operand 0 has 1 dimensions, but its labels 'ij' name 2"),
        ("i,j", [(2,)], "names 2 operands, but 1"),
        ("i,j,k->l", [(2,)] * 3, "'l' is in no operand"),
        ("i->ii", [(2,)], "'i' appears more than once"),
        ("i,j,$", [(2,)] * 3, r"operand 2 has the label '\$'"),
        ("......", [(2,)], "more than one ellipsis"),
    ],
)
def test_messages(equation, shapes, message):
    tensors = [torch.ones(shape) for shape in shapes]
    with pytest.raises(Exception) as theirs:
        torch.einsum(equation, *tensors)
    with pytest.raises(theirs.type, match=message) as ours:
        autolayout.einsum(equation, *tensors)
    assert repr(equation) in str(ours.value)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"layout": "rows"}, ValueError, "'same', 'contiguous', 'any'"),
        ({"layout": ["same"]}, ValueError, "unknown layout"),
        ({"layout": None}, ValueError, "unknown layout"),
        ({"strategies": ["contiguous"]}, ValueError, "'native', 'lowered'"),
        ({"strategies": []}, ValueError, "empty"),
        ({"strategies": [torch.einsum]}, ValueError, "unknown strategy"),
        ({"memory_limit": 0.5}, ValueError, "50%"),
        ({"memory_limit": "lots"}, ValueError, "2GiB"),
        ({"memory_limit": [1]}, TypeError, "memory_limit"),
        ({"device": "abacus"}, RuntimeError, "abacus"),
        ({"out": [0.0]}, TypeError, "out must be"),
    ],
)
@pytest.mark.parametrize("call", [("ij,jk", A, B), ("ij->ji", A)], ids=["product", "view"])
def test_bad_options(call, options, kind, message):
    autolayout.einsum(*call)
    with pytest.raises(kind, match=message):
        autolayout.einsum(*call, **options)


def _arrays():
    values = np.random.default_rng(0).standard_normal((6, 6))
    records = np.zeros((6, 6), [("flag", "i1"), ("value", "f8")])
    records["value"] = values
    return {
        "plain": values,
        "column-major": np.asfortranarray(values),
        "reversed": values[::-1, ::-1],
        "big-endian": values.astype(">f8"),
        "read-only": np.broadcast_to(values[0], (6, 6)),
        "unaligned": records["value"],
    }


@pytest.mark.parametrize("kind", _arrays())
@pytest.mark.filterwarnings("error")
def test_numpy_operands(kind):
    array, tensor = _arrays()[kind], torch.randn(6, 3, dtype=torch.float64)
    expected = torch.from_numpy(np.einsum("ij,jk", array, tensor.numpy()).astype("f8"))
    torch.testing.assert_close(autolayout.einsum("ij,jk", array, tensor), expected)
    torch.testing.assert_close(autolayout.einsum("ij,jk", [array, tensor.numpy()]), expected)
    torch.testing.assert_close(autolayout.einsum(array, [0, 1], tensor, [1, 2]), expected)


def test_numpy_scalars():
    assert autolayout.einsum(",i", np.float64(2), np.ones(2)).tolist() == [2, 2]
    assert autolayout.einsum(np.float64(2), [], np.ones(2), [0]).tolist() == [2, 2]


def test_numpy_operands_leave_the_record_of_shown_warnings_alone():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        autolayout.einsum("i,i", np.ones(2), np.ones(2))
        for _ in range(3):
            warnings.warn("shown once", stacklevel=1)
            autolayout.einsum("i,i", np.ones(2), np.ones(2))
    assert len(shown) == 1


def test_a_view_of_a_read_only_array_is_a_copy():
    array = np.ones((2, 2))
    array.flags.writeable = False
    autolayout.einsum("ij->ji", array).zero_()
    assert array.all()


@every_strategy
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_out_with_any_strides(dtype, strategy):
    rng = random.Random(f"{dtype} {strategy}")
    for _ in range(40):
        equation, tensors = random_call(rng, dtype, max_volume=2000)
        shape = torch.einsum(equation, *tensors).shape
        strides, step = [0] * len(shape), 1
        for dim in rng.sample(range(len(shape)), len(shape)):
            strides[dim] = step = step * rng.choice((1, 1, 2))
            step *= shape[dim]
        memory = torch.full((step + 6,), torch.nan, dtype=dtype)
        out = memory.as_strided(shape, strides, 3)
        assert autolayout.einsum(equation, *tensors, out=out, strategies=[strategy]) is out
        assert_right(out, equation, tensors)
        assert out.stride() == tuple(strides)
        assert (~memory.isnan()).sum() == out.numel(), equation


@every_strategy
@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,ji->ij", "ij->ji"])
def test_out_may_be_an_operand(equation, strategy):
    tensors = [torch.randn(40, 40) for _ in equation.split(",")]
    before = [tensor.clone() for tensor in tensors]
    autolayout.einsum(equation, *tensors, out=torch.empty(40, 40), strategies=[strategy])
    autolayout.einsum(equation, *tensors, out=tensors[-1], strategies=[strategy])
    assert_right(tensors[-1], equation, before)


def test_out_as_an_array():
    out = np.zeros((4, 2), "f4").T
    result = autolayout.einsum("ij,jk", A, B, out=out)
    assert shares_memory(result, torch.from_numpy(out))
    torch.testing.assert_close(torch.from_numpy(out), A @ B)


@pytest.mark.parametrize("mode", ["tune", "off"])
def test_out_without_elements_is_resized(mode):
    out = torch.empty(0)
    with autolayout.configure(mode=mode, effort="quick"):
        assert autolayout.einsum("ij,jk", A, B, out=out) is out
    torch.testing.assert_close(out, A @ B)


def test_out_as_a_conjugate_view():
    x = torch.randn(3, 3, dtype=torch.complex64)
    out = torch.empty_like(x).conj()
    torch.testing.assert_close(autolayout.einsum("ij,jk", x, x, out=out), x @ x)


@pytest.mark.parametrize("mode", ["frozen", "off"])
@pytest.mark.parametrize(
    ("out", "kind", "message"),
    [
        (torch.zeros(4, 2), RuntimeError, r"shape \(2, 4\), but out has shape \(4, 2\)"),
        (torch.zeros(3, 2, 4), RuntimeError, "shape"),
        (torch.zeros(2, 4).double(), RuntimeError, "float32, but out is torch.float64"),
        (torch.zeros(2, 4, requires_grad=True), RuntimeError, "gradients"),
        (torch.zeros(4).expand(2, 4), RuntimeError, "single memory location"),
        (torch.zeros(2, 4, device="meta"), RuntimeError, "meta"),
        (np.broadcast_to(np.zeros(4, "f4"), (2, 4)), ValueError, "read-only"),
        (np.zeros((2, 4), "f4")[::-1], ValueError, "strides"),
    ],
)
def test_wrong_out(out, kind, message, mode):
    with autolayout.configure(mode=mode), pytest.raises(kind, match=message):
        autolayout.einsum("ij,jk", A, B, out=out, strategies=["lowered"])


def test_out_and_gradients():
    weight, out = torch.nn.Parameter(A), torch.ones(2, 4)
    with pytest.raises(RuntimeError, match="gradients"):
        autolayout.einsum("ij,jk", weight, B, out=out)
    saved = (torch.ones(2, 4, requires_grad=True) * out).sum()
    with torch.no_grad():
        torch.testing.assert_close(autolayout.einsum("ij,jk", weight, B, out=out), A @ B)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


def test_out_made_in_inference_mode():
    with torch.inference_mode():
        out = torch.empty(2, 4)
        torch.testing.assert_close(autolayout.einsum("ij,jk", A, B, out=out), A @ B)
    with pytest.raises(RuntimeError, match="inference tensor"):
        autolayout.einsum("ij,jk", A, B, out=out)
