"""Looks up torch's private names, and turns off a feature for which one is missing."""

import ctypes
import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from autolayout.errors import UnfitPlanError, warn_once
from autolayout.support.interrupts import import_whole, own
from autolayout.support.lazy import lazy

_ABSENT = object()
_LARGE = ("torch._dynamo", "torch._inductor.compile_fx")

features: list["Feature"] = []
lacking: set[str] = set()  # The obstacles that this process has met.


def find(name: str, otherwise: Any = None) -> Any:
    """What a dotted name stands for, or `otherwise`. It imports the modules on the way.

    A part with brackets is called, with the text between them if there is any. A name that starts
    with `libtorch` is a symbol of torch's C interface.

    >>> find("torch.device(cpu).type"), find("torch._C._no_such_name", "absent")
    ('cpu', 'absent')
    """
    root, *parts = name.split(".")
    try:
        found: Any = torch if root == "torch" else ctypes.CDLL(torch._C.__file__)
        for part in parts:
            member, bracket, text = part.removesuffix(")").partition("(")
            found = _member(found, member)
            if bracket and (found := found(text) if text else found()) is None:
                return otherwise
    except own(Exception):  # One of torch's own modules may fail to import.
        return otherwise
    return found


def _member(holder: Any, name: str) -> Any:
    if isinstance(holder, ModuleType):
        if (path := f"{holder.__name__}.{name}") in _LARGE:
            import_whole(path)
        elif not hasattr(holder, name):
            importlib.import_module(path)
    return getattr(holder, name)


class Feature:
    """A part of the package that can be off, with the private names that it needs.

    Its entry asks for `obstacle` before anything has run. The code behind the entry then uses the
    names as usual. Only what runs while a module is imported must go through `find`.

    Args:
        loss: What the user is told when it is off.
        names: By the name of a module or class, its members as words.
        needs: The feature that it builds on.
    """

    def __init__(self, loss: str, names: Mapping[str, str], needs: "Feature | None" = None) -> None:
        paths = [f"{home}.{x}".split(".") for home, words in names.items() for x in words.split()]
        # A module comes before its members, so that the warning names what has really gone.
        self.names = dict.fromkeys(".".join(x[: at + 1]) for x in paths for at in range(1, len(x)))
        self.needs = needs
        self.is_on = False  # It was checked, and has all its names.
        self._loss = loss
        features.append(self)

    def obstacle(self) -> str | None:
        """Why it is off, if it is. The user is warned once for each missing name."""
        if self.is_on:
            return None
        if self.needs and (reason := self.needs.obstacle()):
            return reason
        if self._missing is None:
            self.is_on = True
            return None
        lacking.add(reason := self.without(self._missing))
        warn_once(("torch lacks", self._missing), reason)
        return reason

    def require(self) -> None:
        if reason := self.obstacle():
            raise UnfitPlanError(reason)

    def without(self, name: str) -> str:
        return f"this torch lacks {name}, so {self._loss}"

    @lazy
    def _missing(self) -> str | None:
        return next((name for name in self.names if find(name, _ABSENT) is _ABSENT), None)


def still_holds(obstacle: str) -> bool:
    """For the obstacle in a stored plan. It is only compared, since a stranger may have made it."""
    return any(obstacle in map(x.without, x.names) and x.obstacle() for x in features)
