"""Memory limits as they are written, and the free memory of a container."""

import types

import pytest

from autolayout.hardware import memory
from autolayout.units import MemoryLimit, format_bytes, format_seconds, parse_limit


@pytest.mark.parametrize(
    ("written", "limit"),
    [
        ("2GiB", MemoryLimit(2 << 30)),
        (" 500 MB", MemoryLimit(500_000_000)),
        ("1.5kib", MemoryLimit(1536)),
        (4096, MemoryLimit(4096)),
        (2e9, MemoryLimit(2_000_000_000)),
        ("80%", MemoryLimit(share=0.8)),
        ("None", MemoryLimit()),
    ],
)
def test_limits(written, limit):
    assert parse_limit(written) == limit
    assert parse_limit(str(limit)) == limit


@pytest.mark.parametrize("written", [0.5, 1, 0, -5, float("nan"), "lots", "0%", "120%", True, [2]])
def test_bad_limits_name_the_argument(written):
    with pytest.raises((ValueError, TypeError), match="memory_limit"):
        parse_limit(written)


def test_formats():
    assert [format_bytes(n) for n in (12, 1536, 3 << 30)] == ["12 B", "1.5 KiB", "3 GiB"]
    assert [format_seconds(s) for s in (2e-6, 0.0015, 2)] == ["2 µs", "1.5 ms", "2 s"]


VERSION_1 = {
    "own": "5:cpu:/other\n4:memory:/pod/job",
    "memory/pod/job/memory.limit_in_bytes": "9223372036854771712",
    "memory/pod/job/memory.usage_in_bytes": "100",
    "memory/pod/job/memory.stat": "total_inactive_file 0",
    "memory/pod/memory.limit_in_bytes": "1000",
    "memory/pod/memory.usage_in_bytes": "700",
    "memory/pod/memory.stat": "total_inactive_file 50",
}
VERSION_2 = {
    "own": "0::/pod/job",
    "pod/job/memory.max": "max",
    "pod/memory.max": "1000",
    "pod/memory.current": "700",
    "pod/memory.stat": "anon 600\ninactive_file 50",
}


@pytest.mark.parametrize(("files", "free"), [(VERSION_1, 350), (VERSION_2, 350), ({}, 9000)])
def test_the_tightest_cgroup_bounds_the_free_memory(files, free, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_own_cgroups", memory._own_cgroups.__wrapped__)
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=9000))
    assert memory.free_host_bytes() == free


def test_a_failed_host_allocation_is_recognised():
    assert memory.is_out_of_memory(RuntimeError("DefaultCPUAllocator: can't allocate memory: 1"))
    assert not memory.is_out_of_memory(RuntimeError("size mismatch"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes", True),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes", True),
        ("MPS backend out of memory (MPS allocated: 9 GB)", True),
        ("more than one element refers to a single memory location", False),
    ],
)
def test_each_allocators_words_for_running_out(text, expected):
    assert memory.is_out_of_memory(RuntimeError(text)) is expected
