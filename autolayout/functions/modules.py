"""`dispatch` for an `nn.Module`: a twin of a subclass whose `forward` is dispatched.

The twin shares the original's `__dict__`. So the two cannot drift apart in their parameters,
hooks, attributes or training mode, and the original's class and `forward` stay as they were.
"""

import copy
import functools
import operator
import weakref
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

from autolayout.functions.options import Function, Options
from autolayout.functions.parts import equality, has_parts, methods_of, names_of_parts, view_of
from autolayout.functions.portable import picklable
from autolayout.functions.wrapper import dispatched_behind, wrap
from autolayout.torch_api.cover import cover_of


@dataclass(frozen=True)
class _Origin:
    base: type[nn.Module]
    options: Options
    is_part: bool = False  # Of a dispatched module, whose view shows it. Nobody has asked for it.


_originals: dict[int, weakref.ref[nn.Module]] = {}  # By the `id` of the dispatched twin.


def origin_of(module: nn.Module) -> _Origin | None:
    """How a module was dispatched, if it was."""
    return vars(type(module)).get("_autolayout_origin")


def dispatch_module(module: nn.Module, options: Options) -> nn.Module:
    module = _plain_twin(module)
    base: Any = type(module)
    if module.forward is vars(module).get("forward"):
        twin = _twin(module, _subclass(_Origin(base, options), _OwnForward(base, options)))
    else:
        twin = _twin(module, _shared_subclass(base, options))
    _remember(twin, module)
    return twin


def _may_reach_parts(options: Options) -> bool:
    """The other options are about the whole call."""
    return (
        options == Options(options.strategies)
        and options.allows("graph")
        and not options.implementations
    )


def with_forward(module: nn.Module, forward: Function) -> nn.Module:
    """A twin that runs the module's hooks around another `forward`."""
    plain = _plain_twin(module)
    return _twin(plain, _subclass(_Origin(type(plain), Options()), property(lambda _: forward)))


def _twin(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def _plain_twin(module: nn.Module) -> nn.Module:
    """The original of a dispatched module or, if that is gone, one like it.

    Copying and pickling must meet the same object each time, since a module may refer to itself.
    """
    origin = origin_of(module)
    if origin is None:
        return module
    plain = _originals[id(module)]() if id(module) in _originals else None
    if plain is None or type(plain) is not origin.base or vars(plain) is not vars(module):
        plain = _twin(module, origin.base)
        _remember(module, plain)
    return plain


def _remember(twin: nn.Module, plain: nn.Module) -> None:
    if id(twin) not in _originals:
        weakref.finalize(twin, _originals.pop, id(twin), None)
    _originals[id(twin)] = weakref.ref(plain)


@functools.lru_cache(maxsize=256)
def _shared_subclass(
    base: type[nn.Module], options: Options, is_part: bool = False
) -> type[nn.Module]:
    inner = dispatched_behind(base.forward)
    forward = base.forward if inner is None else inner.callee.function
    wrapper = wrap(forward, options, f"{base.__name__}.forward")
    dispatched = dispatched_behind(wrapper)
    assert dispatched is not None
    dispatched.is_part = is_part
    if _may_reach_parts(options):
        parts = dispatched.parts = _Parts(options)
        dispatched.callee.without_whole = functools.partial(parts.call, forward)
    return _subclass(_Origin(base, options, is_part), wrapper)


@dataclass(frozen=True)
class _Parts:
    """The `Twins` of `functions.parts`, and the `Parts` of a `forward` that is left alone."""

    options: Options

    def of(self, part: nn.Module) -> nn.Module | None:
        base: Any = type(part)
        if origin_of(part) or dispatched_behind(base.forward):
            return None
        _remember(twin := _twin(part, _shared_subclass(base, self.options, True)), part)
        return twin

    def fits(self, twin: Any, part: nn.Module) -> bool:
        is_alike = vars(twin) is vars(part) and twin._autolayout_origin.base is type(part)
        has_forward = type(twin).forward.__wrapped__ is type(part).forward
        return is_alike and has_forward and "forward" not in vars(part)

    def plain(self, module: nn.Module) -> nn.Module:
        return _plain_twin(module) if (origin := origin_of(module)) and origin.is_part else module

    def steps_of(self, module: nn.Module) -> int:
        dispatched = dispatched_behind(type(module).forward)
        return sum(x.steps() for x in [*dispatched.callee.captures.values()]) if dispatched else 0

    def covered(self, method: Function) -> Function:
        from autolayout.operators.interception import covered

        is_allowed = self.options.allows("operators")
        return covered(method, cover_of(True, False)) if is_allowed else method

    def has_any(self, module: Any) -> bool:
        return issubclass(type(module), nn.Module) and bool(origin_of(module)) and has_parts(module)

    def view_of(self, module: nn.Module) -> nn.Module:
        return view_of(module, self)

    def call(self, forward: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_served = origin_of(module) and not torch.is_grad_enabled()
        return forward(self.view_of(module) if is_served else module, *args, **kwargs)

    names_in = staticmethod(names_of_parts)


def _instance_forward(inner: Function, options: Options, name: str) -> Function:
    # The qualified name of this function is in the keys of stored plans.
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return inner(*args, **kwargs)

    return wrap(forward, options, name)


class BoundForward:
    """The dispatched form of a `forward` that is a module's own attribute."""

    __slots__ = ("__dict__", "__weakref__", "module", "wrapper")  # `wraps` copies the `__dict__`.

    def __init__(self, module: nn.Module, inner: Function, wrapper: Function) -> None:
        self.module = module
        self.wrapper = wrapper
        self.__wrapped__ = inner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Once it is replaced, the module's spec and plans are those of its successor.
        if self.module.__dict__.get("forward") is not self.__wrapped__:
            return self.__wrapped__(*args, **kwargs)
        return self.wrapper(self.module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name, "forward")

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)


class _OwnForward:
    """For a module whose `forward` is its own attribute, which would hide a method."""

    def __init__(self, base: Any, options: Options) -> None:
        self._base = base
        self._options = options
        self._last: tuple[Function, Function] | None = None

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        inner = None if module is None else module.__dict__.get("forward")
        if module is None or inner is None:
            method = _shared_subclass(self._base, self._options).forward
            return method if module is None else MethodType(method, module)
        last = self._last
        if last is None or last[0] is not inner:
            name = f"{self._base.__name__}.forward"
            last = self._last = inner, _instance_forward(inner, self._options, name)
        return BoundForward(module, *last)

    def __set__(self, module: nn.Module, forward: Function) -> None:
        restored = isinstance(forward, BoundForward) and vars(forward.module) is vars(module)
        vars(module)["forward"] = forward.__wrapped__ if restored else forward  # type: ignore[attr-defined]

    def __delete__(self, module: nn.Module) -> None:
        if vars(module).pop("forward", None) is None:
            raise AttributeError("forward")


def _subclass(origin: _Origin, forward: Any) -> type[nn.Module]:
    base = origin.base
    methods = methods_of(base, _Parts(origin.options)) if _may_reach_parts(origin.options) else {}
    # Libraries such as transformers look things up by the name of a model's class.
    namespace = {
        **methods,
        **(equality(_plain_twin) if origin.is_part else {}),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__setattr__": _setattr,
        "__reduce_ex__": _reduce,
        "__copy__": _copy,
        "__deepcopy__": _deepcopy,
        "__prepare_scriptable__": _plain_twin,
        "_autolayout_origin": origin,
        "forward": forward,
    }
    metaclass: Any = type(base)
    return metaclass(base.__name__, (base,), namespace)


def _setattr(self: Any, name: str, value: Any) -> None:
    origin = self._autolayout_origin
    # A lazy module changes its class in its first call.
    if name == "__class__" and not hasattr(value, "_autolayout_origin"):
        value = _shared_subclass(value, origin.options)
    origin.base.__setattr__(self, name, value)


def _reduce(self: nn.Module, protocol: int) -> Any:
    if (origin := origin_of(self)) is None:
        return object.__reduce_ex__(self, protocol)
    if origin.is_part:
        return operator.getitem, ([_plain_twin(self)], 0)
    return dispatch_module, (_plain_twin(self), picklable(origin.options))


def _copy(self: nn.Module) -> nn.Module:
    if (origin := origin_of(self)) is None:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
    plain = copy.copy(_plain_twin(self))
    return plain if origin.is_part else dispatch_module(plain, origin.options)


def _deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
    origin = origin_of(self)
    if origin is None:  # A library gave it a subclass of ours, as `parametrize` does.
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin
    plain = copy.deepcopy(_plain_twin(self), memo)
    if origin.is_part:
        return plain
    # A module that refers to itself has been copied on the way.
    return memo[id(self)] if id(self) in memo else dispatch_module(plain, origin.options)
