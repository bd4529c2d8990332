"""The Python state that a trace has read and that Dynamo's guards do not cover."""

import abc
import itertools
import sys
from collections.abc import Callable, Iterable
from operator import is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import distributed

from autolayout.engine.spec.looking import bases_of, is_mutable_class, namespace_of
from autolayout.torch_api.tracing.frames import unpatched

_PARTS = ("__code__", "__defaults__", "__kwdefaults__")
_ABSENT = object()


def _autocast_dtypes() -> Any:
    return torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")


def _place_among_ranks() -> Any:
    return distributed.is_initialized() and (distributed.get_rank(), distributed.get_world_size())


# By their `id`: the functions whose results Dynamo takes as constants, and what those follow from.
_QUESTIONS: dict[int, Callable[[], Any]] = {
    id(torch.get_autocast_dtype): _autocast_dtypes,
    id(torch.get_autocast_gpu_dtype): _autocast_dtypes,
    id(sys.getrecursionlimit): sys.getrecursionlimit,
} | {
    id(getattr(distributed, name)): _place_among_ranks
    for name in ("is_initialized", "get_rank", "get_world_size")
    if distributed.is_available()
}


class State:
    """Each part is noted when the trace first meets it, which is before the trace reads it.

    Say that the trace calls `scaler.apply(x)`. It meets `scaler`, so the tables of its class and
    of that one's bases are noted. It follows `apply`, so that function's code and defaults are
    noted, and the name "apply" counts as read. Then `holds` is false after `Scaler.apply = ...`,
    and stays true after `Scaler.instances += 1`.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._classes: list[tuple[Any, dict[str, Any]]] = []  # A live table, and its copy.
        self._spaces: list[tuple[dict[str, Any], frozenset[str]]] = []  # A table, and its keys.
        self._containers: list[tuple[Any, list[Any]]] = []
        self._modules: dict[str, Any] = {}
        self._answers: dict[Callable[[], Any], Any] = {}
        self._holders: list[Any] = []
        self._attributes: list[str] = []
        self._values: list[Any] = []

    def enter(self, code: CodeType, variables: dict[str, Any]) -> None:
        if self._is_new(code):
            self._names.update(code.co_names, (x for x in code.co_consts if type(x) is str))
            self._note_space(variables)  # A new global would hide a builtin.

    def inline(self, function: FunctionType, is_guarded: bool) -> None:
        """A closure may hold a model, and Dynamo guards one whose source it knows."""
        if not (is_guarded and function.__closure__) and self._is_new(function):
            for name in _PARTS:
                self._note_attribute(function, name)
            for cell in function.__closure__ or ():
                self._note_attribute(cell, "cell_contents")
            if function.__kwdefaults__:
                self._note_container(function.__kwdefaults__)

    def meet(self, value: Any, is_guarded: bool) -> None:
        kind = type(value)
        self._note_class(kind)
        if question := _QUESTIONS.get(id(value)):
            self._answers[question] = None
        if kind is str:
            self._names.add(value)
        elif issubclass(kind, type):
            self._note_class(value)
            if kind is abc.ABCMeta and value.__module__ not in ("collections.abc", "numbers"):
                self._answers[abc.get_cache_token] = None  # Imports keep adding to those two.
        elif kind is ModuleType:
            self._note_space(vars(value))
            if sys.modules.get(name := vars(value).get("__name__", "")) is value:
                self._modules[name] = value
        elif kind is FunctionType and not value.__closure__:
            self._note_space(vars(value))
        elif not is_guarded and kind in (list, dict, set):
            self._note_container(value)

    def _is_new(self, value: Any) -> bool:
        if id(value) in self._seen:
            return False
        self._seen[id(value)] = value
        return True

    def _note_class(self, kind: type) -> None:
        if is_mutable_class(kind) and self._is_new(kind):
            self._classes.append((table := namespace_of(kind), dict(table)))
            for base in bases_of(kind):
                self._note_class(base)
            if type(kind) is type:
                self._note_attribute(kind, "__mro__")

    def _note_space(self, table: dict[str, Any]) -> None:
        if self._is_new(table):
            self._spaces.append((table, frozenset(table)))

    def _note_container(self, container: Any) -> None:
        if self._is_new(container):
            self._containers.append((container, _contents(container)))

    def _note_attribute(self, holder: Any, name: str) -> None:
        try:
            value = getattr(holder, name)
        except ValueError:  # An empty cell.
            return
        self._holders.append(holder)
        self._attributes.append(name)
        self._values.append(value)

    def close(self, variables: dict[str, Any]) -> None:
        """The trace has ended. These are its first frame's globals, to which Dynamo has added."""
        self._seen.clear()
        self._answers = {question: question() for question in self._answers}
        self._spaces = [(x, frozenset(x) if x is variables else keys) for x, keys in self._spaces]
        self._quick = self._glance(
            [copy for _, copy in self._classes], [x for _, x in self._spaces]
        )

    def holds(self) -> bool:
        """Whether the trace would read the same now. It runs in each call."""
        try:
            values = map(getattr, self._holders, self._attributes)
            if not all(map(is_, values, self._values)):
                return False
        except ValueError:  # A cell was emptied.
            return False
        if not all(map(is_, map(sys.modules.get, self._modules), self._modules.values())):
            return False
        if any(question() != answer for question, answer in self._answers.items()):
            return False
        views, entries, tables, sizes = self._quick
        if list(map(len, tables)) == sizes and all(
            map(is_, itertools.chain.from_iterable(views), entries)
        ):
            return True
        return self._holds_where_read()

    def _holds_where_read(self) -> bool:
        """Something has changed in a table. It counts if the trace may have read it."""
        for container, contents in self._containers:
            if not _are_same(_contents(container), contents):
                return False
        classes = [table.copy() for table, _ in self._classes]
        spaces = [frozenset(table.copy()) for table, _ in self._spaces]
        for now, (_, then) in zip(classes, self._classes, strict=True):
            for name in now.keys() | then.keys():
                new, old = (unpatched(table.get(name, _ABSENT)) for table in (now, then))
                if new is not old and (name in self._names or _is_implicit(name, new, old)):
                    return False
        for keys, (_, earlier) in zip(spaces, self._spaces, strict=True):
            if not self._names.isdisjoint(keys ^ earlier):
                return False
        self._quick = self._glance(classes, spaces)
        return True

    def _glance(
        self, classes: list[dict[str, Any]], spaces: list[frozenset[str]]
    ) -> tuple[list[Any], list[Any], list[Any], list[int]]:
        """What shows in one pass that the tables are still like these copies of them."""
        views = [table.values() for table, _ in self._classes]
        entries = [value for copy in classes for value in copy.values()]
        tables = [table for table, _ in (*self._classes, *self._spaces)]
        sizes = [len(copy) for copy in (*classes, *spaces)]
        for container, contents in self._containers:
            views += _views(container) if contents else []
            entries += contents
            tables.append(container)
            sizes.append(len(contents) // len(_views(container)))
        return views, entries, tables, sizes


def _is_implicit(name: str, *values: Any) -> bool:
    """Whether code may use an entry of a class without naming it, as it does `__call__`."""
    return any(
        hasattr(type(x), "__get__") or (name.startswith("__") and callable(x)) for x in values
    )


def _views(container: Any) -> list[Iterable[Any]]:
    return [container, container.values()] if type(container) is dict else [container]


def _contents(container: Any) -> list[Any]:
    return list(itertools.chain(*_views(container)))


def _are_same(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))
