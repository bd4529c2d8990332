"""The Python state that a trace has read and that Dynamo's guards do not cover."""

import abc
import itertools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from operator import is_
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import distributed

from autolayout.capture.likeness import digest
from autolayout.engine.spec.looking import bases_of, home_of, is_mutable_class, namespace_of
from autolayout.support.object_words import Reading
from autolayout.torch_api.dynamo import is_dynamos_own, table_behind, table_version, unpatched

_ABSENT = object()
_CONTAINERS = list, dict, OrderedDict, set
_USUAL = dict, list, tuple, set, int, float, str, bytes


def _autocast_dtypes() -> Any:
    return torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")


def _place_among_ranks() -> Any:
    return distributed.is_initialized() and (distributed.get_rank(), distributed.get_world_size())


def _recursion_limit() -> int:
    return sys.getrecursionlimit()


def _hash_of_text() -> int:
    return hash("text")


# By their `id`: the functions whose results Dynamo takes as constants, and what those follow from.
_QUESTIONS: dict[int, Callable[[], Any]] = {
    id(torch.get_autocast_dtype): _autocast_dtypes,
    id(torch.get_autocast_gpu_dtype): _autocast_dtypes,
    id(sys.getrecursionlimit): _recursion_limit,
    id(hash): _hash_of_text,
} | {
    id(getattr(distributed, name)): _place_among_ranks
    for name in ("is_initialized", "get_rank", "get_world_size")
    if distributed.is_available()
}


class Names:
    """Strings that a trace has met. Only their digests are kept, since one may be a secret."""

    def __init__(self, names: Iterable[str]) -> None:
        self._digests = frozenset(map(digest, names))

    def __contains__(self, name: object) -> bool:
        return type(name) is str and digest(name) in self._digests


class State:
    """Each part is noted when the trace first meets it, which is before the trace reads it.

    Say that the trace calls `scaler.apply(x)`. It meets `scaler`, so the tables of its class and
    of that one's bases are noted. It follows `apply`, so that function's code and defaults are
    noted, and the name "apply" counts as read. Then `holds` is false after `Scaler.apply = ...`,
    and stays true after `Scaler.instances += 1`.
    """

    def __init__(self) -> None:
        self.names = Names(())  # Once the trace has ended.
        self._strings: set[str] = set()
        # Each is a "class", "space" of names, "function", "cell", "container" or "module".
        self.notes: list[tuple[str, Any]] = []
        self.unguarded: list[Any] = []  # Other values that the trace has met without a guard.
        self.questions: dict[Callable[[], Any], Any] = {}  # With their answers.
        self._built_in: set[type] = set()  # The classes that it has met and that cannot change.
        self._seen: dict[tuple[str, int], Any] = {}
        self._classes: list[tuple[dict[str, Any], dict[str, Any]]] = []  # A table, and its copy.
        self._spaces: list[tuple[dict[str, Any], frozenset[str]]] = []  # A table, and its keys.
        self._containers: list[tuple[Any, list[Any]]] = []
        self._values: list[tuple[str, Any, Any]] = []  # How to read one, its holder, and itself.

    @classmethod
    def of(
        cls, names: Names, notes: list[tuple[str, Any]], questions: list[Callable[[], Any]]
    ) -> "State":
        """As if a trace had just read these."""
        state = cls()
        state.questions = dict.fromkeys(questions)
        for kind, value in notes:
            state._note(kind, value)
        state.close({})
        state.names = names
        return state

    def enter(self, code: CodeType, variables: dict[str, Any]) -> None:
        if not is_dynamos_own(variables.get("__name__")):
            self._strings.update(code.co_names, (x for x in code.co_consts if type(x) is str))
            self._note("space", variables)  # A new global would hide a builtin.

    def inline(self, function: FunctionType, is_guarded: bool) -> None:
        """A closure may hold a model, and Dynamo guards one whose source it knows."""
        if not (is_guarded and function.__closure__) and not _is_dynamos(function):
            self._note("function", function)
            for cell in function.__closure__ or ():
                self._note("cell", cell)
            if function.__kwdefaults__:
                self._note("container", function.__kwdefaults__)

    def meet(self, value: Any, is_guarded: bool) -> None:
        kind = type(value)
        self._note_class(kind)
        if question := _QUESTIONS.get(id(value)):
            self.questions[question] = None
        if kind is str:
            self._strings.add(value)
        elif issubclass(kind, type):
            self._note_class(value)
        elif kind is ModuleType and not is_dynamos_own(name := vars(value).get("__name__", "")):
            self._note("space", vars(value))
            if sys.modules.get(name) is value:
                self._note("module", value)
        elif kind is FunctionType and not value.__closure__ and not _is_dynamos(value):
            self._note("space", vars(value))
        elif kind is tuple and is_guarded:
            self._note_nested(value)
        elif not is_guarded and not _holds_dynamos(value):
            if kind in _CONTAINERS:
                self._note("container", value)
            elif kind is not tuple:  # The trace meets its entries too.
                self.unguarded.append(value)

    def _note_nested(self, holder: Any) -> None:
        """Dynamo may guard a tuple by comparing it with itself, which hides a change inside."""
        for value in _contents(holder):
            is_new = type(value) in _CONTAINERS and ("container", id(value)) not in self._seen
            if is_new:
                self._note("container", value)
            if is_new or type(value) is tuple:
                self._note_nested(value)

    def _note_class(self, kind: type) -> None:
        if ("class", id(kind)) not in self._seen and not is_dynamos_own(home_of(kind)):
            self._built_in.update([kind] * (not is_mutable_class(kind)))
            for base in filter(is_mutable_class, bases_of(kind)):
                self._note("class", base)

    def _note(self, kind: str, value: Any) -> None:
        if (kind, id(value)) in self._seen or (kind == "cell" and _is_empty(value)):
            return
        self._seen[kind, id(value)] = value
        self.notes.append((kind, value))
        readings = []
        if kind == "class":
            self._classes.append((table := table_behind(namespace_of(value)), dict(table)))
            readings = ["{}.__mro__"] * (type(value) is type)
        elif kind == "space":
            self._spaces.append((value, frozenset(value)))
        elif kind == "container":
            self._containers.append((value, _contents(value)))
        elif kind == "function":  # A default that is added changes no call that has succeeded.
            defaults = [x for x in ("__defaults__", "__kwdefaults__") if getattr(value, x)]
            readings = [f"{{}}.{name}" for name in ("__code__", *defaults)]
        elif kind == "cell":
            readings = ["{}.cell_contents"]
        else:
            self._values.append(("modules[{}]", vars(value)["__name__"], value))
        self._values += [(x, value, getattr(value, x[3:])) for x in readings]

    def close(self, variables: dict[str, Any]) -> None:
        """The trace has ended. These are its first frame's globals, which only Dynamo writes to."""
        self._seen.clear()
        self.names, self._strings = Names(self._strings), set()
        self.questions = {question: question() for question in self.questions}
        self._spaces = [(x, keys) for x, keys in self._spaces if x is not variables]
        self.notes = [note for note in self.notes if note[1] is not variables]
        self._kinship = self.kinship(self._built_in)
        self._constants: dict[str, Any] = {"modules": sys.modules, "version": table_version}
        self._constants |= {"registrations": abc.get_cache_token, "known": abc.get_cache_token()}
        self._write_tests()

    def kinship(self, others: Iterable[type] = ()) -> list[bool]:
        """Which classes count as subclasses of the abstract ones. `register` can change that."""
        classes = [x for kind, x in self.notes if kind == "class"]
        abstract = [x for x in classes if type(x) is abc.ABCMeta]
        return [issubclass(x, y) for x in (*classes, *_USUAL, *others) for y in abstract]

    def holds(self) -> bool:
        """Whether the trace would read the same now."""
        return self.is_unchanged() or self.holds_where_read()

    def _write_tests(self) -> None:
        """`is_unchanged` runs in each call, so it is one expression without loops."""

        def name(value: Any) -> str:
            self._constants[found := f"c{len(self._constants)}"] = value
            return found

        tests = [f"{x.format(name(holder))} is {name(value)}" for x, holder, value in self._values]
        rest = [f"{name(question)}() == {name(x)}" for question, x in self.questions.items()]
        for container, contents in self._containers:
            is_same = f"{name(_are_same)}({name(container)}, {name(contents)})"
            test = is_same if contents else f"not {name(container)}"
            (tests if _is_watched(container) else rest).append(test)
        self._tables_and_marks = [(x, name(None)) for x, _ in (*self._classes, *self._spaces)]
        readers = ["version"] * len(self._classes) + ["len"] * len(self._spaces)
        pairs = zip(readers, self._tables_and_marks, strict=True)
        glances = [f"{read}({name(table)}) == {mark}" for read, (table, mark) in pairs]
        kinship = ["registrations() == known"] * bool(self._kinship)
        self._values_hold = self._function(tests + rest)
        self.is_unchanged = self._function(tests + rest + glances + kinship)
        self.rest_is_unchanged = self._function(rest + kinship)

    def readings(self) -> list[Reading]:
        """For a watch. They cover all but what `rest_is_unchanged` tests."""
        tables = [x for x, _ in (*self._classes, *self._containers) if _is_watched(x)]
        found: list[Reading] = [("entries", table) for table in tables]
        found += [("size", table) for table, _ in self._spaces]
        for text, holder, _ in self._values:
            found.append((text[3:], holder) if text[0] == "{" else ("entries", sys.modules))
        return found

    def _function(self, tests: list[str]) -> Callable[[], bool]:
        """A cell may have been emptied, or a module removed."""
        body = " and ".join(tests) or "True"
        source = f"def test():\n try: return {body}\n except (ValueError, KeyError): return False"
        exec(source, self._constants)
        return self._constants.pop("test")

    def holds_where_read(self) -> bool:
        """A table may have changed. That counts if the trace may have read the entry."""
        marks = [table_version(x) for x, _ in self._classes] + [len(x) for x, _ in self._spaces]
        if not self._values_hold():
            return False
        if self._kinship and (token := abc.get_cache_token()) != self._constants["known"]:
            if self.kinship(self._built_in) != self._kinship:
                return False
            self._constants["known"] = token
        pairs = zip(self._tables_and_marks, marks, strict=True)
        changed = {id(table) for (table, name), mark in pairs if self._constants[name] != mark}
        for table, then in self._classes:
            now = table.copy() if id(table) in changed else {}
            for name in now.keys() | then.keys() if id(table) in changed else ():
                new, old = now.get(name, _ABSENT), then.get(name, _ABSENT)
                is_other = new is not old and unpatched(new) is not unpatched(old)
                if is_other and (name in self.names or is_implicit(name, new, old)):
                    return False
        for table, keys in self._spaces:
            if id(table) in changed and any(x in self.names for x in keys ^ set(table.copy())):
                return False
        self._constants.update(zip([x for _, x in self._tables_and_marks], marks, strict=True))
        return True


def is_implicit(name: str, *values: Any) -> bool:
    """Whether code may use an entry of a class without naming it, as it does `__call__`."""
    return any(
        hasattr(type(x), "__get__") or (name.startswith("__") and callable(x)) for x in values
    )


def _is_dynamos(function: FunctionType) -> bool:
    return is_dynamos_own(function.__globals__.get("__name__"))


def _holds_dynamos(value: Any) -> bool:
    """Whether it is one of Dynamo's variables, or a container that Dynamo has made for some."""
    if type(value) in (tuple, *_CONTAINERS):
        return any(map(_holds_dynamos, _contents(value)[:8]))
    return is_dynamos_own(home_of(type(value)))


def _is_watched(container: Any) -> bool:
    """An `OrderedDict` keeps its version when its entries are moved."""
    return type(container) is dict or (type(container) is OrderedDict and not container)


def _is_empty(cell: CellType) -> bool:
    return cell == CellType()


def _contents(container: Any) -> list[Any]:
    return list(
        itertools.chain(container, container.values() if isinstance(container, dict) else ())
    )


def _are_same(container: Any, contents: list[Any]) -> bool:
    now = _contents(container)
    return len(now) == len(contents) and all(map(is_, now, contents))
