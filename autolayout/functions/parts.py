"""Reaches the model inside a module that cannot be tuned as a whole.

A module's `forward` may write to its arguments, or a method such as `predict` may pass `forward`
by. Such code gets a *view* as its `self`: one more twin with the same `__dict__`, through which the
large submodules look dispatched. The model itself is not changed, and other threads see no view.
A view, and the twin of a part, are equal to what they stand for.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from types import FunctionType
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from autolayout.functions.wrapper import is_inside_dispatch
from autolayout.torch_api.modules import HOOK_TABLES, SUBMODULES, submodules_in

_LEAST_SHARE = 0.1  # Of a module's weights. A smaller part is left to the tuned operators.
_FEW_STEPS = 4

# By a dispatched module and the `id` of a submodule: a weak reference to that, and any twin.
_parts: Any = WeakIdKeyDictionary()


class Twins(Protocol):
    def of(self, part: nn.Module) -> nn.Module | None:
        """Its dispatched twin, if it may have one."""

    def fits(self, twin: nn.Module, part: nn.Module) -> bool:
        """Whether it still stands for that part."""

    def plain(self, module: nn.Module) -> nn.Module:
        """The part, if this is the twin of one."""

    def steps_of(self, module: nn.Module) -> int:
        """How many steps the `forward` of its class has made as graphs."""

    def covered(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """With its own operators tuned, if the options allow that."""


def view_of(module: nn.Module, twins: Twins) -> nn.Module:
    """For a module that is dispatched."""
    if isinstance(module, _View):
        return module
    kind: Any = type(module)
    view = object.__new__(_view_class(kind))
    object.__setattr__(view, "__dict__", vars(module))
    object.__setattr__(view, "_autolayout_behind", (module, twins))
    return view


def methods_of(base: type[nn.Module], twins: Twins) -> dict[str, Any]:
    """Stand-ins for a class's own public methods, which run on a view."""
    members = {name: x for each in reversed(base.__mro__) for name, x in vars(each).items()}
    return {
        name: _on_view(base, name, member, twins)
        for name, member in members.items()
        if type(member) is FunctionType and name[0] != "_" and not hasattr(nn.Module, name)
        if not (member.__module__ or "").startswith("torch.")
    }


def _on_view(base: Any, name: str, method: FunctionType, twins: Twins) -> Any:
    """Once it has made several steps in a call, the operators between those are tuned too.

    A cache that it leaves behind has the plain strides.
    """
    run: Callable[..., Any] = method

    @functools.wraps(method)
    def reaching(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal run
        if getattr(base, name) is not method:  # It has been patched since.
            member = inspect.getattr_static(base, name)
            is_bound = hasattr(type(member), "__get__")
            return (member.__get__(self, base) if is_bound else member)(*args, **kwargs)
        if is_compiling() or isinstance(self, _View) or is_inside_dispatch(sys._getframe()):
            return method(self, *args, **kwargs)
        steps = twins.steps_of(self)
        result = run(view_of(self, twins), *args, **kwargs)
        if (steps := twins.steps_of(self) - steps) > _FEW_STEPS and run is method:
            run = twins.covered(method)
        if steps > 1:
            from autolayout.graph.growth import drop_last_room

            drop_last_room()
        # Only a view hands out the twin of a part, so such a caller may get further twins.
        return _original(result, twins) if twins.plain(self) is self else _behind(result)

    return reaching


def names_of_parts(module: nn.Module) -> list[str]:
    """The submodules that a view of it has dispatched."""
    known = _parts.get(module, {})
    children = submodules_in(vars(module)).items()
    return [name for name, x in children if known.get(id(x), (None, None))[1] is not None]


def equality(stands_for: Callable[[Any], Any]) -> dict[str, Any]:
    """The members of a class whose objects are equal to another, and hash as that."""
    return {
        "__hash__": lambda self: hash(stands_for(self)),
        "__eq__": lambda self, other: stands_for(self) == other,
    }


class _View:
    __slots__ = ()


def _behind(value: Any) -> Any:
    return value._autolayout_behind[0] if issubclass(type(value), _View) else value


def _original(value: Any, twins: Twins) -> Any:
    """What the plain module would have in the place of a value, or of the entries of a tuple."""
    if type(value) is tuple and any(issubclass(type(x), nn.Module) for x in value):
        return tuple([_original(x, twins) for x in value])
    return twins.plain(_behind(value)) if issubclass(type(value), nn.Module) else value


@functools.lru_cache(maxsize=256)
def _view_class(kind: Any) -> Any:
    def of_module(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: getattr(_behind(self), name)(*args, **kwargs)

    def get_attribute(self: Any, name: str) -> Any:
        value = kind.__getattr__(self, name)
        return _part(self, value) if submodules_in(vars(self)).get(name) is value else value

    def set_attribute(self: Any, name: str, value: Any) -> None:
        module, twins = self._autolayout_behind
        is_own = name == SUBMODULES and type(value) is _Submodules
        setattr(module, name, value.table if is_own else _original(value, twins))

    namespace = {
        **{name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")},
        **{name: of_module(name) for name in ("__reduce_ex__", "__copy__", "__deepcopy__")},
        **equality(_behind),
        "__slots__": ("_autolayout_behind",),
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),  # As a slice makes one.
        "__getattr__": get_attribute,
        "__setattr__": set_attribute,
        "forward": property(lambda self: _behind(self).forward),
        SUBMODULES: property(_Submodules),
    }
    return type(kind)(kind.__name__, (kind, _View), namespace)


class _Submodules(MutableMapping[str, Any]):
    """A view's table of them."""

    def __init__(self, view: Any) -> None:
        self._view, self.table = view, submodules_in(vars(view))

    def __getitem__(self, name: str) -> Any:
        return _part(self._view, self.table[name])

    def __setitem__(self, name: str, value: Any) -> None:
        self.table[name] = _original(value, self._view._autolayout_behind[1])

    def __delitem__(self, name: str) -> None:
        del self.table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.table)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.table)

    def __len__(self) -> int:
        return len(self.table)

    def copy(self) -> dict[str, Any]:
        return self.table.copy()


def _part(view: Any, child: Any) -> Any:
    """With gradients, tuning a part would gain little. A hook must be given the module itself."""
    if child is None or torch.is_grad_enabled():
        return child
    (module, twins), address = view._autolayout_behind, id(child)
    if (known := _parts.get(module)) is None:
        known = _parts.setdefault(module, {})
    if any(map(vars(child).get, HOOK_TABLES)):
        known.pop(address, None)  # The hook may hold the module, which could then never go.
        return child
    if address not in known:
        # A twin keeps the part's weights, so it must go when the part does.
        ending = weakref.ref(child, functools.partial(_forget, weakref.ref(module), address))
        known[address] = ending, twins.of(child) if _is_large(child, module) else None
    _, twin = known.get(address, (None, None))
    return twin if twin is not None and twins.fits(twin, child) else child


def _forget(reference: Callable[[], Any], address: int, _: Any) -> None:
    if (module := reference()) is not None:
        _parts.get(module, {}).pop(address, None)


def has_parts(module: nn.Module) -> bool:
    return any(_is_large(child, module) for child in module.children())


def _is_large(child: nn.Module, parent: nn.Module) -> bool:
    """A single layer has nothing to fuse, and a list is not called. Torch compiles a script."""
    has_layers = isinstance(child, nn.RNNBase) or next(child.children(), None) is not None
    is_list = type(child).forward is nn.Module.forward
    if not has_layers or is_list or isinstance(child, torch.jit.ScriptModule):
        return False
    return _weights(child) > _LEAST_SHARE * _weights(parent)


def _weights(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters() if not nn.parameter.is_lazy(x))
