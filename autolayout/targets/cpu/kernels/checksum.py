"""Checksums of memory: by a kernel on all threads where that has been built, and else by xxHash."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.kernels.sequence import packed
from autolayout.torch_api.libraries import thread_pool

SUM_BYTES = 16

_TASK_BYTES = 1 << 17  # As in the header.


class ChecksumKernel(NamedTuple):
    name: str = "checksum"

    def headers(self) -> tuple[str, ...]:
        return ()

    def text(self, name: str) -> str:
        return toolchain.header(__package__, f"{self.name}.h")


class Checksums:
    """Reads stretches of memory, each given by its address and its bytes, whenever it is called.

    The result has `SUM_BYTES` for each. Sums of the kernel and of xxHash are not comparable, and
    one object always uses the same of the two.

    >>> x = torch.zeros(100)
    >>> read = Checksums([(x.data_ptr(), x.nbytes)])
    >>> before = read()
    >>> x.numpy()[7] = 1
    >>> read() == before
    False
    """

    def __init__(self, stretches: Sequence[tuple[int, int]]) -> None:
        self._stretches = stretches
        tasks = list(itertools.accumulate(-(-nbytes // _TASK_BYTES) for _, nbytes in stretches))
        self._kernel: Any = None
        if stretches and not toolchain.missing([ChecksumKernel()]):
            self._kernel = toolchain.functions[ChecksumKernel()]
            is_short = sum(nbytes for _, nbytes in stretches) <= 2 * _TASK_BYTES
            head = thread_pool(), 1 if is_short else torch.get_num_threads(), len(stretches)
            rows = zip(stretches, tasks, strict=True)
            self._table = packed([*head, *(x for row, count in rows for x in (*row, count))])
            self._sums = ctypes.c_char * (SUM_BYTES * len(stretches))

    def __call__(self) -> bytes:
        if self._kernel is None:
            return b"".join(itertools.starmap(_by_xxhash, self._stretches))
        self._kernel(self._table, sums := self._sums())
        return sums.raw


def _by_xxhash(address: int, nbytes: int) -> bytes:
    return xxhash.xxh3_128_digest((ctypes.c_char * nbytes).from_address(address))
