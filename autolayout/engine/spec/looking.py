"""Looking into a user's objects without running their code.

A subclass may override anything: e3nn's `Irreps` is a tuple whose entries raise for `len`, and a
lazy proxy loads on `isinstance`. So only `type` and the methods of built-in classes are used.
"""

from collections import OrderedDict, UserDict, deque
from collections.abc import Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from torch import nn

from autolayout.torch_api.modules import submodules_in

COLLECTIONS = (tuple, list, set, frozenset, deque)

_NAMESPACE, _BASES, _FLAGS = (vars(type)[name] for name in ("__dict__", "__mro__", "__flags__"))
_ON_HEAP, _IMMUTABLE = 1 << 9, 1 << 8  # Among a class's flags.


def namespace_of(kind: type) -> Any:
    """What a class itself defines."""
    return _NAMESPACE.__get__(kind)


def bases_of(kind: type) -> tuple[type, ...]:
    return _BASES.__get__(kind)


def is_mutable_class(kind: type) -> bool:
    return _FLAGS.__get__(kind) & (_ON_HEAP | _IMMUTABLE) == _ON_HEAP


def member_of(kind: type, name: str) -> Any:
    """What a class defines or inherits under a name, as it is stored, or None."""
    return next((x[name] for x in map(namespace_of, bases_of(kind)) if name in x), None)


def is_proxy(kind: type) -> bool:
    """Whether objects of a class may answer for attributes that they do not have."""
    hooks = member_of(kind, "__getattr__"), member_of(kind, "__getattribute__")
    poses = member_of(kind, "__class__") is not vars(object)["__class__"]
    return poses or hooks[0] is not None or type(hooks[1]) is FunctionType


def attributes_of(value: Any) -> dict[str, Any]:
    """The object's own `__dict__`, or an empty one."""
    for table in map(namespace_of, bases_of(type(value))):
        if type(getter := table.get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType):
            if type(getter) is GetSetDescriptorType and "__class__" in table:
                break  # A proxy written in C would load what it stands for.
            found = getter.__get__(value)
            return found if issubclass(type(found), dict) else {}
    return {}


def slots_of(value: Any) -> dict[str, Any]:
    """The descriptors of the `__slots__` of the object's classes, by name."""
    tables = [table for table in map(namespace_of, bases_of(type(value))) if "__slots__" in table]
    return {
        name: member
        for table in tables
        for name, member in table.items()
        if type(member) is MemberDescriptorType
    }


def slot_value(member: Any, value: Any) -> Any:
    """What a slot holds, or its descriptor if it is empty."""
    try:
        return member.__get__(value)
    except AttributeError:
        return member


def entries_of(collection: Any) -> list[Any]:
    """What one of `COLLECTIONS` holds."""
    base: Any = next(base for base in COLLECTIONS if issubclass(type(collection), base))
    return list(base.__iter__(collection))


def items_of(table: Any) -> list[tuple[Any, Any]]:
    """The keys and values of a `dict` or a `UserDict`."""
    kind = type(table)
    if issubclass(kind, dict):
        return list((OrderedDict if issubclass(kind, OrderedDict) else dict).items(table))
    return items_of(attributes_of(table).get("data", {})) if UserDict in bases_of(kind) else []


def modules_in(root: nn.Module) -> Iterator[nn.Module]:
    """As `nn.Module.modules`: each once, and each before its submodules."""
    waiting, seen = [root], set()
    while waiting:
        if id(module := waiting.pop()) not in seen and module is not None:
            seen.add(id(module))
            yield module
            children = submodules_in(attributes_of(module))
            # Torch keeps those of a scripted module in a wrapper of its own.
            waiting += reversed([child for _, child in children.items()])


def home_of(value: Any) -> str:
    """The name of the Python module that a value is, or that defines it or its class."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        name = attributes_of(value).get("__name__")
    elif issubclass(kind, type):
        name = vars(type)["__module__"].__get__(value)
    elif type(member := member_of(kind, "__module__")) in (
        GetSetDescriptorType,
        MemberDescriptorType,
    ):
        name = kind.__name__ if is_proxy(kind) else slot_value(member, value)
    else:
        name = attributes_of(value).get("__module__", member)
    return name if type(name) is str else ""
