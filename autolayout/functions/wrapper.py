"""The function that `dispatch` returns."""

import functools
from types import FunctionType
from typing import Any

from torch.compiler import is_compiling

from autolayout.functions.dispatched import Dispatched
from autolayout.functions.options import Function, Options
from autolayout.functions.target import Target
from autolayout.spec.containers import map_tensors


class _Handle:
    """Marks a wrapper. Other decorators copy attributes, so it also says which wrapper."""

    def __init__(self, code: object = None, dispatched: Dispatched | None = None) -> None:
        self.code = code
        self.dispatched = dispatched

    def __call__(self) -> Function | None:
        """The function that TorchScript compiles in the wrapper's place."""
        return None if self.dispatched is None else self.dispatched.target.function

    def __reduce__(self) -> tuple[Any, ...]:
        """A `partial` that took over a wrapper's attributes must still pickle."""
        return _Handle, ()


def wrap(function: Function, options: Options, name: str | None = None) -> Function:
    dispatched = Dispatched(Target(function, options, name))
    call = dispatched.call
    contiguous = options.layout == "contiguous"

    def template(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            result = function(*args, **kwargs)
            return map_tensors(result, lambda t: t.contiguous()) if contiguous else result
        return call(args, kwargs)

    # Dynamo limits recompilations per code object, so wrappers must not share one.
    code = template.__code__.replace(co_name="dispatched")
    wrapper = FunctionType(code, globals(), "dispatched", None, template.__closure__)
    is_routine = hasattr(function, "__name__")
    functools.update_wrapper(wrapper, function, updated=())
    if not is_routine:
        wrapper.__name__ = wrapper.__qualname__ = dispatched.target.name
    attributes = getattr(function, "__dict__", {}) if isinstance(function, FunctionType) else {}
    # Dynamo's marks on a compiled function would let it skip this wrapper.
    vars(wrapper).update({k: v for k, v in attributes.items() if not k.startswith("_torchdynamo")})
    handle = _Handle(code, dispatched)
    vars(wrapper).update(__wrapped__=function, __prepare_scriptable__=handle, _autolayout=handle)
    return wrapper


def dispatched_behind(function: Any) -> Dispatched | None:
    """The state of a function that `wrap` returned, or None for anything else."""
    if not isinstance(function, FunctionType):
        return None
    handle = vars(function).get("_autolayout")
    return handle.dispatched if handle and handle.code is function.__code__ else None
