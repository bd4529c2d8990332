"""The options of `dispatch`, checked once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from autolayout.errors import one_of
from autolayout.settings import LAYOUTS
from autolayout.spec.identity import short_name
from autolayout.units import MemoryLimit, parse_limit

STRATEGY_NAMES = ("native", "contiguous", "channels_last", "reordered", "compiled")

Function = Callable[..., Any]


@dataclass(frozen=True)
class Options:
    strategies: tuple[str | Function, ...] | None = None
    key: Function | None = None
    layout: str = "same"
    memory_limit: MemoryLimit | None = None

    @classmethod
    def parse(cls, strategies: Any, key: Any, layout: Any, memory_limit: Any) -> "Options":
        if key is not None and not callable(key):
            raise TypeError(f"key must be a callable over the call's arguments, not {key!r}")
        return cls(
            _parse_strategies(strategies),
            key,
            one_of("layout", layout, LAYOUTS),
            None if memory_limit is None else parse_limit(memory_limit),
        )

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
                found[f"{name}#{index}" if name in (*STRATEGY_NAMES, *found) else name] = entry
        return found


def _parse_strategies(strategies: Any) -> tuple[str | Function, ...] | None:
    if strategies is None:
        return None
    if isinstance(strategies, str) or callable(strategies):
        strategies = [strategies]
    if not isinstance(strategies, Iterable):
        raise TypeError(f"strategies must be a list of names and callables, not {strategies!r}")
    entries = list(strategies)
    if not entries:
        raise ValueError(f"strategies is empty; valid: {', '.join(map(repr, STRATEGY_NAMES))}")
    names = {one_of("strategy", entry, STRATEGY_NAMES) for entry in entries if not callable(entry)}
    return (*sorted(names), *filter(callable, entries))
