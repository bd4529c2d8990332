"""How much a process may compile for short calls, which need thousands of runs to repay it."""

import contextlib
import time
from collections.abc import Iterator

from autolayout.engine.statistics import ledger

SHORT_SECONDS = 1e-3

_AT_FIRST_SECONDS = 1.0
_SHARE = 0.2  # Of the time since then that did not go into tuning.

_start = time.perf_counter()
_spent = [0.0]


def is_left() -> bool:
    own_time = time.perf_counter() - _start - ledger.tuning_seconds
    return _spent[0] < _AT_FIRST_SECONDS + _SHARE * max(own_time, 0.0)


@contextlib.contextmanager
def charged() -> Iterator[None]:
    before = ledger.compiling_seconds
    yield
    _spent[0] += ledger.compiling_seconds - before
