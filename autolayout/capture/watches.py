"""Spares a call the guards on what has not changed in memory since they last passed.

Most guards read the dicts of modules, and each such read misses the cache several times. A *watch*
has one word for each dict instead, which a kernel compares. It holds addresses and no references,
so it keeps no model alive. Each object is listed after its holder, and the kernel keeps the GIL and
stops at the first difference. So it never reads an object that has been freed.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from operator import is_
from typing import Any

from autolayout.capture.state import State
from autolayout.support.object_words import addresses_of, are_reliable, word_at
from autolayout.support.tables import BoundedTable
from autolayout.targets.lookup import HOST

# The whole list of guards. If they pass, it gives the ids of the models and what it has read.
Survey = Callable[..., tuple[Hashable, list[Any]] | None]

_MAX_MODELS = 64
_REST = 100  # Times as long as a watch took to make. So a model that keeps changing loses 1%.


class Watches:
    """Those of one list of guards. `hows` says what that reads of each object of a survey."""

    def __init__(self, survey: Survey, hows: Sequence[str], state: State) -> None:
        self.by_models: BoundedTable[Callable[[], bool]] = BoundedTable(_MAX_MODELS)
        self._survey, self._hows, self._state = survey, hows, state
        self._due = 0.0

    def fits_without(self, *call: Any) -> bool:
        """For a call whose models have no watch that holds."""
        if (found := self._survey(*call)) is None:
            return False
        if (start := time.perf_counter()) >= self._due and are_reliable():
            self._watch(*found, call)
            self._due = start + _REST * (time.perf_counter() - start)
        return True

    def _watch(self, models: Hashable, objects: list[Any], call: tuple[Any, ...]) -> None:
        """Another thread may write meanwhile, so the guards run again once the words are read."""
        if (watcher := HOST.watcher()) is None:
            return
        addresses: dict[int, None] = {}
        for reading in (*zip(self._hows, objects, strict=True), *self._state.readings()):
            if (found := addresses_of(*reading)) is None:
                return
            addresses.update(dict.fromkeys(found))
        holds = watcher([(address, word_at(address)) for address in addresses])
        again = self._survey(*call)
        if again and again[0] == models and all(map(is_, again[1], objects)) and holds():
            self.by_models.remember(models, holds)
