"""The kernels that run other kernels, and the table that they read."""

import ctypes
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.kernels.toolchain import Kernel, header
from autolayout.torch_api.libraries import thread_pool

# A loaded kernel, its parameters, and each pointer as the index of a base and an offset in bytes.
Entry = tuple[Kernel, bytes, Sequence[tuple[int, int]]]


class Sequencer(NamedTuple):
    """Takes a `table`, and the addresses of the bases."""

    name: str = "sequence"

    def headers(self) -> tuple[str, ...]:
        return (header(__package__, f"{self.name}.h"),)

    def text(self, name: str) -> str:
        return header(__package__, "crew.h")


class PiecesKernel(NamedTuple):
    """Runs a table many times on all threads, with its bases shifted."""

    name: str = "pieces"

    def headers(self) -> tuple[str, ...]:
        return (header(__package__, "sequence.h"),)

    def text(self, name: str) -> str:
        return header(__package__, f"{self.name}.h")


def table(entries: Iterable[Entry]) -> bytes:
    parts: list[bytes] = []
    for kernel, parameters, pointers in entries:
        head = [address_of(kernel), len(pointers), len(parameters) // 8]
        parts += packed(head + [number for pointer in pointers for number in pointer]), parameters
    return b"".join([*parts, bytes(8)])


def address_of(kernel: Kernel) -> int:
    return ctypes.cast(toolchain.functions[kernel], ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def packed(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def with_pool(numbers: Sequence[int]) -> bytes:
    """Those of a kernel start with torch's thread pool. `numbers` start with the threads."""
    return packed([thread_pool(), *numbers])
