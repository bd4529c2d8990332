"""Keeps the idle threads of NumPy's OpenBLAS off the cores while torch's threads need them.

After each call they spin for a tenth of a second. OpenBLAS reads that time from a variable which
no function sets once its threads run, and stopping the threads is unsafe while another thread of
the program computes. So we find the variable in the library's table of symbols, and lower it for
the length of our call. That changes no result, and NumPy's own calls meet it as it was.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from autolayout.support.interrupts import finishing, suppress

T = TypeVar("T")

_LEAST_CYCLES, _MOST_CYCLES = 1 << 4, 1 << 30  # As `OPENBLAS_THREAD_TIMEOUT` allows.
# The parts of a 64-bit ELF file.
_SECTION = np.dtype(
    {
        "names": ["kind", "start", "size", "link"],
        "formats": ["<u4", "<u8", "<u8", "<u4"],
        "offsets": [4, 24, 32, 40],
        "itemsize": 64,
    }
)
_SYMBOL = np.dtype([("name", "<u4"), ("rest", "<u4"), ("value", "<u8"), ("size", "<u8")])
_SYMBOL_TABLE = 2


def with_idle_threads_asleep(work: Callable[[], T]) -> T:
    timeouts = _timeouts(len(sys.modules))

    def start() -> T:
        for variable, _ in timeouts:
            variable.value = _LEAST_CYCLES
        return work()

    def restore() -> None:
        for variable, usual in timeouts:
            variable.value = usual

    return finishing(start, restore)


@functools.lru_cache(maxsize=1)
def _timeouts(modules: int) -> list[tuple[ctypes.c_uint, int]]:
    """With their usual values. An import, such as that of SciPy, may load another OpenBLAS."""
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line[line.find("/") : -1] for line in maps if "openblas" in line}
        return list(filter(None, map(_timeout_in, sorted(paths))))
    return []


@functools.cache
def _timeout_in(path: str) -> tuple[ctypes.c_uint, int] | None:
    """None for a build that uses OpenMP, or has no table of symbols."""
    with suppress(OSError, ValueError, AttributeError, IndexError):
        own, known = _offsets(path, {"thread_timeout": 4, "blas_server_avail": 4})
        beside = ctypes.c_uint.in_dll(ctypes.CDLL(path), "blas_server_avail")
        variable = ctypes.c_uint.from_address(ctypes.addressof(beside) - known + own)
        if _LEAST_CYCLES <= variable.value <= _MOST_CYCLES and variable.value.bit_count() == 1:
            return variable, variable.value
    return None


def _offsets(path: str, sizes: dict[str, int]) -> list[int]:
    """Of variables with these names and sizes. Raises `ValueError` unless each exists once."""
    file: Any = np.memmap(path, np.uint8, "r")
    if bytes(file[:6]) != b"\x7fELF\x02\x01":
        raise ValueError("it is no 64-bit ELF file")
    start, count = int(file[40:48].view("<u8")[0]), int(file[60:62].view("<u2")[0])
    sections = file[start : start + count * _SECTION.itemsize].view(_SECTION)
    (table,) = sections[sections["kind"] == _SYMBOL_TABLE]
    symbols, names = (
        file[x["start"] : x["start"] + x["size"]] for x in (table, sections[table["link"]])
    )
    symbols, names, found = symbols.view(_SYMBOL), bytes(names), []
    for name, size in sizes.items():
        alike = symbols[symbols["size"] == size].tolist()
        (offset,) = [x[2] for x in alike if names.startswith(f"{name}\0".encode(), x[0])]
        found.append(offset)
    return found
