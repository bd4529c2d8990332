"""Arrays of h5py and zarr, and an intermediate in a scratch file."""

import errno
import os
import random

import h5py
import numpy as np
import pytest
import torch
import zarr

import autolayout
from autolayout.contraction.runtime import staged, streaming
from autolayout.contraction.runtime.stored import Stored
from tests.contraction.networks import assert_close
from tests.contraction.random_calls import assert_right, random_call

TRANSFORM = "pqrs,pi,qa,rj,sb->iajb"


@pytest.fixture(params=["h5py", "h5py in chunks", "zarr"])
def store(request, tmp_path):
    """Puts a tensor into an array."""
    with h5py.File(tmp_path / "data.h5", "w") as file:

        def put(tensor, dtype=None):
            data = tensor.numpy(force=True).astype(dtype or tensor.numpy(force=True).dtype)
            name, chunks = f"x{random.getrandbits(64)}", tuple(-(-n // 3) for n in data.shape)
            if request.param == "zarr":
                return zarr.array(data, store=str(tmp_path / name), chunks=chunks)
            is_whole = request.param == "h5py" or not chunks
            return file.create_dataset(name, data=data, chunks=None if is_whole else chunks)

        yield put


@pytest.fixture
def reads(monkeypatch):
    sizes, read = [], Stored.read

    def noted(block):
        sizes.append((tensor := read(block)).nbytes)
        return tensor

    monkeypatch.setattr(Stored, "read", noted)
    return sizes


@pytest.mark.parametrize("mode", ["tune", "frozen"])
@pytest.mark.parametrize("equation", ["ijk,kl->ijl", "ijk,kl->l", "ijk,kl->lji"])
def test_block_by_block(equation, mode, store, reads):
    x, w = torch.randn(50, 40, 60, dtype=torch.float64), torch.randn(60, 7, dtype=torch.float64)
    expected = torch.einsum(equation, x, w)
    array, out = store(x, ">f8"), store(torch.zeros_like(expected))
    with autolayout.configure(mode=mode, effort="quick", memory_limit=x.nbytes // 3):
        assert autolayout.einsum(equation, array, w, out=out) is out
        found = autolayout.einsum(equation, array, w)
        assert "h5py or zarr" in autolayout.explain(equation, array, w).details["placement"][0]
    assert max(reads) < x.nbytes // 3
    assert_close(found, expected)
    assert_close(torch.from_numpy(out[...]), expected)


def test_random_calls(store, frozen):
    rng = random.Random(0)
    for _ in range(25):
        equation, tensors = random_call(
            rng, rng.choice([torch.float32, torch.complex128, torch.int64])
        )
        given = [store(x) if rng.random() < 0.6 else x for x in tensors]
        assert_right(autolayout.einsum(equation, *given, memory_limit="1MiB"), equation, tensors)


def test_out_may_be_an_operand(store, frozen):
    x = torch.randn(300, 300, dtype=torch.float64)
    array = store(x)
    again = array.file[array.name] if isinstance(array, h5py.Dataset) else zarr.open(array.store)
    autolayout.einsum("ij,jk->ki", array, array, out=again, memory_limit="300KiB")
    assert_close(torch.from_numpy(array[...]), (x @ x).T)


def test_gradients_reach_the_other_operands(store, frozen):
    x, w = torch.randn(5, 4), torch.randn(4, requires_grad=True)
    autolayout.einsum(store(x), [0, 1], w, [1], []).backward()
    torch.testing.assert_close(w.grad, x.sum(0))


def test_a_bad_out_is_left_as_it_was(store, frozen):
    x, out = torch.ones(5, 4), store(torch.zeros(5, 5).double())
    with pytest.raises(RuntimeError, match=r"float32, but out is torch\.float64"):
        autolayout.einsum("ij,kj->ik", store(x), x, out=out)
    with pytest.raises(RuntimeError, match="size 4 in operand 0"):
        autolayout.einsum("ij,jk->ik", store(x), x, out=out)
    assert not out[...].any()


def test_a_mapped_block_with_short_runs_is_copied(tmp_path, frozen, monkeypatch):
    slabs, cut = [], streaming._slabs
    monkeypatch.setattr(streaming, "_slabs", lambda *given: slabs.append(1) or cut(*given))
    x, out = (np.memmap(tmp_path / name, "f4", "w+", shape=(200, 9000)) for name in "ab")
    x[:] = np.random.rand(*x.shape)
    w = torch.rand(200, 200)
    autolayout.einsum("ij,jk->ik", w, x, out=out, memory_limit="2MiB")
    assert slabs
    np.testing.assert_allclose(out, w.numpy() @ x, rtol=1e-5)


@pytest.fixture
def transform(tmp_path):
    integrals = np.memmap(tmp_path / "integrals", "f8", "w+", shape=(44,) * 4)
    integrals[:] = np.random.rand(*integrals.shape)
    c = torch.randn(44, 40, dtype=torch.float64)
    expected = torch.einsum(TRANSFORM, torch.from_numpy(integrals), c, c, c, c)
    with autolayout.configure(memory_limit="3MiB", effort="quick"):
        yield (TRANSFORM, integrals, c, c, c, c), expected


def test_the_four_index_transform_is_staged(transform):
    arguments, expected = transform
    assert autolayout.explain(*arguments).details["scratch_file_bytes"] > 3 << 20
    with autolayout.configure(mode="strict"):
        found = autolayout.einsum(*arguments)
    assert_close(found, expected)
    assert found.stride() == expected.stride()


def test_the_scratch_file_never_has_a_name(transform, tmp_path, monkeypatch, frozen):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    seen, in_file = [], staged.in_scratch_file

    def interrupted(like):
        tensor = in_file(like)
        seen.append((tensor.nbytes, os.listdir(folder)))
        raise KeyboardInterrupt

    monkeypatch.setattr(staged, "in_scratch_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        autolayout.einsum(*transform[0])
    assert seen[0][0] > 3 << 20 and seen[0][1] == []


def test_a_full_disk_costs_time_only(transform, monkeypatch, frozen):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    with pytest.warns(autolayout.AutolayoutWarning, match="No space left.*TMPDIR"):
        assert_close(autolayout.einsum(*transform[0]), transform[1])


def in_memory(values, folder):
    store = {}
    out = zarr.array(values, chunks=(50, 50), store=store)
    return zarr.open_array(store, mode="r"), out


def virtual(values, folder):
    file = h5py.File(folder / "both.h5", "w")
    out, layout = file.create_dataset("out", data=values), h5py.VirtualLayout(values.shape, "f8")
    layout[...] = h5py.VirtualSource(out)
    return file.create_virtual_dataset("view", layout), out


@pytest.mark.parametrize("make", [in_memory, virtual])
def test_out_may_be_another_handle_on_an_operand(make, tmp_path, frozen):
    a, b = np.random.rand(2, 200, 200)
    operand, out = make(a, tmp_path)
    autolayout.einsum("ij,kj->ki", operand, b, out=out, memory_limit="200KiB")
    assert np.allclose(out[...], b @ a.T)


def test_an_empty_dataset_is_refused(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file, pytest.raises(ValueError, match="no shape"):
        autolayout.einsum("->", file.create_dataset("x", data=h5py.Empty("f8")))
