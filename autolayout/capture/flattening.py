"""Writes the `GuardList` of a trace, from the tree of its guards."""

import ast
import builtins
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import nn

from autolayout.capture.guard_list import Constant, Fits, GuardList, Tensors, is_held_safely
from autolayout.capture.likeness import address_of, digest, is_exact, with_contents
from autolayout.capture.lines import Lines
from autolayout.capture.saved_state import UnsavedError, saved
from autolayout.capture.state import State
from autolayout.support.object_words import has_words
from autolayout.torch_api.dynamo import is_dynamos_own
from autolayout.torch_api.modules import HOOK_TABLES
from autolayout.torch_api.state import torch_state_guard
from autolayout.torch_api.tensors import IMPLEMENTATION
from autolayout.torch_api.tracing.guard_tree import Check, Place, Tree

# By the text of a step or a check: what it reads of its place, where memory can tell that.
_READINGS = {
    "type({0})": "type",
    **dict.fromkeys(("{0}.__dict__", "attributes_of({0})"), "attributes"),
    **dict.fromkeys(("{0}[{key}]", "{key} in {0}", "not {key} in {0}", "len({0})"), "entries"),
    **dict.fromkeys(("[*dict.keys({0})][{key}]", "[*dict.values({0})][{key}]"), "entries"),
}
_FREE_NAMES = {"math", "torch", *vars(builtins)}


class UnflattenedError(Exception):
    """A capture has a guard that only Dynamo can check."""


class Flattened:
    """`parameters` are the names of the frame's function, its `*args` and its `**kwargs`."""

    def __init__(self, tree: Tree, state: State, parameters: tuple[str, str, str]) -> None:
        if tree.unknown:
            raise UnflattenedError(f"it has a guard by {tree.unknown}")
        self._tree, self._state, self._parameters = tree, state, parameters
        self._lines = Lines(parameters)
        self._variables: dict[Place, str] = {}
        self._steady: set[Place] = set()  # While the watch holds, each has the same object.
        self._constants: dict[tuple[str, int], int] = {}
        self._descriptions: list[Constant] = []
        self._values: list[Any] = []
        self._tensors: dict[str, Place] = {}
        self._why_unsaved: str | None = None
        hookless = {(x.parent, f"{x.key}_with_kwargs") for x in tree.places if _has_no_hooks(x)}
        places = [x for x in tree.places if not (_is_dynamos(x) or _place_key(x) in hookless)]
        # What tells the captures of one model apart comes first.
        for place in places:
            if place.tensor and not _is_in_module(place):
                self._visit(place)
                for dim, size in enumerate(place.tensor[0]):
                    if size is not None:
                        self._lines.require(f"{self._of_tensor(place, 'shape')}[{dim}] == {size}")
        for condition in tree.conditions:
            if "__import_torch_dot__dynamo" not in condition:
                translated = self._translated(ast.parse(condition, mode="eval").body)
                self._lines.require(ast.unparse(translated))
        for place in places:
            self._visit(place)
        for pair in tree.twins:
            if not any(map(_is_dynamos, pair)):
                condition = " is ".join(map(self._visit, pair))
                self._lines.require(condition, is_steady=self._steady.issuperset(pair))
        tensors = Tensors.like([(x.value, *x.tensor) for x in self._tensors.values() if x.tensor])
        lines = self._lines
        lines.tensors += self._tensors
        codes = lines.survey(), lines.short(), [how for how, _ in lines.readings]
        self.guards = GuardList(*codes, tensors, torch_state_guard(), constants=self._descriptions)

    def function(self) -> Fits:
        return self.guards.with_constants(self._values, self._state)

    def prepare_to_save(self) -> None:
        """Raises `UnsavedError`."""
        if self._why_unsaved:
            raise UnsavedError(self._why_unsaved)
        fetched = {name: x.value for x, name in self._variables.items() if not _has_no_hooks(x)}
        self.guards.state = saved(self._state, list(fetched.values()))
        self.guards.linking = self._lines.linking(list(fetched))

    def _of_tensor(self, place: Place, reading: str) -> str:
        return self._lines.assign(f"{self._visit(place)}.{reading}")

    def _visit(self, place: Place) -> str:
        """Fetch and check it, after its parent. Returns its variable."""
        if place in self._variables:
            return self._variables[place]
        if place.parent is None:
            if place.text and place.text not in self._parameters:
                raise UnflattenedError(f"it has a guard on {place.text}")
            name = place.text or self._given(place.value)
        else:
            parent = self._visit(place.parent)
            is_steady = self._is_watched(place.parent, _READINGS.get(place.text), place.key)
            text = self._filled(place.text, parent, place.key, is_steady)
            name = self._lines.assign(text, is_steady)
            self._steady.update([place] * is_steady)
        if _is_in_module(place) and not _is_in_module(place.parent) and place.parent:
            self._lines.models.append(name)
            self._lines.readings["type", name] = None
        self._variables[place] = name
        if _has_no_hooks(place):
            self._lines.require(f"not {name}", is_steady=self._is_watched(place, "entries"))
            return name
        for check in place.checks:
            if place.parent or place.text or check[:2] != ("is", "{0}"):  # Else it is a constant.
                self._check(check, place)
        if place.tensor:
            self._check(Check("is", "type({0})", type(place.value)), place)
            is_steady = self._is_watched(place, f"&{IMPLEMENTATION}")
            self._lines.require(f"not {name}.is_nested", is_steady=is_steady)
            self._tensors[name] = place
        return name

    def _is_watched(self, place: Place, how: str | None, key: Any = None) -> bool:
        """Whether the watch can cover such a reading of a place. If so, it will."""
        name = self._variables.get(place, "")
        is_known = place in self._steady or name in self._lines.models
        if not (is_known and how and _is_literal(key) and has_words(how, place.value)):
            return False
        self._lines.readings[how, name] = None
        return True

    def _is_steady(self, check: Check, place: Place) -> bool:
        """A model is known by its address alone, which another may have taken over."""
        if check.text.startswith("{0} is ") or check[:2] == ("is", "{0}"):
            return place in self._steady
        if check.kind == "equals":
            return self._is_watched(place, "value")
        return self._is_watched(place, _READINGS.get(check.text.partition(" == ")[0]), check.key)

    def _filled(self, text: str, place: str, key: Any, is_steady: bool) -> str:
        if text.startswith("[*"):  # All the keys or values of a table are listed once.
            listed, _, index = text.rpartition("[")
            return f"{self._lines.assign(listed.format(place), is_steady)}[{index.format(key=key)}"
        if "{key}" in text:
            key = repr(key) if _is_literal(key) else self._given(key)
        return text.format(place, key=key)

    def _check(self, check: Check, place: Place) -> None:
        is_steady, value = self._is_steady(check, place), check.value
        text = self._filled(check.text, self._variables[place], check.key, is_steady)
        if check.kind == "holds":
            self._lines.require(text, is_steady=is_steady)
            return
        kind: Any = type(value)
        is_safe = is_held_safely(kind) or _is_plain_function(value)
        how = "weakly" if check.kind == "is" and not is_safe else check.kind
        at = self._constant(how, value)
        test = f"{text} is c{at}"
        if how == "weakly":
            test = f"{text} is c{at}() is not None"
        elif how == "equals":
            test = f"(v := {text}) is c{at} or are_equal(v, c{at})"
        self._lines.require(test, f"link({at}, {text})", is_steady)

    def _constant(self, how: str, value: Any) -> int:
        """Equal values are not joined, so that the quick test of identity holds for each."""
        if (how, id(value)) not in self._constants:
            self._constants[how, id(value)] = len(self._values)
            description = "" if how == "given" else with_contents(value)
            address = address_of(value) if how == "given" else None
            if not is_exact(description) or (how == "given" and address is None):
                self._why_unsaved = f"it depends on which {type(value).__name__} it is given"
            self._descriptions.append(Constant(how, digest(description), address))
            self._values.append(value)
        return self._constants[how, id(value)]

    def _given(self, value: Any) -> str:
        return f"c{self._constant('given', value)}"

    def _translated(self, node: ast.AST) -> Any:
        """A condition of Dynamo's, with our variables for its sources."""
        if isinstance(node, ast.Subscript | ast.Attribute | ast.Call):
            source = ast.unparse(node)
            tensor, _, reading = source.rpartition(".")
            if source in self._tree.named:
                return ast.Name(self._visit(self._tree.named[source]))
            if tensor in self._tree.named and reading in ("size()", "stride()"):
                reading = "shape" if reading == "size()" else reading
                return ast.Name(self._of_tensor(self._tree.named[tensor], reading))
        if isinstance(node, ast.Name) and node.id not in _FREE_NAMES:
            raise UnflattenedError(f"it has a guard that names {node.id}")
        for name, child in ast.iter_fields(node):
            if isinstance(child, ast.expr):
                setattr(node, name, self._translated(child))
            elif isinstance(child, list):
                child[:] = [self._translated(x) if isinstance(x, ast.expr) else x for x in child]
        return node


def _is_dynamos(place: Place) -> bool:
    """Its stand-ins for builtins are as constant as torch's version."""
    while place.parent is not None:
        place = place.parent
    return type(place.value) is ModuleType and is_dynamos_own(place.value.__name__)


def _is_in_module(place: Place | None) -> bool:
    return place is not None and (
        issubclass(type(place.value), nn.Module) or _is_in_module(place.parent)
    )


def _place_key(place: Place) -> tuple[Place | None, str | None]:
    return place.parent, place.key if type(place.key) is str else None


def _has_no_hooks(place: Place) -> bool:
    """These are half of all places, and only their length is read."""
    is_named_so = type(place.key) is str and place.key in HOOK_TABLES
    return is_named_so and Check("holds", "len({0}) == 0") in place.checks


def _is_literal(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_literal, key))
    return type(key) in (str, bytes, int, bool, type(None))


def _is_plain_function(value: Any) -> bool:
    kind = type(value)
    return kind is BuiltinFunctionType or (kind is FunctionType and not value.__closure__)
