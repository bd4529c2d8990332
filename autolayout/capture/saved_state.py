"""The `State` of a trace, in a form by which another process finds its own, and compares it.

It lists the steps by which each noted object is reached: from a value that the guards fetch, or
from a module. Say that the trace followed `helper.method`. Then the steps are `type(helper)`, that
class's entry "method", and the function's globals. Ways that met in one object must meet again.
"""

import enum
import functools
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from autolayout.capture.likeness import (
    address_of,
    at_address,
    described,
    digest,
    is_exact,
    with_contents,
)
from autolayout.capture.state import Names, State, is_implicit
from autolayout.engine.spec.looking import attributes_of, bases_of, home_of, namespace_of
from autolayout.support.interrupts import suppress
from autolayout.torch_api.dynamo import is_dynamo_mark, unpatched

Step = tuple[str, Any]  # A key of `_STEPS`, and what that takes.

_STEPS: dict[str, Callable[[Any, Any], Any]] = {
    "type": lambda x, _: type(x),
    "base": lambda x, at: bases_of(x)[at],
    "member": lambda x, name: unpatched(namespace_of(x)[name]),
    "vars": lambda x, _: attributes_of(x),
    "attribute": getattr,
    "entry": lambda x, key: x[key],
}
_PARTS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__globals__", "__closure__", "__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
}
_MAX_ENTRIES = 256  # Of a container that was not noted itself, and may lead to what was.


class UnsavedError(Exception):
    """Another process could not tell whether a capture fits, for this reason."""


@dataclass(frozen=True)
class SavedState:
    names: Names
    # By an object's number: the position of a fetched value, or an address.
    roots: dict[int, int | tuple[str, ...]]
    steps: list[tuple[int, Step, int]]  # From one object to another.
    notes: list[tuple[str, int]]  # As `State.notes` has them, with numbers for the objects.
    questions: list[Callable[[], Any]]
    digest: bytes

    def restored(self, fetched: Sequence[Any]) -> State | None:
        """This process's state, if the trace would have read the same from it."""
        objects = {
            number: fetched[root] if type(root) is int else at_address(root)  # type: ignore[arg-type]
            for number, root in self.roots.items()
        }
        for start, (way, key), end in self.steps:
            found = _STEPS[way](objects[start], key)
            if objects.setdefault(end, found) is not found:
                return None
        notes = [(kind, objects[number]) for kind, number in self.notes]
        state = State.of(self.names, notes, self.questions)
        return state if _digest(state) == self.digest else None


def saved(state: State, fetched: Sequence[Any]) -> SavedState:
    """`fetched` has the values that the guards fetch. Raises `UnsavedError`."""
    if vague := [x for x in state.unguarded if not is_exact(described(x))]:
        raise UnsavedError(f"it reads a {type(vague[0]).__name__} that has no guard")
    noted, names = {id(x) for _, x in state.notes}, state.names
    roots: dict[int, Any] = {id(x): at for at, x in enumerate(fetched)}
    objects = {id(x): x for x in fetched}
    edges: list[tuple[int, Step, int]] = []

    def explore(waiting: list[Any]) -> None:
        for start in waiting:
            for step in _steps_from(start, names, id(start) in noted):
                with suppress(ValueError, AttributeError):  # Such as an empty cell.
                    end = _STEPS[step[0]](start, step[1])
                    edges.append((id(start), step, id(end)))
                    if id(end) not in objects:
                        waiting.append(objects.setdefault(id(end), end))

    explore(list(objects.values()))
    for _, value in state.notes:
        if id(value) not in objects and (address := address_of(value)):
            roots[id(value)] = address
            explore([objects.setdefault(id(value), value)])
    # The containers that nothing leads to are those that the trace has made itself.
    notes = [(kind, x) for kind, x in state.notes if id(x) in objects or kind != "container"]
    if lost := [x for _, x in notes if id(x) not in objects]:
        raise UnsavedError(f"it reads a {type(lost[0]).__name__} that cannot be found by name")
    needed = _leading_to(noted, edges)
    numbers = {address: number for number, address in enumerate(needed)}
    return SavedState(
        names,
        {numbers[x]: root for x, root in roots.items() if x in needed},
        [(numbers[start], step, numbers[end]) for start, step, end in edges if end in needed],
        [(kind, numbers[id(x)]) for kind, x in notes],
        list(state.questions),
        _digest(State.of(names, notes, list(state.questions))),
    )


def _steps_from(value: Any, names: Names, is_noted: bool) -> Iterator[Step]:
    kind = type(value)
    if kind.__module__ != "builtins":
        yield "type", None
    if issubclass(kind, type):
        if is_noted:
            yield from (("base", at) for at in range(1, len(bases_of(value))))
            yield from (("member", name) for name in _members_read(value, names))
    elif kind in (dict, OrderedDict):
        is_space = "__name__" in value and "__loader__" in value
        if is_noted or not (is_space or len(value) > _MAX_ENTRIES):
            keys = [key for key in value if type(key) in (str, int)]
            yield from (("entry", key) for key in keys if key in names or not is_space)
    elif kind in (tuple, list):
        if is_noted or len(value) <= _MAX_ENTRIES:
            yield from (("entry", at) for at in range(len(value)))
    elif kind in _PARTS:
        yield from (("attribute", name) for name in _PARTS[kind])
    if issubclass(kind, ModuleType | FunctionType | enum.Enum):
        yield "vars", None


def _members_read(kind: type, names: Names) -> list[str]:
    """Code may use a special method without naming it. Importing a library may add others."""
    return [
        name
        for name, member in namespace_of(kind).items()
        if name in names or (name.startswith("__") and is_implicit(name, member))
    ]


def _leading_to(ends: set[int], edges: list[tuple[int, Step, int]]) -> set[int]:
    starts: dict[int, list[int]] = {}
    for start, _, end in edges:
        starts.setdefault(end, []).append(start)
    found, waiting = set(ends), list(ends)
    while waiting:
        new = set(starts.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found


def _digest(state: State) -> bytes:
    notes, names = state.notes, state.names
    parts = [_described(kind, value, names) for kind, value in notes]
    homes = {home_of(x).partition(".")[0] for kind, x in notes if kind in ("class", "module")}
    homes |= {str(x.get("__name__")).partition(".")[0] for kind, x in notes if kind == "space"}
    parts += [f"{_version(home)}" for home in sorted(homes - {"__main__", "__mp_main__"})]
    parts += [repr(answer) for answer in (*state.questions.values(), state.kinship())]
    return digest("\n".join(parts))


def _described(kind: str, value: Any, names: Names) -> str:
    if kind == "class":
        members = [(x, namespace_of(value)[x]) for x in sorted(_members_read(value, names))]
        return described((bases_of(value), *members))
    if kind == "space":  # A package gets an entry for each of its parts that is imported.
        keys = [x for x in value if x in names and not issubclass(type(value[x]), ModuleType)]
        return repr(sorted(x for x in keys if not is_dynamo_mark(x)))
    if kind == "function":
        return described((value, value.__defaults__, value.__kwdefaults__ is None))
    return described(value.cell_contents) if kind == "cell" else with_contents(value)


def _version(package: str) -> tuple[Any, ...]:
    """What it says of itself, and what its installer has recorded."""
    variables = attributes_of(sys.modules.get(package))
    place = variables.get("__file__")
    if type(place) is not str or package in sys.stdlib_module_names:
        return ()
    folder = os.path.dirname(place.removesuffix(f"{os.sep}__init__.py"))
    recorded = [x for x in installed_in(folder) if x.lower().startswith(f"{package.lower()}-")]
    return described(variables.get("__version__")), *recorded


@functools.cache
def installed_in(folder: str) -> list[str]:
    with suppress(OSError):
        return sorted(name for name in os.listdir(folder or ".") if name.endswith(".dist-info"))
    return []


@functools.cache
def installed() -> list[str]:
    """A question for a trace that has asked which packages there are."""
    return sorted({name for folder in sys.path for name in installed_in(folder)})
