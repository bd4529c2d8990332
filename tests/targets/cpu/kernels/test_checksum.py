"""A checksum shows any change of its bytes, and reads no others."""

import numpy as np
import pytest

from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.kernels.checksum import SUM_BYTES, ChecksumKernel, Checksums


@pytest.fixture(autouse=True, params=["kernel", "xxhash"])
def _(request, monkeypatch):
    if request.param == "kernel":
        toolchain.load([ChecksumKernel()])
    else:
        monkeypatch.delitem(toolchain.functions, ChecksumKernel(), raising=False)


def reader(*arrays):
    return Checksums([(x.ctypes.data, x.nbytes) for x in arrays])


@pytest.mark.parametrize("nbytes", [1, 7, 64, 100, 1 << 17, (3 << 17) + 5])
def test_each_bit_inside_counts_and_none_outside(nbytes):
    memory, rng = np.zeros(nbytes + 6, np.uint8), np.random.default_rng(0)
    inside = memory[3:-3]
    read = reader(inside)
    seen = {read()}
    memory[2] = memory[-3] = 1
    assert read() in seen
    for at in {0, nbytes - 1, *rng.integers(nbytes, size=30)}:
        for bit in (1, 128):
            inside[at] = bit
            assert read() not in seen
            seen.add(read())
        inside[at] = 0


@pytest.mark.parametrize("make", [np.random.default_rng(0).normal, np.ones])
def test_moved_and_negated_values_count(make):
    x = np.float32(np.triu(np.ones((512, 512))) if make is np.ones else make(size=(512, 512)))
    read = reader(x)
    changes = [x.T, -x, x[::-1], x[:, ::-1], np.roll(x, 64, 0), np.roll(x, 16, 1), np.roll(x, 2, 1)]
    changes.append(np.roll(x.reshape(8, 64, 512), 8, 1).reshape(x.shape))  # Among a task's streams.
    seen = {read()}
    for changed in [each.copy() for each in changes]:
        x[:] = changed
        seen.add(read())
    assert len(seen) == 1 + len(changes)


def test_a_stretch_has_one_sum_among_any_others():
    arrays = [np.arange(n, dtype=np.float32) for n in (100_000, 0, 3, 70_000)]
    together = reader(*arrays)()
    assert len(together) == SUM_BYTES * len(arrays)
    assert together == b"".join(reader(x)() for x in arrays)
