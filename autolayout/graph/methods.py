"""Notices that a method of a module's class was replaced, which Dynamo's guards miss."""

import itertools
from collections.abc import Iterable
from operator import is_
from typing import Any

_WRAPPED_BY_DYNAMO = ("__init__", "__setstate__")


class Methods:
    def __init__(self) -> None:
        self._state: tuple[list[Any], list[Any], list[Any]] = [], [], []
        self._classes: dict[type, None] = {}

    def watch(self, classes: Iterable[type]) -> bool:
        """Add these classes. Returns whether a method of the earlier ones has changed."""
        has_changed = self.have_changed()
        self._classes = self._classes | dict.fromkeys(x for each in classes for x in each.__mro__)
        self._note()
        return has_changed

    def have_changed(self) -> bool:
        """Since the last look. Dynamo sees to the other attributes."""
        views, values, methods = self._state
        if all(map(is_, itertools.chain.from_iterable(views), values)):
            return False
        self._note()
        now = self._state[2]
        return len(now) != len(methods) or not all(map(is_, now, methods))

    def _note(self) -> None:
        tables = [vars(each) for each in self._classes]
        views = [*(table.values() for table in tables), [self]]  # The last ends them.
        methods = [
            value
            for table in tables
            for name, value in table.items()
            if hasattr(type(value), "__get__") and name not in _WRAPPED_BY_DYNAMO
        ]
        self._state = views, list(itertools.chain.from_iterable(views)), methods
