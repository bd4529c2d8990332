"""The options of `dispatch`, checked once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autolayout.engine.spec.identity import short_name
from autolayout.units import MemoryLimit

# A callable of such a name is known by its position too. Stored keys have that, so the list is
# closed: a later strategy yields its name to the user's callable.
_TAKEN_NAMES = ("native", "contiguous", "channels_last", "reordered", "compiled")

Function = Callable[..., Any]


@dataclass(frozen=True)
class Options:
    strategies: tuple[str | Function, ...] | None = None
    key: Function | None = None
    layout: str = "same"
    memory_limit: MemoryLimit | None = None

    def names(self, strategy: str) -> bool:
        """Whether the user listed a strategy."""
        return self.strategies is not None and strategy in self.strategies

    def allows(self, strategy: str) -> bool:
        return self.strategies is None or strategy in self.strategies

    @property
    def contiguous_only(self) -> bool:
        return self.strategies == ("contiguous",)

    @property
    def implementations(self) -> dict[str, Function]:
        """The user's own implementations, each under a name that no other strategy has."""
        found: dict[str, Function] = {}
        for index, entry in enumerate(self.strategies or ()):
            if callable(entry):
                name = short_name(entry).rpartition(".")[2]
                found[f"{name}#{index}" if name in (*_TAKEN_NAMES, *found) else name] = entry
        return found
