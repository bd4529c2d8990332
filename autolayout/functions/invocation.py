"""The arguments of one call."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autolayout.engine.spec.containers import distinct_tensors, leaves, swap_tensors
from autolayout.functions.options import Function
from autolayout.support.lazy import lazy


@dataclass(frozen=True)
class Invocation:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def apply(self, function: Function) -> Any:
        return function(*self.args, **self.kwargs)

    @lazy
    def made(self) -> list[Any]:
        """Its result, if tuning had to make the real call. It must then not be made again."""
        return []

    @lazy
    def tensors(self) -> list[Tensor]:
        """Each tensor among the arguments, once."""
        return distinct_tensors((*self.args, *self.kwargs.values()))

    @property
    def others(self) -> list[Any]:
        """All inside the arguments that is neither a tensor nor a container."""
        return [x for x in leaves((self.args, self.kwargs)) if not issubclass(type(x), Tensor)]

    def swapped(self, replacements: dict[int, Tensor]) -> "Invocation":
        """The same call with each tensor whose `id` is a key replaced."""
        if not replacements:
            return self
        return Invocation(
            tuple([swap_tensors(value, replacements) for value in self.args]),
            {name: swap_tensors(value, replacements) for name, value in self.kwargs.items()},
        )
