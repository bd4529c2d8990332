"""A call of a Python function as data: the function's name, and its first arguments.

>>> import operator
>>> doubling = named(operator.mul, 2)
>>> doubling
Call(name='_operator:mul', constants=(2,))
>>> doubling.bound()(21)
42
"""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autolayout.support.interrupts import suppress

_functions: dict[str, Callable[..., Any]] = {}  # By name: those that this process has named.


@dataclass(frozen=True, slots=True)
class Call:
    name: str  # As `pkgutil.resolve_name` takes it.
    constants: tuple[Any, ...] = ()

    def bound(self) -> Callable[..., Any]:
        """A function of the remaining arguments. A constant that is a call is bound too."""
        function = _functions.get(self.name) or pkgutil.resolve_name(self.name)
        constants = [x.bound() if type(x) is Call else x for x in self.constants]
        return functools.partial(function, *constants) if constants else function

    def __str__(self) -> str:
        return f"{self.name.partition(':')[2]}({', '.join(map(str, self.constants))})"


def named(function: Callable[..., Any], *constants: Any) -> Call:
    """A user's function that cannot be imported gets a name that only this process knows."""
    return Call(_name_of(function), constants)


@functools.lru_cache(maxsize=4096)
def _name_of(function: Any) -> str:
    home, own = getattr(function, "__module__", None), getattr(function, "__name__", None)
    nested = getattr(function, "__qualname__", own)
    paths = f"{home}:{own}", f"torch:Tensor.{own}", f"torch:ops.{function}", f"{home}:{nested}"
    name = next((x for x in paths if _resolved(x) is function), f"<local {id(function)}>:{own}")
    _functions[name] = function
    return name


def _resolved(name: str) -> Any:
    with suppress(ImportError, AttributeError, ValueError):
        return pkgutil.resolve_name(name)
