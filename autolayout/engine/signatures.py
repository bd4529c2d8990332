"""The table in which a front end keeps what it has bound to each signature."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from autolayout.hardware import devices
from autolayout.support.tables import BindingTable

Entry = TypeVar("Entry")
Run = Callable[..., Any]
Count = Callable[[float], bool]  # Is told each call's time. True ends the binding.


class SignatureTable(BindingTable[Entry]):
    """Reading it costs what a dict costs. An entry whose time is over removes itself."""

    def bind(
        self,
        key: Hashable,
        run: Run,
        uses: int | None = None,
        count: Count | None = None,
        entry: Callable[[Run], Any] = lambda run: run,
    ) -> Entry:
        """Keep `entry(run)` for later calls, and return the entry that makes the present one.

        It serves `uses` calls, the present one among them, or until `count` says so.
        """
        if count is not None:
            run = self._timed(key, run, count)
        present = entry(run)
        if uses != 1:
            self.remember(key, present if uses is None else entry(self._expiring(key, run, uses)))
        return present

    def _timed(self, key: Hashable, run: Run, count: Count) -> Run:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = devices.clock()
            result = run(*args, **kwargs)
            if count(devices.clock() - start):
                self.pop(key, None)
            return result

        return timed

    def _expiring(self, key: Hashable, run: Run, uses: int) -> Run:
        def counted(*args: Any, **kwargs: Any) -> Any:
            nonlocal uses
            uses -= 1
            if uses <= 1:
                self.pop(key, None)
            return run(*args, **kwargs)

        return counted
