"""Writes the `GuardList` of a trace, from the tree of its guards."""

import ast
import builtins
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from autolayout.capture.guard_list import Constant, Fits, GuardList, Tensors, is_held_safely
from autolayout.capture.likeness import address_of, digest, is_exact, with_contents
from autolayout.capture.saved_state import UnsavedError, saved
from autolayout.capture.state import State
from autolayout.torch_api.dynamo import is_dynamos_own
from autolayout.torch_api.modules import HOOK_TABLES, global_hook_tables
from autolayout.torch_api.state import torch_state_guard
from autolayout.torch_api.tracing.guard_tree import Check, Place, Tree

_SOURCE = """
def fits({parameters}):
    try:
        if not torch_state_holds() or function_modes() or is_forward_mode_on(): return
        if {hooks}: return
        {lines}
        if not (tensors.are_as_before({tensors}) or tensors.are_alike({tensors})): return
        return {result}
    except own(Exception):
        return
"""
_FREE_NAMES = {"math", "torch", *vars(builtins)}


class UnflattenedError(Exception):
    """A capture has a guard that only Dynamo can check."""


class Flattened:
    """`parameters` are the names of the frame's function, its `*args` and its `**kwargs`."""

    def __init__(self, tree: Tree, state: State, parameters: tuple[str, str, str]) -> None:
        if tree.unknown:
            raise UnflattenedError(f"it has a guard by {tree.unknown}")
        self._tree, self._state, self._parameters = tree, state, parameters
        self._lines: dict[str, str] = {}  # Each with its twin, which links.
        self._variables: dict[Place, str] = {}
        self._assigned: dict[str, str] = {}  # By an expression.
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
                        self._require(f"{self._of_tensor(place, 'shape')}[{dim}] == {size}")
        for condition in tree.conditions:
            if "__import_torch_dot__dynamo" not in condition:
                self._require(ast.unparse(self._translated(ast.parse(condition, mode="eval").body)))
        for place in places:
            self._visit(place)
        for one, other in tree.twins:
            if not (_is_dynamos(one) or _is_dynamos(other)):
                self._require(f"{self._visit(one)} is {self._visit(other)}")
        tensors = Tensors.like([(x.value, *x.tensor) for x in self._tensors.values() if x.tensor])
        code = self._compiled(list(self._lines), "is_unchanged() or holds_where_read()")
        self.guards = GuardList(code, tensors, torch_state_guard(), constants=self._descriptions)

    def function(self) -> Fits:
        return self.guards.with_constants(self._values, self._state)

    def prepare_to_save(self) -> None:
        """Raises `UnsavedError`."""
        if self._why_unsaved:
            raise UnsavedError(self._why_unsaved)
        fetched = {name: place.value for place, name in self._variables.items()}
        self.guards.state = saved(self._state, list(fetched.values()))
        self.guards.linking = self._compiled(list(self._lines.values()), f"[{', '.join(fetched)}]")

    def _compiled(self, lines: list[str], result: str) -> CodeType:
        source = _SOURCE.format(
            parameters=", ".join(self._parameters),
            hooks=" or ".join(f"hooks{at}" for at in range(len(global_hook_tables()))),
            lines="\n        ".join(lines),
            tensors=", ".join(self._tensors),
            result=result,
        )
        constants = compile(source, "<guards>", "exec").co_consts
        return next(x for x in constants if type(x) is CodeType)

    def _require(self, condition: str, in_linking: str | None = None) -> None:
        self._lines[f"if not ({condition}): return"] = f"if not ({in_linking or condition}): return"

    def _assign(self, expression: str) -> str:
        if expression not in self._assigned:
            name = self._assigned[expression] = f"v{len(self._assigned)}"
            line = f"{name} = {expression}"
            self._lines[line] = line
        return self._assigned[expression]

    def _of_tensor(self, place: Place, reading: str) -> str:
        return self._assign(f"{self._visit(place)}.{reading}")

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
            if _has_no_hooks(place):
                self._require(f"not {(name := self._filled(place.text, parent, place.key))}")
                return name
            name = self._assign(self._filled(place.text, parent, place.key))
        self._variables[place] = name
        for check in place.checks:
            if place.parent or place.text or check[:2] != ("is", "{0}"):  # Else it is a constant.
                self._check(check, name)
        if place.tensor:
            self._check(Check("is", "type({0})", type(place.value)), name)
            self._require(f"not {name}.is_nested")
            self._tensors[name] = place
        return name

    def _filled(self, text: str, place: str, key: Any) -> str:
        if text.startswith("[*"):  # All the keys or values of a table are listed once.
            listed, _, index = text.rpartition("[")
            return f"{self._assign(listed.format(place))}[{index.format(key=key)}"
        if "{key}" in text:
            key = repr(key) if _is_literal(key) else self._given(key)
        return text.format(place, key=key)

    def _check(self, check: Check, place: str) -> None:
        text, value = self._filled(check.text, place, check.key), check.value
        if check.kind == "holds":
            self._require(text)
            return
        is_safe = is_held_safely(type(value)) or _is_plain_function(value)
        how = "weakly" if check.kind == "is" and not is_safe else check.kind
        at = self._constant(how, value)
        test = f"{text} is c{at}"
        if how == "weakly":
            test = f"{text} is c{at}() is not None"
        elif how == "equals":
            test = f"(v := {text}) is c{at} or are_equal(v, c{at})"
        self._require(test, f"link({at}, {text})")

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
