"""Stand-ins for parts of Dynamo's tracer, as data."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch._dynamo import exc

Place = tuple[Any, str, Any]  # An object, the name of an attribute, and a value for it.


def own_value(holder: Any, name: str) -> Any:
    """An attribute as it must be put back: a static method, and not its function."""
    return vars(holder)[name] if isinstance(holder, type) else getattr(holder, name)


def before(holder: Any, name: str, first: Callable[..., None]) -> Place:
    """A stand-in that calls `first` with a function's arguments, and then the function."""
    original = getattr(holder, name)

    def hook(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return original(*args, **kwargs)

    is_static = isinstance(own_value(holder, name), staticmethod)
    return holder, name, staticmethod(hook) if is_static else hook


def break_graph(reason: str, /, *_: Any, **__: Any) -> NoReturn:
    """End the graph before the present instruction, which Python then runs."""
    exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])
