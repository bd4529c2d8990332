"""Calls of torch within a graph, alone and as formulas of several. They become `Call`s."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from autolayout.graph.sizes import Open, Sizes
from autolayout.program.call import Call, named
from autolayout.support.lazy import lazy


@dataclass(frozen=True)
class Place:
    """In a call's arguments: the tensor at this position."""

    at: int


@dataclass(frozen=True)
class Item:
    """Likewise: the number that the tensor at this position holds."""

    at: int


@dataclass(frozen=True)
class Template:
    """A call of torch, with places for its tensors."""

    target: Any  # A function, a `Call`, or the name of a method.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    item: int | None = None  # Only this element of its result counts.
    autocast: torch.dtype | None = None  # A program runs without, so each call turns it on.

    def call(self, sizes: Sizes | None = None) -> Call:
        """It takes the tensors."""
        given = self.args, self.kwargs
        if sizes is not None and not self.is_fixed:
            given = map_aggregate(given, sizes.value)
        if self._places is None:
            call = named(_apply, call_of(self.target), given, self.item)
        else:
            call = named(_apply_by_position, call_of(self.target), *given, self._places)
        return named(_with_autocast, self.autocast, call) if self.autocast else call

    @lazy
    def is_fixed(self) -> bool:
        return Open not in self._kinds()

    @lazy
    def _places(self) -> tuple[tuple[int, int], ...] | None:
        """The position and the number of each tensor, if each is an argument by position."""
        places = tuple([(at, x.at) for at, x in enumerate(self.args) if type(x) is Place])
        is_simple = self.item is None and Item not in self._kinds()
        return places if is_simple and len(places) == self._kinds().count(Place) else None

    def _kinds(self) -> list[type]:
        kinds: list[type] = []
        map_aggregate((self.args, self.kwargs), lambda x: kinds.append(type(x)))
        return kinds


def call_of(target: Any) -> Call:
    if type(target) is Call:
        return target
    return named(_method, target) if type(target) is str else named(target)


def _method(name: str, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _with_autocast(dtype: torch.dtype, function: Callable[..., Any], *tensors: Any) -> Any:
    with torch.autocast("cpu", dtype):
        return function(*tensors)


def _apply_by_position(
    function: Callable[..., Any], args: Any, kwargs: Any, places: Any, *tensors: Any
) -> Any:
    args = list(args)
    for position, number in places:
        args[position] = tensors[number]
    return function(*args, **kwargs)


def _apply(function: Callable[..., Any], given: Any, item: int | None, *tensors: Any) -> Any:
    def filled(x: Any) -> Any:
        return tensors[x.at] if type(x) is Place else tensors[x.at].item() if type(x) is Item else x

    args, kwargs = map_aggregate(given, filled)
    result = function(*args, **kwargs)
    return result if item is None else result[item]


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """A weight, or a function of other formulas. Several may share a part, at any depth."""

    function: Any  # A `Call`, or None for a weight.
    parts: tuple["Formula | None", ...]

    def steps(self) -> list[Any]:
        """All that it is made of, each once and after its own parts. It is the last itself."""
        done: dict[Formula, None] = {}
        waiting = [(self, False)]
        while waiting:
            step, is_ready = waiting.pop()
            if is_ready:
                done[step] = None
            elif step not in done:
                waiting += [(step, True), *[(part, False) for part in step.parts if part]]
        return list(done)

    def flattened(self, weights: Sequence["Formula"], call: Callable[[Any], Call]) -> Call:
        """As a function of these weights. `call` makes a `Call` of each step's function."""
        steps = [step for step in self.steps() if step.function]
        numbers: dict[Any, int] = {step: at for at, step in enumerate([None, *weights, *steps])}
        return named(_evaluate, [(call(x.function), [numbers[y] for y in x.parts]) for x in steps])


def _evaluate(steps: list[tuple[Call, list[int]]], *weights: Tensor) -> Tensor:
    """Values are numbered: None, the weights, the steps. Each is dropped after its last reader."""
    values: list[Any] = [None, *weights]
    last_reader = {part: at for at, (_, parts) in enumerate(steps) for part in parts}
    for at, (call, parts) in enumerate(steps):
        values.append(call.bound()(*[values[part] for part in parts]))
        for part in parts:
            if last_reader[part] == at:
                values[part] = None
    return values[-1]


@dataclass(frozen=True, eq=False, repr=False)
class Literal(Formula):
    """It follows from sizes alone, as positions and masks do. Its functions are templates."""

    depth: int

    @lazy
    def is_fixed(self) -> bool:
        return all(step.function.is_fixed for step in self.steps())
