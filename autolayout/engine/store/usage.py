"""For the mode `lazy`: the time that calls without a plan have cost, in this run and earlier ones.

That time earns credit, and tuning spends it. A spec is due when its own time covers its tuning,
and the credit does too, after some has been set aside for each spec that is far dearer.
"""

import atexit
import functools
import json
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

from autolayout.support.files import drafts
from autolayout.support.files.folders import make_private
from autolayout.support.files.locations import read_bytes
from autolayout.support.interrupts import suppress

NAME = "usage.json"

_SHARE_NOW, _SHARE_LATER = 0.03, 0.15  # Of a call's time, as credit for this run and for the next.
_REINVESTED = 0.5  # Of the time that a new plan would have saved so far.
_SET_ASIDE_SECONDS = 0.1
_FADING = 0.9  # What is left of a spec's time after a run that did not call it.
_MAX_SPECS = 2000
_MAX_BYTES = 1 << 20
_SAVE_EVERY_SECONDS = 60.0


@dataclass
class Account:
    seconds: float = 0.0
    calls: float = 0.0


class Usage:
    """Processes that end together may lose each other's counts, which only delays a tuning."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._start()
        atexit.register(self.save)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._credit, self._earlier = self._read()
        self._new: dict[str, Account] = {}
        self._settled: set[str] = set()
        self._spent = 0.0
        self._saved_at = time.monotonic()

    def count(self, key: str, seconds: float) -> float:
        """Add a call. Returns the spec's time so far."""
        new = self._new.get(key) or self._new.setdefault(key, Account())
        new.seconds += seconds
        new.calls += 1
        self._spent -= _SHARE_NOW * seconds
        return new.seconds + self._earlier.get(key, _NOTHING).seconds

    def account(self, key: str) -> Account:
        both = self._new.get(key, _NOTHING), self._earlier.get(key, _NOTHING)
        return Account(sum(each.seconds for each in both), sum(each.calls for each in both))

    def covers(self, key: str, tuning_seconds: float) -> bool:
        if time.monotonic() > self._saved_at + _SAVE_EVERY_SECONDS:
            self.save()  # A server is seldom ended gently.
        seconds, credit = self.account(key).seconds, self._credit - self._spent
        if min(seconds, credit) < tuning_seconds:
            return False
        others = {*self._earlier, *self._new} - self._settled
        dearer = sum(self.account(other).seconds > 2 * seconds for other in others)
        return credit >= tuning_seconds + dearer * _SET_ASIDE_SECONDS

    def settle(self, key: str, tuning_seconds: float, gain: float, is_final: bool) -> None:
        """Pay for a tuning. Unless a higher effort is still to come, the account is closed."""
        self._spent += tuning_seconds - _REINVESTED * self.account(key).seconds * (1 - 1 / gain)
        if is_final:
            self._settled.add(key)

    def save(self) -> None:
        if self._path is None or not (self._new or self._settled):
            return
        credit, accounts = self._read()
        new = self._new.copy()
        credit += (_SHARE_LATER - _SHARE_NOW) * sum(x.seconds for x in new.values()) - self._spent
        rows = {key: [_FADING * x.seconds, _FADING * x.calls] for key, x in accounts.items()}
        for key, added in new.items():
            old = accounts.get(key, _NOTHING)
            rows[key] = [old.seconds + added.seconds, old.calls + added.calls]
        dearest = sorted(rows.keys() - self._settled, key=rows.__getitem__)[-_MAX_SPECS:]
        text = json.dumps({"credit": credit, "specs": {key: rows[key] for key in dearest}})
        with suppress(OSError, RuntimeError):
            make_private(self._path.parent)
            drafts.replace(self._path.resolve(), text.encode())
            self._start()
        self._saved_at = time.monotonic()

    def _read(self) -> tuple[float, dict[str, Account]]:
        """A file that is absent or damaged counts as empty."""
        with suppress(
            ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError
        ):
            data = json.loads(read_bytes(self._path or "", _MAX_BYTES))
            accounts = {key: Account(float(s), float(n)) for key, (s, n) in data["specs"].items()}
            if math.isfinite(data["credit"] + sum(x.seconds + x.calls for x in accounts.values())):
                return data["credit"], accounts
        return 0.0, {}


_NOTHING = Account()


@functools.cache
def usage_in(folder: Path | None) -> Usage:
    return Usage(folder and folder / NAME)
