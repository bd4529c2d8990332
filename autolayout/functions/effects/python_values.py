"""The Python values that a call can read. A compilation holds them as constants."""

import enum
import functools
import numbers
import os
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from autolayout.engine.spec.containers import children, is_container
from autolayout.engine.spec.identity import digest
from autolayout.engine.spec.looking import (
    attributes_of,
    bases_of,
    entries_of,
    namespace_of,
    slot_value,
    slots_of,
)
from autolayout.engine.spec.reach import Binding, Reach, is_trusted, nested_code
from autolayout.torch_api.modules import module_parts

_DEPTH = 4  # Containers and objects below a variable, an argument or a module.
_MAX_ENTRIES = 1000
_SCALARS = frozenset({bool, int, float, complex, type(None)})
_OTHER_SCALARS = (numbers.Number, np.bool_, enum.Enum, slice, range)


@dataclass(frozen=True)
class PythonValues:
    """Where the code of a call finds them: in variables, and in attributes of these names."""

    bindings: tuple[Binding, ...]
    names: frozenset[str]

    @classmethod
    def of(cls, reach: Reach, own: tuple[Binding, ...]) -> "PythonValues":
        """`own` are the function's variables. `reach` also covers the code of its arguments."""
        variables = [*own, *(binding for binding in reach.bindings if binding.kind == "global")]
        codes = [code for function in reach.functions for code in nested_code(function.__code__)]
        quoted = [text for code in codes for text in code.co_consts if type(text) is str]
        # A library's globals are mostly lazy flags, which differ from run to run.
        distinct = {
            (id(b.holder), b.name): b
            for b in variables
            if not (b.in_library and b.kind == "global")
        }
        return cls(tuple(distinct.values()), frozenset((*reach.names, *quoted)))

    def digest(self, arguments: Iterable[Any]) -> str:
        """Equal, in any process, for calls that read equal values."""
        walk = _Walk(self.names)
        for value in arguments:
            walk.add(value, 2 * _DEPTH)
        for binding in self.bindings:
            walk.add(binding.get(), _DEPTH)
        return digest(walk.found)


class _Walk:
    def __init__(self, names: frozenset[str]) -> None:
        self.found: list[Any] = []
        self._names = names
        self._seen: set[int] = set()

    def add(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in _SCALARS:
            self.found.append(value)
        elif kind is str:
            self.found.append(None if os.sep in value else value)  # Paths differ between machines.
        elif issubclass(kind, ModuleType) or (issubclass(kind, Tensor) and not value.__dict__):
            return
        elif issubclass(kind, _OTHER_SCALARS):
            self.found.append(value)
        elif issubclass(kind, nn.Module):
            self._add_module(value)
        elif depth > 0:
            for child in self._inside(value):
                self.add(child, depth - 1)

    def _add_module(self, module: nn.Module) -> None:
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        # Torch's own code is not read, so any public attribute of its layers may count.
        kind: Any = type(module)
        is_torchs = _extends_a_layer(kind)
        attributes = module.__dict__
        for name in _read_attributes(tuple(attributes), self._names, is_torchs):
            if type(value := attributes[name]) in _SCALARS:
                self.found.append(value)
            else:
                self.add(value, _DEPTH)
        if id(kind) not in self._seen:
            self.add(kind, _DEPTH)
        submodules, parameters, buffers, _ = module_parts(module)
        for tensor in (*parameters, *buffers):
            if tensor is None or tensor.__dict__:
                self.add(tensor, _DEPTH)
        for child in submodules:
            if child is not None:
                self._add_module(child)

    def _inside(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, tuple | list | deque):
            entries = entries_of(value)
            return entries if len(entries) <= _MAX_ENTRIES else ()
        if is_container(kind):
            return [child for _, child in children(value)[:_MAX_ENTRIES]]
        if id(value) in self._seen:
            return ()
        self._seen.add(id(value))
        if kind is MethodType:
            return value.__self__, value.__func__
        if issubclass(kind, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if issubclass(kind, type):
            tables = [namespace_of(base) for base in bases_of(value) if not is_trusted(base)]
            return [v for table in tables for name, v in table.items() if self._is_named(name)]
        held = [v for name, v in attributes_of(value).items() if self._is_named(name)]
        if issubclass(kind, Tensor):
            return held
        if kind is not FunctionType:
            slots = [member for name, member in slots_of(value).items() if self._is_named(name)]
            return *held, *(slot_value(member, value) for member in slots), kind
        if is_trusted(value):
            return (attributes_of(value).get("__wrapped__"),)
        cells = [Binding("", cell, "cell").get() for cell in value.__closure__ or ()]
        return *held, *cells, value.__defaults__, value.__kwdefaults__

    def _is_named(self, name: str) -> bool:
        return name in self._names and name[:2] != "__"


@functools.lru_cache(maxsize=4096)
def _read_attributes(present: tuple[str, ...], names: frozenset[str], public: bool) -> list[str]:
    return [name for name in present if name in names or (public and name[0] != "_")]


@functools.lru_cache(maxsize=1024)
def _extends_a_layer(kind: type) -> bool:
    return any(is_trusted(base) for base in kind.__mro__ if base not in (nn.Module, object))
