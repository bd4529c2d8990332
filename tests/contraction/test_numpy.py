"""`autolayout.numpy` and `patch(numpy=True)`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import autolayout
from autolayout.numpy import einsum, tensordot

RNG = np.random.default_rng(0)
A, B = RNG.uniform(0, 90, (60, 50)), RNG.uniform(0, 90, (50, 40))


def test_numpys_own_suite(tmp_path):
    plugins = ["-p", "no:cacheprovider", "-p", "tests.contraction.numpy_suite"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *plugins,
        "--pyargs",
        "numpy._core.tests.test_einsum",
    ]
    environment = os.environ | {
        "AUTOLAYOUT_MODE": "frozen",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
    ours, calls = map(int, re.search(r"made by autolayout: (\d+) of (\d+)", done.stdout).groups())
    assert ours > calls / 2


def assert_like_numpy(*arguments, **options):
    before = autolayout.stats()
    found, expected = einsum(*arguments, **options), np.einsum(*arguments, **options)
    assert type(found) is type(expected)
    assert (found.dtype, found.shape, found.strides) == (
        expected.dtype,
        expected.shape,
        expected.strides,
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5 if found.dtype.kind in "fc" else 0)
    return autolayout.stats().tuned > before.tuned


@pytest.mark.parametrize(
    "dtypes",
    [
        ("f4", "f4"),
        ("f4", "i4"),
        ("i1", "u1"),
        ("u2", "u2"),
        (">f8", "c8"),
        ("i4", "i4"),
        ("?", "f4"),
    ],
)
@pytest.mark.parametrize("equation", ["ij,jk->ki", "ij,jk->", "ij,jk->k"])
def test_promotion_order_and_scalars(equation, dtypes, quick):
    left, right = A.astype(dtypes[0]), np.asfortranarray(B.astype(dtypes[1]))
    if equation == "ij,jk->" and dtypes in (
        ("f4", "f4"),
        ("?", "f4"),
    ):  # NumPy's long sum is the less exact.
        left, right = left.round() % 2 if dtypes[0] == "f4" else left, right.round() % 3
    assert assert_like_numpy(equation, left, right)


@pytest.mark.parametrize(
    "options",
    [{"order": "F"}, {"order": "C", "optimize": True}, {"dtype": "i8", "casting": "unsafe"}],
    ids=str,
)
def test_options(options, quick):
    assert assert_like_numpy("ij,jk,->ik", A[::-1], B, 2, **options)


def test_out_of_another_dtype(quick):
    out = np.zeros((40, 60), "c16")[::-1].T
    assert einsum(A.astype("f4"), [0, 1], B, [1, 2], out=out) is out
    np.testing.assert_allclose(out, A.astype("f4") @ B)
    with pytest.raises(TypeError, match="cast"):
        einsum("ij,jk", A, B, out=np.zeros((60, 40), "f4"))


@pytest.mark.parametrize(
    "change", [np.ma.array, lambda x: x > 80, np.longdouble], ids=["masked", "bool", "long"]
)
def test_what_torch_lacks_is_left_to_numpy(change):
    assert not assert_like_numpy("ij,jk", change(A), change(B))


def test_the_patch_reaches_numpy_only_if_asked_and_ends(quick):
    real = np.einsum
    with autolayout.patch():
        assert np.einsum is real
        with autolayout.patch(numpy=True), torch.autocast("cpu"):
            before = autolayout.stats().tuned
            found = np.einsum("ij,jk", A.astype("f4"), B.astype("f4"))
            assert autolayout.stats().tuned == before + 1 and {real: 1}[np.einsum]
        assert np.einsum is real
    np.testing.assert_allclose(found, A @ B, rtol=1e-5)


@pytest.mark.parametrize(("narrow", "wide"), [("u1", "i8"), ("f2", "f8")])
def test_a_wider_out_widens_the_sum(narrow, wide, frozen):
    out = einsum("ij->i", np.full((300, 300), 250, narrow), out=np.zeros(300, wide), optimize=True)
    assert (out == 75_000).all()


def test_the_steps_of_a_path_keep_their_own_dtypes(frozen):
    flags, path = np.ones((300, 300), bool), ["einsum_path", (0, 1), (0, 1)]
    assert (einsum("ij,jk,k->i", flags, flags, np.ones(300), optimize=path) == 300).all()


def test_casts_raise_no_floating_point_error(frozen):
    a, b = np.full((50, 60), 1e-300), np.ones((60, 70))
    with np.errstate(all="raise"):
        assert (einsum("ij,jk", a, b, dtype="f4", casting="same_kind") == 0).all()


def test_out_may_be_a_field_of_records(frozen):
    out = np.zeros((50, 70), "c16,f8")["f0"]
    einsum("ij,jk", np.ones((50, 60), complex), np.ones((60, 70), complex), out=out)
    assert (out == 60).all()


def test_an_intermediate_that_numpy_lacks_does_not_overflow(frozen):
    a, b, c = (np.full(x, y, "f4") for x, y in [((80, 30), 1e-30), ((30, 80), 1e25), (80, 1e25)])
    assert not torch.einsum("ij,jk,k->i", *map(torch.from_numpy, (a, b, c))).isfinite().any()
    np.testing.assert_allclose(einsum("ij,jk,k->i", a, b, c), 2400e20, rtol=1e-4)


@pytest.mark.parametrize("dtypes", [("f8", "f8"), ("f4", "c16"), (">f4", "f4")])
@pytest.mark.parametrize("axes", [1, ([0, 2], [1, 0]), (-1, 0)])
def test_tensordot_is_numpys(axes, dtypes, quick):
    a = RNG.uniform(0, 9, (40, 90, 60)).astype(dtypes[0])
    b = np.asfortranarray(RNG.uniform(0, 9, (60, 40, 30)).astype(dtypes[1]))
    want, before = np.tensordot(a, b, axes), autolayout.stats().tuned
    with autolayout.patch(numpy=True):
        got = np.tensordot(a, b, axes=axes)
    assert autolayout.stats().tuned == before + 1 and type(np.tensordot) is type(np.einsum)
    assert (type(got), got.dtype, got.strides) == (type(want), want.dtype, want.strides)
    np.testing.assert_allclose(got, want, rtol=1e-5)


def test_tensordot_leaves_scalars_integers_lists_and_errors_to_numpy(quick):
    a, before = RNG.uniform(0, 9, (300, 300)), autolayout.stats().tuned
    for given in [(a, a), (a.astype("i1"), a.astype("i1"), 1), ([1, 2], [3, 4], 0)]:
        got, want = tensordot(*given), np.tensordot(*given)
        assert type(got) is type(want) and got.dtype == want.dtype and np.array_equal(got, want)
    with pytest.raises(ValueError, match="shape-mismatch"):
        tensordot(a, a[:-1], 1)
    assert autolayout.stats().tuned == before
