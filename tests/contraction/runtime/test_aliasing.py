"""An `out` that reaches an operand's data by any route is written only after all has been read."""

import io
import mmap
import os
import shutil

import h5py
import numpy as np
import pytest
import torch
import zarr

import autolayout
from autolayout.contraction import out as out_module
from autolayout.contraction.arguments import read_call, read_out
from autolayout.contraction.runtime.aliasing import may_overlap
from autolayout.contraction.runtime.stored import Stored
from autolayout.hardware import memmaps

pytestmark = pytest.mark.usefixtures("frozen")

SHAPE = (200, 200)
VALUES, WEIGHTS = np.random.default_rng(0).random(SHAPE), np.arange(1.0, 201.0)


def dataset(path, **options):
    return h5py.File(path, "w").create_dataset("data", data=VALUES, **options)


def virtual(file, name, source_file, source):
    layout = h5py.VirtualLayout(SHAPE, "f8")
    layout[:] = h5py.VirtualSource(source_file, source, SHAPE)
    return file.create_virtual_dataset(name, layout)


def raw(path):
    VALUES.tofile(path)
    return mapped(path)


def mapped(path, **options):
    return np.memmap(path, "f8", "r+", shape=SHAPE, **options)


def external(path, source):
    return h5py.File(path, "w").create_dataset("x", SHAPE, "f8", external=[(source, 0, 320_000)])


def in_zarr(path):
    return zarr.create_array(str(path), data=VALUES, chunks=(50, 50))


def virtual_of_virtual_in_another_file(folder):
    out = dataset(folder / "a.h5")
    virtual(out.file, "between", ".", "data")
    return virtual(h5py.File(folder / "b.h5", "w"), "view", folder / "a.h5", "between"), out


def virtual_through_an_external_link(folder):
    out, file = dataset(folder / "a.h5"), h5py.File(folder / "b.h5", "w")
    file["link"] = h5py.ExternalLink(folder / "a.h5", "data")
    return virtual(file, "view", ".", "link"), out


def virtual_out(folder):
    operand = dataset(folder / "a.h5")
    operand.file["link"] = h5py.SoftLink("/data")
    return operand, virtual(operand.file, "view", ".", "link")


def external_storage(folder):
    raw(folder / "raw")
    return external(folder / "a.h5", folder / "raw"), external(folder / "b.h5", folder / "raw")


def external_storage_and_its_map(folder):
    return external(folder / "a.h5", folder / "raw"), raw(folder / "raw")


def map_of_a_dataset(folder):
    (out := dataset(folder / "a.h5")).file.flush()
    return mapped(folder / "a.h5", offset=out.id.get_offset()), out


def dataset_through_a_file_object(folder):
    (out := dataset(folder / "a.h5")).file.flush()
    return h5py.File(io.FileIO(folder / "a.h5"), "r")["data"], out


def maps_of_hard_links(folder):
    out = raw(folder / "a")
    os.link(folder / "a", folder / "b")
    return mapped(folder / "b"), out


def map_of_a_renamed_file(folder):
    operand = raw(folder / "a")
    os.rename(folder / "a", folder / "b")
    return operand, mapped(folder / "b")


def tensors_from_one_file(folder):
    raw(folder / "a")
    name = str(folder / "a")
    return [torch.from_file(name, True, 40_000, dtype=torch.float64).view(SHAPE) for _ in "ab"]


def bare_map(folder):
    out = raw(folder / "a")
    with open(folder / "a", "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0)).reshape(SHAPE), out


def map_that_needs_converting(folder):
    VALUES[::-1].tofile(folder / "a")
    return mapped(folder / "a")[::-1], mapped(folder / "a")


def zarr_with_linked_chunks(folder):
    out = in_zarr(folder / "a")
    (folder / "b").mkdir()
    shutil.copy(folder / "a" / "zarr.json", folder / "b")
    os.symlink(folder / "a" / "c", folder / "b" / "c")
    return zarr.open_array(str(folder / "b")), out


def zarr_in_a_wrapped_store(folder):
    out = in_zarr(folder / "a")
    return zarr.open_array(zarr.storage.WrapperStore(out.store)), out


@pytest.mark.parametrize(
    "make",
    [
        virtual_of_virtual_in_another_file,
        virtual_through_an_external_link,
        virtual_out,
        external_storage,
        external_storage_and_its_map,
        map_of_a_dataset,
        dataset_through_a_file_object,
        maps_of_hard_links,
        map_of_a_renamed_file,
        tensors_from_one_file,
        bare_map,
        map_that_needs_converting,
        zarr_with_linked_chunks,
        zarr_in_a_wrapped_store,
    ],
)
def test_an_out_that_reaches_an_operand_loses_no_data(make, tmp_path):
    operand, out = make(tmp_path)
    autolayout.einsum("ij,j->ji", operand, WEIGHTS, out=out, memory_limit="100KiB")
    np.testing.assert_array_equal(out[...], (VALUES * WEIGHTS).T)


def overlaps(operand, out):
    return may_overlap(read_out(out), read_call("", (operand,))[1])


def test_arrays_that_are_apart_are_known_to_be(tmp_path):
    first = dataset(tmp_path / "a.h5")
    arrays = [
        first,
        first.file.create_dataset("other", data=VALUES),
        dataset(tmp_path / "b.h5"),
        in_zarr(tmp_path / "a.zarr"),
        in_zarr(tmp_path / "b.zarr"),
        raw(tmp_path / "raw"),
        mapped(tmp_path / "raw", offset=VALUES.nbytes),
        VALUES.copy(),
        torch.from_numpy(VALUES.copy()),
        torch.from_numpy(VALUES.copy()),
    ]
    found = [[overlaps(operand, out) for operand in arrays] for out in arrays]
    assert found == np.eye(len(arrays), dtype=bool).tolist()


def test_without_a_table_of_maps_names_decide(tmp_path, monkeypatch):
    monkeypatch.setattr(memmaps, "_MAPS", str(tmp_path / "absent"))
    assert overlaps(*maps_of_hard_links(tmp_path))
    assert overlaps(torch.from_numpy(mapped(tmp_path / "a")), mapped(tmp_path / "a"))
    assert not overlaps(raw(tmp_path / "c"), mapped(tmp_path / "a"))


def test_the_temporary_keeps_to_the_limit(tmp_path, monkeypatch):
    operand, out = virtual_out(tmp_path)
    sizes, read, in_scratch_file = [], Stored.read, out_module.in_scratch_file
    monkeypatch.setattr(Stored, "read", lambda block: sizes.append(block.nbytes) or read(block))
    monkeypatch.setattr(
        out_module, "in_scratch_file", lambda like: sizes.append(-1) or in_scratch_file(like)
    )
    assert autolayout.einsum("ij,j->ji", operand, WEIGHTS, out=out, memory_limit="100KiB") is out
    assert sizes[0] == -1 and max(sizes) < 100 << 10
