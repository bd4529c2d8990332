"""The kernel that tells whether some words of memory are as they were."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.kernels.sequence import address_of, packed

Watcher = Callable[[Sequence[tuple[int, int]]], Callable[[], bool]]

_KEEPING_THE_GIL = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)


class WatchKernel(NamedTuple):
    """Takes pairs of an address and a word, and then a zero. It stops at the first difference."""

    name: str = "watch"

    def headers(self) -> tuple[str, ...]:
        return ()

    def text(self, name: str) -> str:
        loop = "while (p[0] && *(const long long*)p[0] == p[1]) p += 2;"
        return f'extern "C" bool {name}(const long long* p) {{ {loop} return !p[0]; }}'


def watcher() -> Watcher | None:
    """What makes the test for some pairs, if the kernel has been built."""
    if toolchain.missing([WatchKernel()]):
        return None
    function = _KEEPING_THE_GIL(address_of(WatchKernel()))
    return lambda pairs: functools.partial(function, packed([*itertools.chain(*pairs), 0]))
