"""The bundles that the `plans` setting names. They are read once, kept in memory, never written."""

import time
from collections.abc import Callable
from concurrent import futures

from autolayout.engine.store.bundles.format import describe_refusals
from autolayout.engine.store.bundles.index import Index
from autolayout.engine.store.bundles.merging import read_bundles
from autolayout.engine.store.records import Entry
from autolayout.errors import warn_once
from autolayout.support.files import locations

WAIT_SECONDS = 10.0


class BundleSource:
    """A file, folder or URL. All sources are read at the same time, so their waits overlap."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._deadline = time.monotonic() + WAIT_SECONDS
        self._arrival = locations.in_background(lambda: read_bundles(location, Index.parse))

    def find(self, query: Callable[[Index], list[Entry]]) -> list[Entry]:
        """Ask each of the source's bundles. One that arrives late answers from then on."""
        if not futures.wait([self._arrival], max(self._deadline - time.monotonic(), 0)).done:
            name = locations.display_name(self.location)
            self._warn(f"{name} was not read within {WAIT_SECONDS:g} s; going on without it")
            return []
        if (error := self._arrival.exception()) is not None:
            self._warn(f"{error}; going on without it")
            return []
        indexes, passed_over = self._arrival.result()
        entries = [entry for index in indexes for entry in query(index)]
        if refused := passed_over + [refusal for index in indexes for refusal in index.refused]:
            self._warn(describe_refusals(refused))
        return entries

    def _warn(self, text: str) -> None:
        warn_once(("source", self.location), f"plans to read: {text}")
