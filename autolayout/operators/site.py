"""A row of the table, one exact call of it, and a strategy for such calls."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autolayout.engine.spec.argument_spec import Fields
from autolayout.operators.recipe import Recipe
from autolayout.program.operations import Kernel
from autolayout.support.lazy import lazy
from autolayout.support.strides import span
from autolayout.targets.lookup import target_for
from autolayout.targets.runner import Keep
from autolayout.targets.target import Target
from autolayout.torch_api.schemas import Parameter, overload, parameters_of

Values = dict[str, Any]  # The arguments of a call, by the names in the operator's schema.


class Made(NamedTuple):
    """A candidate. `run` takes the call's tensors, and may be used once `kernels` are loaded."""

    run: Callable[..., Any]
    peak_bytes: int = 0
    kept_bytes: int = 0
    kernels: frozenset[Kernel] = frozenset()
    is_closed: bool = False  # It calls no operator of the table.


@dataclass(frozen=True)
class Strategy:
    name: str
    propose: Callable[["Site"], Iterable[Recipe]]
    # Raises `UnsuitedError` unless the recipe gives the plain result, or the plain error.
    bind: Callable[["Site", Recipe], Made]
    # Completes a proposal by a search of its own, given trial tensors and the effort.
    search: Callable[["Site", Sequence[Tensor], str], Iterable[Recipe]] | None = None
    nests: bool = False  # It calls operators that have plans of their own.


@dataclass(frozen=True, eq=False)
class Operator:
    name: str  # In `torch.ops.aten`, such as "max.dim".
    is_long: Callable[..., bool]  # Of the positional arguments. It runs on every call.
    strategies: tuple[Strategy, ...]
    weights: tuple[str, ...] = ()  # Arguments of which a copy may be kept.
    written: tuple[str, ...] = ()
    noisy: tuple[str, ...] = ()  # Arguments that trials replace by noise.
    exact: tuple[str, ...] = ()  # Tensors whose sizes are in the spec as they are.
    sizes: tuple[str, ...] = ()  # Integers that are in the spec by their buckets.
    terms: Callable[["Site"], int] = lambda site: 1  # The length of its sums.
    # How much faster a kernel must be with a kept copy than the best one without.
    margin_of_copies: Callable[["Site"], float] = lambda site: 1.0
    # What else decides the strides of its results. It raises for a bad call.
    fields: Callable[[Values], Fields] = lambda values: ()

    @lazy
    def parameters(self) -> list[Parameter]:
        return parameters_of(overload(self.name))

    @lazy
    def weight_positions(self) -> list[int]:
        names = [x.name for x in self.parameters]
        return [names.index(name) for name in self.weights]

    def strategy(self, name: str) -> Strategy | None:
        return next((each for each in self.strategies if each.name == name), None)

    def values_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Values:
        return {
            x.name: args[at] if at < len(args) else kwargs.get(x.name, x.default)
            for at, x in enumerate(self.parameters)
        }


@dataclass(frozen=True, eq=False)
class Site:
    """One exact call, with meta tensors in place of its own."""

    operator: Operator
    values: Values
    device: torch.device
    steady: frozenset[str]  # The weights that may be copied.
    keep: Keep | None = None
    is_limited: bool = False  # No memory may be kept for later results.
    conjugates: frozenset[int] = frozenset()  # The positions of conjugate views among its tensors.

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    @lazy
    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.values)

    @lazy
    def target(self) -> Target:
        return target_for(self.device)

    def position(self, name: str) -> int:
        return list(self.tensors).index(name)

    def made(self, strategy: Strategy, recipe: Recipe) -> Made:
        """A conjugate view is copied first, with its strides, and that counts to the time."""
        made, views = strategy.bind(self, recipe), self.conjugates
        if not views:
            return made

        def run(*tensors: Tensor) -> Any:
            return made.run(*[_resolved(x) if at in views else x for at, x in enumerate(tensors)])

        nbytes = sum(
            span(x) * x.itemsize for at, x in enumerate(self.tensors.values()) if at in views
        )
        return made._replace(run=run, peak_bytes=made.peak_bytes + nbytes)

    def caller(self, **changes: Any) -> Callable[..., Any]:
        """Torch's operator as a function of the tensors, with some other arguments changed."""
        operator, values = overload(self.operator.name), self.values | changes
        count = sum(x.position is not None for x in self.operator.parameters)
        keywords = list(values)[count:]

        def call(*tensors: Tensor) -> Any:
            given = iter(tensors)
            args = list(with_tensors(values, lambda _: next(given)).values())
            return operator(*args[:count], **dict(zip(keywords, args[count:], strict=True)))

        return call


def _resolved(x: Tensor) -> Tensor:
    memory = x.conj().as_strided((span(x),), (1,))
    return memory.conj_physical().as_strided(x.shape, x.stride())


def tensors_of(values: Values) -> dict[str, Tensor]:
    """The tensors among arguments, with names such as `self` and `indices#1`."""
    found = {}
    for name, value in values.items():
        if isinstance(value, Tensor):
            found[name] = value
        elif isinstance(value, list):
            found |= {f"{name}#{at}": x for at, x in enumerate(value) if isinstance(x, Tensor)}
    return found


def with_tensors(values: Values, change: Callable[[Tensor], Any]) -> Values:
    return {name: _changed(value, change) for name, value in values.items()}


def _changed(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, list):
        return [_changed(item, change) for item in value]
    return change(value) if isinstance(value, Tensor) else value


def stand_in(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def larger_than(elements: int) -> Callable[..., bool]:
    """An `is_long` that looks at the first argument."""
    return lambda first, *_: first.numel() >= elements
