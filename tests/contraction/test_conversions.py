"""Operands and an `out` that need converting are converted block by block."""

import tracemalloc

import h5py
import numpy as np
import pytest
import torch

import autolayout
from autolayout.contraction import arguments
from autolayout.contraction.planning import splitting
from autolayout.contraction.runtime.stored import Converted, Stored
from autolayout.numpy import einsum

RNG = np.random.default_rng(0)
FRAMES, WEIGHTS = RNG.integers(0, 255, (300, 40, 50), "u1"), RNG.integers(0, 9, (40, 50)) / 4
LIMIT = 1 << 20


@pytest.fixture
def blocks(monkeypatch):
    """The bytes of each block that is read or written."""
    sizes = []

    def noting(method):
        return lambda block, *rest: sizes.append(block.nbytes) or method(block, *rest)

    for kind in (Stored, Converted):
        monkeypatch.setattr(kind, "read", noting(kind.read))
        monkeypatch.setattr(kind, "write", noting(kind.write))
    return sizes


@pytest.fixture(params=["tune", "frozen", "off"])
def limited(request, blocks):
    with autolayout.configure(mode=request.param, effort="quick", memory_limit=LIMIT):
        yield
    assert 0 < max(blocks) < LIMIT


@pytest.mark.parametrize(
    "frames",
    [FRAMES, np.asfortranarray(FRAMES), FRAMES.astype(">f8"), FRAMES.astype("f8")[::-1]],
    ids=["narrow", "columns", "swapped", "reversed"],
)
def test_operands_of_numpy(frames, limited):
    found, expected = (f("txy,xy->ty", frames, WEIGHTS) for f in (einsum, np.einsum))
    np.testing.assert_array_equal(found, expected, strict=True)
    assert found.strides == expected.strides


@pytest.mark.parametrize(("dtype", "step"), [("f4", 1), ("f8", -1), (">f8", 1)])
def test_an_out_of_numpy(dtype, step, limited):
    out, frames = np.zeros(FRAMES.shape, dtype)[::step], FRAMES.astype("f8")
    assert einsum("txy,xy->txy", frames, WEIGHTS, out=out, casting="same_kind") is out
    np.testing.assert_array_equal(out, frames * WEIGHTS)


def test_unsigned_numbers_wrap_around(limited):
    out, factors = np.zeros(FRAMES.shape, "u4"), np.full((40, 50), 2**31 + 5, "u4")
    einsum("txy,xy->txy", FRAMES, factors, out=out)
    np.testing.assert_array_equal(out, FRAMES * factors)


def test_a_converted_out_may_overlap_a_converted_operand(limited):
    values = RNG.integers(0, 99, (500, 500)).astype("f4")
    expected = values.T * 2
    einsum("ij,j->ji", values, np.full(500, 2.0), out=values, casting="same_kind")
    np.testing.assert_array_equal(values, expected)


def test_an_array_that_torch_cannot_share(limited):
    found = autolayout.einsum("txy,xy->t", FRAMES.astype(">f8")[::-1], WEIGHTS)
    np.testing.assert_array_equal(found, (FRAMES[::-1] * WEIGHTS).sum((1, 2)))


def test_tensordot_promotes_in_blocks(limited):
    found = autolayout.tensordot(torch.from_numpy(FRAMES), WEIGHTS)
    np.testing.assert_array_equal(found, np.tensordot(FRAMES, WEIGHTS))


def test_blocks_are_small_without_a_limit_and_use_the_plan_of_the_whole(blocks, monkeypatch, quick):
    expected = einsum("txy,xy->t", FRAMES, WEIGHTS)
    assert not blocks
    monkeypatch.setattr(arguments, "_CONVERTED_WHOLE_BYTES", LIMIT)
    monkeypatch.setattr(splitting, "CONVERTED_BLOCK_BYTES", LIMIT)
    with autolayout.configure(mode="strict"):
        np.testing.assert_array_equal(einsum("txy,xy->t", FRAMES, WEIGHTS), expected)
    assert 0 < max(blocks) <= LIMIT


def test_the_mode_off_leaves_numpy_its_own_small_buffers(blocks):
    with autolayout.configure(mode="off"):
        tracemalloc.start()
        found = einsum("txy,xy->t", FRAMES, WEIGHTS)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    np.testing.assert_array_equal(found, (FRAMES * WEIGHTS).sum((1, 2)))
    assert peak < LIMIT and not blocks


def test_the_mode_off_reads_a_file_within_the_free_memory(blocks, tmp_path, monkeypatch):
    backend = autolayout.hardware.devices.backend_for(torch.device("cpu"))
    monkeypatch.setattr(type(backend), "free_bytes", lambda _: LIMIT)
    monkeypatch.setattr("autolayout.contraction.call.SURELY_FREE_BYTES", 0)
    with h5py.File(tmp_path / "a.h5", "w") as file, autolayout.configure(mode="off"):
        frames = file.create_dataset("frames", data=FRAMES, dtype="f8")
        found = autolayout.einsum("txy,xy->t", frames, WEIGHTS)
    np.testing.assert_array_equal(found, (FRAMES * WEIGHTS).sum((1, 2)))
    assert max(blocks) < LIMIT
