"""How a function is known from one run to the next. No path and no address go in."""

import enum
import functools
import hashlib
import os
import re
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from autolayout.engine.spec.looking import attributes_of, entries_of, home_of, is_proxy
from autolayout.engine.spec.reach import Reach, is_trusted, reach_of
from autolayout.support.interrupts import suppress

_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
CONSTANTS = (enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format)


class FunctionLike:
    """The base of objects that stand for a Python function, and have its `__code__`."""


_SWITCHES = bool, str, FunctionType, FunctionLike


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _name(function: Any, attribute: str) -> Any:
    """An object that answers for any attribute, as a lazy proxy does, is not asked."""
    kind = type(function)
    if not is_proxy(kind) or (is_trusted(kind) and home_of(kind) != "builtins"):
        return getattr(function, attribute, None)
    return attributes_of(function).get(attribute)


def short_name(function: Any) -> str:
    """The name that people know a callable by."""
    while issubclass(type(function), functools.partial):
        function = function.func
    name = _name(function, "__qualname__") or _name(function, "__name__")
    name = name if type(name) is str else type(function).__qualname__
    return name.removeprefix("_VariableFunctionsClass.")


def qualified_name(function: Any) -> str:
    while issubclass(type(function), functools.partial):
        function = function.func
    module = _name(function, "__module__") or home_of(type(function))
    # A spawned worker imports the main script under another name.
    return f"{'__main__' if module == '__mp_main__' else module}.{short_name(function)}"


@functools.lru_cache(maxsize=4096)
def code_hash(code: CodeType) -> str:
    """A hash of what the code does, which comments, line numbers and file names leave alone."""
    constants = [_constant(value) for value in code.co_consts]
    return digest((code.co_code, code.co_names, code.co_varnames, constants))


def _constant(value: Any) -> str:
    if isinstance(value, CodeType):
        return code_hash(value)
    # The order of a set depends on the process's hash seed.
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def source_hash(reach: Reach) -> str:
    """A hash of the code in reach, and of the scalars that it closes over or names."""
    parts: list[object] = [code_hash(function.__code__) for function in reach.functions]
    parts += [qualified_name(function) for function in reach.foreign]
    for binding in reach.bindings:
        value = binding.get()
        # Global floats are mostly rates and times, and a library's globals are mostly lazy flags.
        if binding.kind == "global" and (binding.in_library or type(value) in (float, np.float64)):
            continue
        if (text := _scalar(value)) is not None:
            parts.append((binding.name, text))
    return digest(parts)


def _scalar(value: Any) -> str | None:
    kind = type(value)
    if kind is str:
        return None if os.sep in value else value
    if value is None or kind in (bool, int, float, complex) or issubclass(kind, CONSTANTS):
        return repr(value)
    if issubclass(kind, tuple) and len(items := entries_of(value)) <= 64:
        return repr([_scalar(item) for item in items])
    return None


def structure_hash(root: nn.Module) -> str:
    """A hash of a module's tree: classes, their code, their settings and parameter shapes."""
    parts: list[object] = [source_hash(reach_of(root))]
    for name, module in root.named_modules():
        shapes = [
            None if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
            for parameter in module.parameters(recurse=False)
        ]
        switches = sorted(
            (key, text)
            for key, value in vars(module).items()
            if key != "training" and key[0] != "_" and issubclass(type(value), _SWITCHES)
            if (text := short_name(value) if callable(value) else _scalar(value)) is not None
        )
        settings = ""
        with suppress(Exception):  # Stored keys hold it, though a plain call would not ask for it.
            settings = _ADDRESS.sub("", module.extra_repr())
        parts.append((name, type(module).__qualname__, settings, shapes, switches))
    return digest(parts)
