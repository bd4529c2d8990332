"""What a callable names: its closure, defaults and globals, and those of the user's helpers."""

import dis
import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from autolayout.engine.spec.looking import (
    attributes_of,
    bases_of,
    entries_of,
    home_of,
    items_of,
    modules_in,
    namespace_of,
)

# Code from these packages is known by its name alone, and its state is not the user's.
TRUSTED = frozenset({*sys.stdlib_module_names, "torch", "numpy", "autolayout", "einops"})
_MAX_FUNCTIONS = 400
_MAX_DEPTH = 3
_MISSING = object()


def package_of(value: Any) -> str:
    """The top-level package that defines a function, class or Python module."""
    # `functools.wraps` overwrites a function's `__module__`.
    name = value.__globals__.get("__name__") if type(value) is FunctionType else home_of(value)
    return name.partition(".")[0] if type(name) is str else ""


def is_trusted(value: Any) -> bool:
    return package_of(value) in TRUSTED


@functools.cache
def is_installed(package: str) -> bool:
    """Whether a package is a library, and so not code that the user is editing."""
    folders = (attributes_of(sys.modules.get(package)).get("__file__") or "").split(os.sep)
    return "site-packages" in folders or "dist-packages" in folders


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for inner in nested_code(code) for name in inner.co_names))


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The names that are variables. The rest are attributes, as in `x.log()`."""
    instructions = (step for inner in nested_code(code) for step in dis.get_instructions(inner))
    names = (step.argval for step in instructions if step.opname.endswith(("_GLOBAL", "_NAME")))
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class Binding:
    """A variable: an entry of a namespace, a closure cell, or a fixed value such as a default."""

    name: str
    holder: Any
    kind: str  # "global", "cell" or "fixed"
    in_library: bool = False

    def get(self) -> Any:
        if self.kind == "global":
            return self.holder.get(self.name, _MISSING)
        if self.kind == "fixed":
            return self.holder
        try:
            return self.holder.cell_contents
        except ValueError:
            return _MISSING

    def set(self, value: Any) -> None:
        if self.kind == "global" and value is _MISSING:
            del self.holder[self.name]
        elif self.kind == "global":
            self.holder[self.name] = value
        elif self.kind == "cell" and value is _MISSING:
            del self.holder.cell_contents
        elif self.kind == "cell":
            self.holder.cell_contents = value


@dataclass
class Reach:
    """The code and the variables that some callables can get at by name."""

    functions: list[FunctionType] = field(default_factory=list)
    classes: list[type] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)
    foreign: list[Any] = field(default_factory=list)  # Callables known by name only.
    names: dict[str, None] = field(default_factory=dict)  # All that the code mentions, in order.
    user_names: set[str] = field(default_factory=set)  # Those outside installed libraries.


def reach_of(*roots: Any) -> Reach:
    """Follow names from `roots`. Of the libraries, only those of the roots are entered."""
    walk = _Walk()
    for root in roots:
        walk.visit(root, own=True)
    walk.finish()
    return walk.reach


class _Walk:
    def __init__(self) -> None:
        self.reach = Reach()
        self._seen: dict[int, Any] = {}
        self._packages: set[str] = set()
        self._entered = 0
        self._tried: set[tuple[int, str]] = set()

    def finish(self) -> None:
        """Enter the functions found, and the methods that they name, until none is new."""
        reach = self.reach
        while True:
            while self._entered < len(reach.functions):
                self._entered += 1
                self._enter(reach.functions[self._entered - 1])
            for kind in list(reach.classes):
                for name, member in list(namespace_of(kind).items()):
                    wanted = name in reach.names or name in ("forward", "backward", "__call__")
                    if wanted and (id(kind), name) not in self._tried:
                        self._tried.add((id(kind), name))
                        self.visit(member)
            if self._entered == len(reach.functions):
                return

    def _enters(self, value: Any, own: bool) -> bool:
        package = package_of(value)
        if package in TRUSTED:
            return False
        if own:
            self._packages.add(package)
        return package in self._packages or not is_installed(package)

    def visit(self, value: Any, own: bool = False, depth: int = 0) -> None:
        if value is _MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind = type(value)
        if kind is FunctionType:
            if not self._enters(value, own):
                self.reach.foreign.append(value)
            elif len(self.reach.functions) < _MAX_FUNCTIONS:
                self.reach.functions.append(value)
            self.visit(vars(value).get("__wrapped__", _MISSING), own)
        elif kind is MethodType:
            self.visit(value.__func__, own)
            self._bind(Binding("self", value.__self__, "fixed"), own)
        elif issubclass(kind, functools.partial):
            self.visit(value.func, own)
            for name, given in [*enumerate(value.args), *value.keywords.items()]:
                self._bind(Binding(str(name), given, "fixed"), own)
        elif issubclass(kind, staticmethod | classmethod):
            self.visit(value.__func__, own)
        elif kind is property:
            self.visit(value.fget, own)
        elif issubclass(kind, type):
            self._visit_class(value, own)
        elif issubclass(kind, nn.Module):
            self.reach.modules.append(value)
            self._visit_module(value, own)
        elif issubclass(kind, tuple | list | dict):
            held = [x for _, x in items_of(value)] if issubclass(kind, dict) else entries_of(value)
            for item in held if depth < _MAX_DEPTH and len(held) <= 256 else ():
                self.visit(item, depth=depth + 1)
        elif not issubclass(kind, ModuleType):
            self._visit_object(value, own, depth)

    def _visit_class(self, kind: type, own: bool) -> None:
        for base in bases_of(kind):
            if all(base is not each for each in self.reach.classes) and self._enters(base, own):
                self.reach.classes.append(base)

    def _visit_module(self, root: nn.Module, own: bool) -> None:
        for module in modules_in(root):
            self._seen[id(module)] = module
            self.visit(type(module), own)
            for name, value in items_of(attributes_of(module)):
                if name.endswith("_hooks") and issubclass(type(value), dict):
                    for _, hook in items_of(value):
                        self.visit(hook)
                elif callable(value):
                    self.visit(value)

    def _visit_object(self, value: Any, own: bool, depth: int) -> None:
        if self._enters(type(value), own):
            self.visit(type(value), own)
            if depth < _MAX_DEPTH:
                for attribute in [x for _, x in items_of(attributes_of(value))]:
                    self.visit(attribute, depth=depth + 1)
        elif callable(value):
            self.reach.foreign.append(value)
            self.visit(attributes_of(value).get("__wrapped__", _MISSING), own)

    def _bind(self, binding: Binding, own: bool = False) -> None:
        self.reach.bindings.append(binding)
        self.visit(binding.get(), own)

    def _enter(self, function: FunctionType) -> None:
        code = function.__code__
        names = names_in(code)
        self.reach.names.update(dict.fromkeys(names))
        library = is_installed(package_of(function))
        if not library:
            self.reach.user_names.update(names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._bind(Binding(name, cell, "cell", library))
            self._enter_python_module(self.reach.bindings[-1].get(), names)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._bind(Binding("a default argument", default, "fixed", library))
        for name in global_names(code):
            # A name that is not defined yet may be one that the function is about to set.
            self._bind(Binding(name, function.__globals__, "global", library))
            self._enter_python_module(function.__globals__.get(name), names)

    def _enter_python_module(self, module: Any, names: tuple[str, ...], depth: int = 0) -> None:
        if not issubclass(type(module), ModuleType) or is_trusted(module) or depth > _MAX_DEPTH:
            return
        namespace = attributes_of(module)
        for name in names:
            if name in namespace:
                self._bind(Binding(name, namespace, "global", is_installed(package_of(module))))
                self._enter_python_module(namespace[name], names, depth + 1)
