"""Operands and results in files."""

import pickle

import numpy as np
import pytest
import torch

import autolayout
from tests.contraction.random_calls import assert_right

MATMUL = "ij,jk->ik"
LIMIT = 400_000


@pytest.fixture
def a(tmp_path, cache_dir):
    autolayout.configure(effort="quick", mode="frozen", memory_limit=LIMIT)
    values = torch.randn(2000, 100)
    np.save(tmp_path / "a.npy", values.numpy())
    return values


@pytest.mark.parametrize("mode", ["tune", "frozen", "off"])
@pytest.mark.parametrize("access", ["r", "r+", "c"])
def test_from_a_file_to_a_file(a, tmp_path, mode, access):
    b, mapped = torch.randn(100, 70), np.load(tmp_path / "a.npy", mmap_mode=access)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, (2000, 70))
    with autolayout.configure(mode=mode):
        result = autolayout.einsum(MATMUL, mapped, b, out=out)
    assert result.data_ptr() == out.ctypes.data
    assert_right(torch.from_numpy(np.load(tmp_path / "out.npy")), MATMUL, [a, b])
    assert np.array_equal(mapped, a)


def test_changes_to_a_copy_on_write_map_survive(a, tmp_path):
    mapped, out = (np.load(tmp_path / "a.npy", mmap_mode="c") for _ in range(2))
    mapped *= 2
    autolayout.einsum(MATMUL, mapped, torch.eye(100), out=out)
    assert np.array_equal(mapped, 2 * a)
    assert np.array_equal(out, 2 * a)
    assert np.array_equal(np.load(tmp_path / "a.npy"), a)


@pytest.mark.parametrize("copy", [np.memmap.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_copy_of_a_map_keeps_its_values(a, tmp_path, copy):
    copied = copy(np.load(tmp_path / "a.npy", mmap_mode="r"))
    assert_right(autolayout.einsum("ij,ij->j", copied, copied), "ij,ij->j", [a, a])
    assert np.array_equal(copied, a)


def test_out_may_be_another_map_of_an_operands_file(a, tmp_path):
    operand, out = (np.load(tmp_path / "a.npy", mmap_mode=mode) for mode in ("r", "r+"))
    autolayout.einsum(MATMUL, operand[:1500], torch.eye(100), out=out[500:])
    assert np.array_equal(out[500:], a[:1500])


def test_a_read_only_out_is_refused(a, tmp_path):
    with pytest.raises(ValueError, match="read-only"):
        autolayout.einsum(MATMUL, a, torch.eye(100), out=np.load(tmp_path / "a.npy", mmap_mode="r"))


def test_explain_counts_one_reading_of_the_file(a, tmp_path):
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    details = autolayout.explain("ij,j->i", mapped, torch.ones(100)).details
    assert details["placement"][0].startswith("operand 0 in a mapped file, streamed")
    assert details["moved_bytes"] == a.nbytes
