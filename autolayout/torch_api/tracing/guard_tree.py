"""Dynamo's guards for one frame, as a tree of places with the checks on each.

Dynamo builds them as objects of C++, which do not tell what they compare. So this listens as they
are built. A tree with a part that is not known here is marked, and is then left to Dynamo.
"""

import copy
import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import MappingProxyType, ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from autolayout.support.interrupts import own
from autolayout.torch_api.tracing.guards import Alike
from autolayout.torch_api.tracing.hooks import Place as Hook
from autolayout.torch_api.tracing.hooks import before

_ADDS = re.compile(r"add_\w+_guard|(?!clone)\w+_manager")
_IRRELEVANT = (
    *("global_state", "default_device", "dimension_marking", "epilogue_lambda"),
    "autograd_saved_tensors_hooks",
)
_PLAIN_TABLES = dict, OrderedDict, MappingProxyType


class Check(NamedTuple):
    """In `text`, `{0}` stands for the place and `{key}` for the key."""

    kind: Literal["is", "equals", "holds"]  # How `text` relates to `value`.
    text: str
    value: Any = None
    key: Any = None


@dataclass(eq=False)
class Place:
    """A value that the guards fetch. Without a parent, it is a parameter or else a constant."""

    parent: "Place | None"
    text: str  # As in `Check`, where `{0}` is the parent. It is empty for a constant.
    value: Any
    key: Any = None
    checks: list[Check] = field(default_factory=list)
    tensor: tuple[list[int | None], list[int | None]] | None = None  # Its fixed sizes and strides.


class Tree:
    def __init__(self) -> None:
        self.places: list[Place] = []  # Each after its parent.
        self.named: dict[str, Place] = {}  # Those that `conditions` may name, by their sources.
        self.conditions: list[str] = []  # Python, mostly on sizes.
        self.twins: list[tuple[Place, Place]] = []  # Each pair is one object.
        self.unknown: str | None = None
        self._managers: dict[int, tuple[Any, Place]] = {}
        self._root, self._globals = Place(None, "", None), Place(None, "", None)

    def hooks(self) -> Iterator[Hook]:
        """While they are set, a trace's guards go into this tree."""
        guards: Any = torch._C._dynamo.guards
        for kind in (guards.GuardManager, guards.RootGuardManager, guards.DictGuardManager):
            for name in filter(_ADDS.fullmatch, list(vars(kind))):
                yield kind, name, self._listening(name, getattr(kind, name))
        home: Any = torch._dynamo.guards
        yield before(
            home.GuardBuilder, "add_python_lambda_leaf_guard_to_root", self._add_conditions
        )
        yield before(home, "install_object_aliasing_guard", self._add_twins)
        for name in ("install_storage_overlapping_guard", "install_symbolic_shape_guard"):
            yield before(home, name, lambda *_, name=name: setattr(self, "unknown", name))

    def _listening(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def listen(manager: Any, *args: Any, **kwargs: Any) -> Any:
            made = method(manager, *args, **kwargs)
            try:
                if name.startswith("add_"):
                    self._add_check(self._place_of(manager), name[4:-6], args)
                elif id(made) not in self._managers:
                    place = self._reached(self._place_of(manager), name[:-8], kwargs)
                    self._add_place(made, place)
            except own(LookupError, TypeError):
                self.unknown = self.unknown or name
            return made

        return listen

    def _place_of(self, manager: Any) -> Place:
        is_root = type(manager).__name__ == "RootGuardManager"
        return self._root if is_root else self._managers[id(manager)][1]

    def _add_place(self, manager: Any, place: Place) -> None:
        self._managers[id(manager)] = manager, place
        if place is not self._globals:
            self.places.append(place)
        if type(manager).__name__ == "DictGuardManager":
            size = Check("holds", f"len({{0}}) == {dict.__len__(place.value)}")
            place.checks += Check("is", "type({0})", type(place.value)), size

    def _reached(self, parent: Place, way: str, given: dict[str, Any]) -> Place:
        value, source = given["example_value"], given["source"]
        if way == "globals_dict":
            return self._globals
        if way == "framelocals" or (parent is self._globals and way == "dict_getitem"):
            name = given["key"][0] if way == "framelocals" else ""
            self.named[source] = Place(None, name, value)
            return self.named[source]
        if way == "lambda":
            if type(value) is ModuleType and parent is self._root:
                return Place(None, "", value)
            way = source.partition("(")[0]
        if way == "get_generic_dict" and value is None:  # Dynamo hides it in one release of Python.
            value = vars(parent.value)
        key = next((given[x] for x in ("key", "attr", "index", "idx") if x in given), None)
        if parent in (self._root, self._globals):
            raise LookupError
        return Place(parent, _way_into(parent.value, way, key), value, key)

    def _add_check(self, place: Place, kind: str, args: tuple[Any, ...]) -> None:
        if kind == "tensor_match":
            if type(args[0]) not in (Tensor, nn.Parameter) or args[0].layout is not torch.strided:
                raise TypeError
            place.tensor, self.named[args[3]] = (list(args[1]), list(args[2])), place
        elif kind == "lambda" and type(args[0]) is Alike:
            if all(check.key is not args[0].aspect for check in place.checks):
                place.checks.append(Check("equals", "{key}({0})", args[0].now, args[0].aspect))
        elif not _is_covered(kind, args):
            if place in (self._root, self._globals):
                raise LookupError
            place.checks.append(_check_of(kind, place.value, *args))

    def _add_conditions(self, builder: Any, code_parts: list[str], *_: Any, **__: Any) -> None:
        self.conditions += code_parts
        for name, value in builder.scope["G"].items():
            self.named.setdefault(f"G[{name!r}]", Place(None, "", value))
        for name, value in builder.scope["L"].items():
            self.named.setdefault(f"L[{name!r}]", Place(None, name, value))

    def _add_twins(self, *managers: Any) -> None:
        one, other = (self._managers.get(id(manager)) for manager in managers[:2])
        if one and other:
            self.twins.append((one[1], other[1]))


def _is_covered(kind: str, args: tuple[Any, ...]) -> bool:
    """Whether a guard is of no concern to a graph of ours, or is among every call's conditions."""
    if kind == "lambda":
        return any(x in args[1][0] for x in ("top_saved_tensors_hooks", "_get_current_annotation"))
    if kind == "no_hasattr":
        return args[0].startswith("_dynamo_")
    if kind == "torch_function_mode_stack":
        return not args[0]
    if kind == "dual_level_match":
        return args[0] < 0
    return kind in _IRRELEVANT


def _way_into(holder: Any, way: str, key: Any) -> str:
    """Like Dynamo's own, these run no method that a subclass has overridden."""
    kind = type(holder)
    if way == "getattr" and key.isidentifier() and not key.startswith("__") and key.isascii():
        return f"{{0}}.{key}"
    plain_getter = kind.__getattribute__ is object.__getattribute__
    return {
        "getattr": "getattr({0}, {key})",
        "generic_getattr": "object.__getattribute__({0}, {key})",
        "get_generic_dict": "{0}.__dict__" if plain_getter else "attributes_of({0})",
        "dict_getitem": "{0}[{key}]" if kind in _PLAIN_TABLES else "entry_of({0}, {key})",
        "list_getitem": "{0}[{key}]" if kind is list else "list.__getitem__({0}, {key})",
        "tuple_getitem": "{0}[{key}]" if kind is tuple else "tuple.__getitem__({0}, {key})",
        "getitem": "{0}[{key}]",
        "get_key": "[*dict.keys({0})][{key}]",
        "get_value": "[*dict.values({0})][{key}]",
        "set_getitem": "[*{0}][{key}]",
        "type": "type({0})",
        "type_dict": "namespace_of({0})",
        "type_mro": "{0}.__mro__",
        "code": "{0}.__code__",
        "closure": "{0}.__closure__",
        "func_defaults": "{0}.__defaults__",
        "func_kwdefaults": "{0}.__kwdefaults__",
        "weakref_call": "{0}()",
        "call_function_no_args": "{0}()",
        "grad": "{0}.grad",
        "tensor_property_size": "{0}.size({key})",
        "tensor_property_stride": "{0}.stride({key})",
        "___dataclass_fields": "fields({0})",
        "___namedtuple_fields": "{0}._fields",
    }[way]


def _check_of(kind: str, value: Any, first: Any = None, second: Any = None, *_: Any) -> Check:
    if kind in ("dict_contains", "set_contains"):
        is_plain = kind == "set_contains" or type(value) in _PLAIN_TABLES
        test = "{key} in {0}" if is_plain else "dict.__contains__({0}, {key})"
        return Check("holds", test if first else f"not {test}", key=second)
    if kind == "equals_match":
        return Check("equals", "{0}", copy.copy(first) if type(first) in (list, set) else first)
    if kind == "mapping_keys":
        return Check("equals", "tuple({0})", tuple(value))
    if (kind, first) in [("type_match", id(type(value))), ("id_match", id(value))]:
        return (
            Check("is", "type({0})", type(value))
            if kind == "type_match"
            else Check("is", "{0}", value)
        )
    if kind in ("length_check", "dict_length_check"):
        return Check("holds", f"len({{0}}) == {int(first)}")
    return {
        "true_match": Check("holds", "{0} is True"),
        "false_match": Check("holds", "{0} is False"),
        "none_match": Check("holds", "{0} is None"),
        "not_none": Check("holds", "{0} is not None"),
        "float_is_nan": Check("holds", "{0} != {0}"),
        "no_hasattr": Check("holds", "not hasattr({0}, {key})", key=first),
    }[kind]
