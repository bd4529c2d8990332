"""The exceptions and the warning that users can catch, and the ways of raising them."""

import sys
import traceback
import warnings
from collections.abc import Collection, Hashable


class AutolayoutWarning(UserWarning):
    """Something cost time, such as a damaged cache. The result is still right."""


class PlanMissError(RuntimeError):
    """In `strict` mode, a call has no stored plan."""


class MemoryLimitError(RuntimeError, MemoryError):
    """No way of making the call fits the memory limit."""


class UnfitPlanError(Exception):
    """A plan or candidate cannot run on this call or machine. It never reaches the user."""


class UnknownNameError(UnfitPlanError):
    """A plan has a strategy, field or lowering that this release lacks: a later one wrote it."""


class UnsuitedError(UnfitPlanError):
    """A strategy does not suit these exact arguments, though it may suit others of their bucket."""


class DeclinedError(UnfitPlanError):
    """A candidate cannot give the plain result for these values, and has changed nothing."""


class ClosedError(Exception):
    """A call must leave its shortcut. Nothing of it has run, and this never reaches the user."""


class PlainStepError(Exception):
    """A step must run its Python code. It has changed nothing, and this never reaches the user."""


class BadCallError(Exception):
    """The plain call fails in a trial, so no plan is made. It never reaches the user."""


class CompilerError(UnfitPlanError):
    """There is no C++ compiler, or it failed."""


_MAX_REMEMBERED_WARNINGS = 4096
_NOT_THE_USERS = ("autolayout", "torch", "contextlib", "functools")
_warned: set[Hashable] = set()


def warn_once(topic: Hashable, message: str) -> None:
    """Warn, unless this process has already warned about `topic`."""
    if topic in _warned or len(_warned) >= _MAX_REMEMBERED_WARNINGS:
        return
    _warned.add(topic)
    warnings.warn(message, AutolayoutWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """The `stacklevel`, as seen from the calling function, of the user's own line."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), 1):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS:
            return level
    return 1


def one_of(what: str, value: object, valid: Collection[str]) -> str:
    """Return `value` if it is valid, else raise an error that lists the valid ones."""
    if not isinstance(value, str) or value not in valid:
        raise ValueError(f"unknown {what} {value!r}; valid: {', '.join(map(repr, valid))}")
    return value


def summary(error: BaseException) -> str:
    """One short line about an exception, for the reason of a rejection."""
    lines = str(error).strip().splitlines()
    text = lines[0][:200] if lines else ""
    return text if isinstance(error, UnfitPlanError) else f"{type(error).__name__}: {text}"


def printable(text: object) -> str:
    """Text from a file, made harmless to a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
