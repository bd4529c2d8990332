"""Reaches the model inside a module that cannot be tuned as a whole.

A module's `forward` may write to its arguments, or a method such as `predict` may pass `forward`
by. Such code gets a *view* as its `self`: one more twin with the same `__dict__`, through which the
large submodules look dispatched. The model itself is not changed, and other threads see no view.
"""

import functools
import sys
from collections.abc import Callable, Iterator, MutableMapping
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from autolayout.functions.wrapper import is_inside_dispatch
from autolayout.torch_api.modules import SUBMODULES, submodules_in

Dispatch = Callable[[nn.Module], nn.Module]

_LEAST_SHARE = 0.2  # Of a module's weights. A smaller part is left to the tuned operators.

# By a dispatched module and a name: a submodule's attributes, and its twin if it is large.
_parts: Any = WeakIdKeyDictionary()


def view_of(module: nn.Module, dispatch_part: Dispatch) -> nn.Module:
    """For a module that is dispatched."""
    if isinstance(module, _View):
        return module
    kind: Any = type(module)
    view = object.__new__(_view_class(kind))
    object.__setattr__(view, "__dict__", vars(module))
    object.__setattr__(view, "_autolayout_behind", (module, dispatch_part))
    return view


def methods_of(base: type[nn.Module], dispatch_part: Dispatch, plain: Dispatch) -> dict[str, Any]:
    """Stand-ins for a class's own public methods, which run on a view. `plain` undoes a part."""
    members = {name: x for each in reversed(base.__mro__) for name, x in vars(each).items()}
    return {
        name: _on_view(member, dispatch_part, plain)
        for name, member in members.items()
        if type(member) is FunctionType and name[0] != "_" and not hasattr(nn.Module, name)
        if not (member.__module__ or "").startswith("torch.")
    }


def _on_view(method: FunctionType, dispatch_part: Dispatch, plain: Dispatch) -> Any:
    @functools.wraps(method)
    def reaching(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or isinstance(self, _View) or is_inside_dispatch(sys._getframe()):
            return method(self, *args, **kwargs)
        result = method(view_of(self, dispatch_part), *args, **kwargs)
        return plain(_behind(result)) if issubclass(type(result), nn.Module) else result

    return reaching


def names_of_parts(module: nn.Module) -> list[str]:
    """The submodules that a view of it has dispatched."""
    return [name for name, (_, twin) in _parts.get(module, {}).items() if twin is not None]


class _View:
    __slots__ = ()


def _behind(value: Any) -> Any:
    return value._autolayout_behind[0] if issubclass(type(value), _View) else value


@functools.lru_cache(maxsize=256)
def _view_class(kind: Any) -> Any:
    def of_module(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: getattr(_behind(self), name)(*args, **kwargs)

    def get_attribute(self: Any, name: str) -> Any:
        value = kind.__getattr__(self, name)
        is_submodule = submodules_in(vars(self)).get(name) is value
        return _part(self, name, value) if is_submodule else value

    def set_attribute(self: Any, name: str, value: Any) -> None:
        is_own = name == SUBMODULES and type(value) is _Submodules
        setattr(_behind(self), name, value.table if is_own else _submodule_for(self, value))

    namespace = {
        **{name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")},
        **{name: of_module(name) for name in ("__reduce_ex__", "__copy__", "__deepcopy__")},
        "__slots__": ("_autolayout_behind",),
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
        return _part(self._view, name, self.table[name])

    def __setitem__(self, name: str, value: Any) -> None:
        self.table[name] = _submodule_for(self._view, value)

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


def _submodule_for(view: Any, value: Any) -> Any:
    """What the model must hold, if it is given one of its own parts as a view shows it."""
    value, table = _behind(value), submodules_in(vars(view))
    known = _parts.get(_behind(view), {}).items()
    return next(
        (table[x] for x, (_, twin) in known if twin is value is not None and x in table), value
    )


def _part(view: Any, name: str, child: Any) -> Any:
    """With gradients, tuning a part would gain little more than its operators do."""
    if child is None or torch.is_grad_enabled():
        return child
    module, dispatch_part = view._autolayout_behind
    if (known := _parts.get(module)) is None:
        known = _parts.setdefault(module, {})
    attributes, twin = known.get(name, (None, None))
    if attributes is not vars(child) or not (twin is None or isinstance(twin, type(child))):
        twin = dispatch_part(child) if _is_large(child, module) else None
        known[name] = vars(child), twin
        for gone in known.keys() - submodules_in(vars(module)).keys():
            known.pop(gone, None)
    if twin is None:
        return child
    is_container = type(child).forward is nn.Module.forward
    return view_of(twin, dispatch_part) if is_container else twin


def has_parts(module: nn.Module) -> bool:
    return any(_is_large(child, module) for child in module.children())


def _is_large(child: nn.Module, parent: nn.Module) -> bool:
    """A single layer has nothing to fuse. Torch compiles a scripted module itself."""
    has_layers = isinstance(child, nn.RNNBase) or next(child.children(), None) is not None
    if not has_layers or isinstance(child, torch.jit.ScriptModule):
        return False
    return _weights(child) > _LEAST_SHARE * _weights(parent)


def _weights(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters() if not nn.parameter.is_lazy(x))
