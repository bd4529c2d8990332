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
from dataclasses import dataclass, field
from typing import Any

from autolayout.support.interrupts import suppress

# A name keeps the first function that it was given for, even if a patch replaces that.
_functions: dict[str, Callable[..., Any]] = {}
_names: dict[int, str] = {}  # By the `id` of such a function.


@dataclass(frozen=True, slots=True)
class Call:
    name: str  # As `pkgutil.resolve_name` takes it.
    constants: tuple[Any, ...] = ()
    # Only for a user's function that has no importable name. Such a call cannot be saved.
    local: Callable[..., Any] | None = field(default=None, repr=False)

    def bound(self) -> Callable[..., Any]:
        """A function of the remaining arguments. A constant that is a call is bound too."""
        if (function := self.local or _functions.get(self.name)) is None:
            function = _functions.setdefault(self.name, pkgutil.resolve_name(self.name))
        constants = [x.bound() if type(x) is Call else x for x in self.constants]
        return functools.partial(function, *constants) if constants else function

    def __str__(self) -> str:
        return f"{self.name.partition(':')[2]}({', '.join(map(str, self.constants))})"


def named(function: Callable[..., Any], *constants: Any) -> Call:
    if name := _names.get(id(function)) or _name_of(function):
        return Call(name, constants)
    return Call(f"<local {id(function)}>:{getattr(function, '__name__', '')}", constants, function)


def _name_of(function: Any) -> str | None:
    home, own = getattr(function, "__module__", None), getattr(function, "__name__", None)
    nested = getattr(function, "__qualname__", own)
    for name in (
        f"{home}:{own}",
        f"torch:Tensor.{own}",
        f"torch:ops.{function}",
        f"{home}:{nested}",
    ):
        if _resolved(name) is function and _functions.setdefault(name, function) is function:
            return _names.setdefault(id(function), name)
    return None


def _resolved(name: str) -> Any:
    with suppress(ImportError, AttributeError, ValueError):
        return pkgutil.resolve_name(name)
