"""How another process can tell that an object is like one that a trace has read.

A description goes one level deep. Whatever the trace read inside the object has a check of its own.
"""

import enum
import functools
import logging
import re
import sys
from collections import OrderedDict
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch
import xxhash

from autolayout.engine.spec.looking import attributes_of, bases_of, entries_of, home_of, slots_of
from autolayout.torch_api.dynamo import is_registered_operator, unpatched

Address = tuple[str, ...]  # The name of a module, and then of attributes.

_PRINTED = (
    *(bool, int, float, complex, str, bytes, type(None), type(...), type(NotImplemented), range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
    *(torch.finfo, torch.iinfo),
)
_OF_CLASSES = (
    *(MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType),
    *(GetSetDescriptorType, MemberDescriptorType),
)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
    slice: ("start", "stop", "step"),
}
# The library `kernels` uses the `id` of such an object only as a key of a table within one call.
_KNOWN_BY_ID = ":_create_func_module.<locals>.Func"
_VAGUE = "\0"  # It marks an object of which only the class is told. No `repr` has it.


def described(value: Any) -> str:
    """
    >>> described((0.0, len, [1])) == described((0.0, len, [2])) != described((-0.0, len, [1]))
    True
    """
    kind = type(value := unpatched(value))
    if kind in _PRINTED or kind is re.Pattern:
        return repr(value) if kind is not re.Pattern else repr((value.pattern, value.flags))
    if kind is CodeType:
        return _code_digest(value)
    if kind is FunctionType:
        return f"{_name(value)} {_code_digest(value.__code__)}"
    if issubclass(kind, type):
        return f"class {_name(value)}"
    if issubclass(kind, ModuleType):
        return f"module {_home(value)}"
    if kind in _OF_CLASSES:
        return f"{value.__name__} of {described(value.__objclass__)}"
    if kind is BuiltinFunctionType:
        owner = value.__self__
        is_free = type(owner).__name__ in ("PyCapsule", "NoneType") or "pybind11" in _name(
            type(owner)
        )
        return f"{_name(value)} of {'' if is_free else described(owner)}"
    if kind in _WRAPPERS:
        return f"{kind.__name__}{described(tuple(getattr(value, x) for x in _WRAPPERS[kind]))}"
    if issubclass(kind, tuple | frozenset):
        parts = list(map(described, entries_of(value)))
        return f"{_name(kind)}({', '.join(parts if issubclass(kind, tuple) else sorted(parts))})"
    if issubclass(kind, enum.Enum):
        return f"{_name(kind)}.{value._name_} {described(value._value_)}"
    if issubclass(kind, logging.Logger):
        return f"{_name(kind)} {value.name}"
    if is_registered_operator(value):
        return f"{_name(kind)} {value}"
    if _name(kind).endswith(_KNOWN_BY_ID):
        return _name(kind)
    is_bare = all(x is object or x.__weakrefoffset__ for x in bases_of(kind))
    is_sentinel = is_bare and kind.__basicsize__ <= _Bare.__basicsize__ and not slots_of(value)
    return _name(kind) + _VAGUE * (not is_sentinel or bool(attributes_of(value)))


class _Bare:
    pass


def with_contents(value: Any) -> str:
    """For a list, a set or a dict that counts as a whole."""
    if type(value) in (list, set):
        fixed = tuple(value) if type(value) is list else frozenset(value)
        return f"{type(value).__name__} {described(fixed)}"
    if type(value) in (dict, OrderedDict):
        return f"{type(value).__name__} {described(tuple(value.items()))}"
    return described(value)


def is_exact(description: str) -> bool:
    """Whether any object with this description would do in the place of the one described."""
    return _VAGUE not in description


def digest(description: str) -> bytes:
    """Only this is saved, since a string may be a user's secret."""
    return xxhash.xxh3_128_digest(description.encode(errors="backslashreplace"))


def _home(value: Any) -> str:
    """A spawned worker imports the main script under another name."""
    return "__main__" if (home := home_of(value)) == "__mp_main__" else home


def _name(value: Any) -> str:
    is_class = issubclass(type(value), type)
    name = vars(type)["__qualname__"].__get__(value) if is_class else value.__qualname__
    return f"{_home(value)}:{name}"


@functools.lru_cache(maxsize=16384)
def _code_digest(code: CodeType) -> str:
    """Comments, line numbers and the file's name leave it alone."""
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    rest = ascii((arguments, names, described(code.co_consts))).encode()
    return xxhash.xxh3_128_hexdigest(code.co_code + getattr(code, "co_exceptiontable", b"") + rest)


def address_of(value: Any) -> Address | None:
    """Where another process finds it, if anywhere."""
    kind = type(value)
    if kind is dict:
        found: Address = (str(value.get("__name__")), "__dict__")
    elif issubclass(kind, ModuleType):
        found = (_home(value),)
    elif kind in (torch.dtype, torch.layout, torch.memory_format):
        found = tuple(str(value).split("."))
    elif issubclass(kind, enum.Enum):
        found = (*(address_of(kind) or ("",)), value._name_)
    elif issubclass(kind, type) or kind in (FunctionType, BuiltinFunctionType):
        home, _, name = _name(value).partition(":")
        found = (home, *name.removeprefix("_VariableFunctionsClass.").split("."))
    else:
        return None
    try:
        return found if at_address(found) is value else None
    except (LookupError, AttributeError):
        return None


def at_address(address: Address) -> Any:
    """It imports only a further part of a package that is there. Raises `LookupError`."""
    name, *members = address
    if name not in sys.modules and name.partition(".")[0] in sys.modules:
        try:
            __import__(name)
        except ImportError:
            raise LookupError(name) from None
    return functools.reduce(getattr, members, sys.modules[name])
