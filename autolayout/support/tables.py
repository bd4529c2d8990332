"""Tables that stay small in a long-running process."""

import weakref
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

Value = TypeVar("Value")


class BoundedTable(dict[Any, Value]):
    """A dict that forgets its older half when full. Reading it costs what a dict costs."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def remember(self, key: Any, value: Value) -> Value:
        if len(self) >= self._capacity:
            for old in list(self)[: self._capacity // 2]:
                self.pop(old, None)
        self[key] = value
        return value


class BindingTable(BoundedTable[Value]):
    """Holds what was bound to plans, until `forget_bindings`."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        _binding_tables[id(self)] = self


_binding_tables: weakref.WeakValueDictionary[int, BindingTable[Any]] = weakref.WeakValueDictionary()


def forget_bindings() -> None:
    """Make the next call of every signature look for its plan again."""
    for reference in _binding_tables.valuerefs():
        if (table := reference()) is not None:
            table.clear()


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """As `itemgetter`, but it gives a sequence for one place or none too."""
    return itemgetter(*places) if len(places) > 1 else lambda items: [items[x] for x in places]
