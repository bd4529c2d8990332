"""Stand-ins for parts of Dynamo's tracer."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from autolayout.support.interrupts import finishing

T = TypeVar("T")
Place = tuple[Any, str, Any]  # An object, the name of an attribute, and a value for it.
_INHERITED = object()


def with_hooks(hooks: list[Place], work: Callable[[], T]) -> T:
    """Do `work` with these stand-ins in place."""
    originals = [(holder, name, _own_value(holder, name)) for holder, name, _ in hooks]

    def hooked() -> T:
        _assign(hooks)
        return work()

    return finishing(hooked, lambda: _assign(originals))


def _own_value(holder: Any, name: str) -> Any:
    """An attribute as it must be put back: a static method, and not its function."""
    value = getattr(holder, name)
    return vars(holder).get(name, _INHERITED) if isinstance(holder, type) else value


def _assign(places: list[Place]) -> None:
    for holder, name, value in places:
        if value is not _INHERITED:
            setattr(holder, name, value)
        elif name in vars(holder):
            delattr(holder, name)


def before(holder: Any, name: str, first: Callable[..., None]) -> Place:
    """A stand-in that calls `first` with a function's arguments, and then the function."""
    original = getattr(holder, name)

    def hook(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return original(*args, **kwargs)

    is_static = isinstance(inspect.getattr_static(holder, name), staticmethod)
    return holder, name, staticmethod(hook) if is_static else hook


def break_graph(reason: str, /, *_: Any, **__: Any) -> NoReturn:
    """End the graph before the present instruction, which Python then runs."""
    torch._dynamo.exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])
