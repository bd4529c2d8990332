"""The Python state that a run can reach: noted before the run gets at it, and compared after it.

What the running code names is followed to any depth. For `stats["train"].steps += 1` that is the
global `stats`, all its entries, and their attribute `steps`. Other attributes can be reached only
by a computed name, and are followed a short way.
"""

import contextvars
import functools
import gc
import logging
import re
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autolayout.engine.spec.containers import tensors_in
from autolayout.engine.spec.looking import (
    attributes_of,
    bases_of,
    entries_of,
    home_of,
    member_of,
    namespace_of,
    slots_of,
)
from autolayout.engine.spec.reach import Binding, global_names, is_trusted, package_of
from autolayout.functions.effects import state
from autolayout.functions.effects.safe_calls import hides_state, is_safe_call
from autolayout.functions.effects.state import VALUES, State, Table
from autolayout.functions.effects.stores import imports_in
from autolayout.functions.invocation import Invocation
from autolayout.torch_api.modules import module_parts, scripted_code
from autolayout.torch_api.tensors import storage_id

_NAMED, _UNNAMED = sys.maxsize, 3  # Depths, in containers and objects.
_MAX_UNNAMED_ENTRIES = 1000
_MAX_OBJECTS = 200_000
_MAX_ARRAY_BYTES = 1 << 28
_LOGGERS_OWN = ("_cache", "manager", "parent", "handlers")
_NOT_STATE = (torch.device, np.generic, CodeType)
_SETS_BY_NAME = frozenset({"setattr", "delattr", "vars", "globals"})
_GETS_BY_NAME = frozenset({"getattr", "__dict__", "attrgetter"})
_CACHED = type(functools.lru_cache(len))
_SCRIPTED_EFFECTS = re.compile(r"prim::(Print|SetAttr)|\^\w+\(")  # The last is a call of Python.
_KEY, _ATTRIBUTE, _OF_MODULE = "[{!r}]", ".{}", ": {}"


@dataclass
class _Entry:
    state: State
    label: str
    form: str  # Of the name of a part.
    is_named: bool = False


class Snapshot:
    """It starts from the arguments and some variables, and grows with the code that runs."""

    def __init__(self, bindings: Iterable[Binding], call: Invocation) -> None:
        self.storages: set[int] = set()
        self.buffers: dict[int, Tensor] = {}  # By storage.
        self.hidden: str | None = None  # Something named whose state cannot be compared.
        self.exposed: list[State] = []  # Named arrays and lazy tensors: no change can be stopped.
        self.distributed = False
        # Of the functions under `functools.lru_cache`, and others that hand out what they keep.
        self.cached: set[CodeType] = {threading.current_thread.__code__}
        self._names: set[str] = set()  # All that the code so far mentions.
        self._computes_names = False
        self._entries: dict[Any, _Entry] = {}
        self._seen: dict[int, tuple[int, Any]] = {}  # How deep each object was followed.
        self._unnamed: dict[str, list[tuple[Any, str]]] = defaultdict(list)  # By attribute.
        self._waiting = [(each.get(), each.name, _UNNAMED) for each in bindings]
        self._waiting += [(x, "an argument", _NAMED) for x in (*call.args, *call.kwargs.values())]
        self._follow()

    def add(self, value: Any, label: str) -> None:
        self._waiting.append((value, label, _NAMED))
        self._follow()

    def enter(self, code: CodeType, variables: dict[str, Any] | None) -> None:
        """Note what some code can reach, before it runs. Torch's own comes without its globals."""
        names = {*code.co_names, *(x for x in code.co_consts if type(x) is str)}
        self._computes_names |= not _SETS_BY_NAME.isdisjoint(code.co_names)
        for name in names - self._names:
            self._waiting += [(*each, _NAMED) for each in self._unnamed.pop(name, ())]
        self._names |= names
        if variables is not None:
            self._computes_names |= not _GETS_BY_NAME.isdisjoint(code.co_names)
            self._add_globals(code, variables, names)
        self._follow()

    def holds(self, value: Any) -> bool:
        """Whether an object is known to have been there before the run."""
        return id(value) in self._seen

    def change(self, is_alone: bool) -> str | None:
        """The name of something that has changed, unless only another thread can have done that."""
        is_any = self._computes_names or is_alone
        for entry in self._entries.values():
            if (is_any or entry.is_named) and entry.state.has_changed():
                names = entry.state.changed_names()
                if not is_any and entry.form in (_ATTRIBUTE, _OF_MODULE):
                    names = [name for name in names if name in self._names]
                    if not names:
                        continue
                return entry.label + (entry.form.format(names[0]) if names else "")
        return None

    def has_lost_a_tensor(self) -> bool:
        """Whether one was replaced, as that of a cache is in each step."""
        changed = [x.state for x in self._entries.values() if x.state.has_changed()]
        return any(
            set(map(id, tensors_in(each.before))) - set(map(id, tensors_in(each.read())))
            for each in changed
        )

    def restore(self) -> None:
        """Put back the variables, attributes and containers. Only a thread that is alone may."""
        for each in [entry.state for entry in self._entries.values()]:
            if each.write is not None and each.has_changed():
                each.write(each.before)

    def _note(
        self, key: Any, label: str, depth: int, make: Callable[[], Any], form: str = ""
    ) -> Any:
        """The state under a key, as it was when it was first met."""
        if key not in self._entries:
            self._entries[key] = _Entry(make(), label, form)
        self._entries[key].is_named |= depth == _NAMED
        return self._entries[key].state

    def _add_globals(self, code: CodeType, variables: dict[str, Any], names: set[str]) -> None:
        named, home = global_names(code), str(variables.get("__package__") or "").split(".")
        packages = [".".join(home[: at + 1]) for at in range(len(home))] * imports_in(code)
        for name in names.union(variables) if "globals" in named else names:
            if name in named or name in variables:
                make = functools.partial(state.of_variable, Binding(name, variables, "global"))
                (value,) = self._note((id(variables), name), name, _NAMED, make).before
                self._waiting.append((value, name, _NAMED if name in named else _UNNAMED))
                if type(value) is ModuleType and package_of(value) in sys.stdlib_module_names:
                    held = [(vars(value).get(x), x, _NAMED) for x in names - {"modules"}]
                    self._waiting += [x for x in held if type(x[0]) in (list, dict, set)]
            for whole in (name, *(f"{package}.{name}" for package in packages)):
                if whole in sys.modules:  # It may be imported, or be taken from `sys.modules`.
                    self._waiting.append((sys.modules[whole], name, _NAMED))
        if "modules" in names or "globals" in named:
            self._note(id(variables), "the globals", _NAMED, lambda: state.of_attributes(variables))
        if "random" in names:
            self._waiting.append((np.random.random, "numpy.random", _NAMED))

    def _follow(self) -> None:
        while self._waiting:
            value, label, depth = self._waiting.pop()
            kind = type(value)
            if kind in VALUES or issubclass(kind, _NOT_STATE):
                continue
            if self._seen.get(id(value), (-1,))[0] >= depth:
                continue
            if len(self._seen) >= _MAX_OBJECTS:
                self._hide(f"{label}, which is too large to watch", _NAMED)
                self._waiting.clear()
                return
            self._seen[id(value)] = depth, value
            if issubclass(kind, Tensor):
                self._add_tensor(value, label, depth)
            elif issubclass(kind, nn.Module):
                self._add_module(value, depth)
            elif depth > 0:
                inside = [x for x in self._inside(value, label, depth) if type(x) not in VALUES]
                if depth == _NAMED or len(inside) <= _MAX_UNNAMED_ENTRIES:
                    self._waiting += [(x, label, depth - (depth < _NAMED)) for x in inside]

    def _inside(self, value: Any, label: str, depth: int) -> Iterable[Any]:
        """Note the state of an object. Returns what it holds, other than in attributes."""
        kind, note = type(value), functools.partial(self._note, id(value), label, depth)
        if issubclass(kind, ModuleType):
            return self._add_python_module(value, label, depth)
        if issubclass(kind, type):
            return self._add_class(value, label, depth)
        if package_of(value if kind is FunctionType else kind) == "autolayout" or (
            "_autolayout" in attributes_of(value)
        ):
            return [attributes_of(value).get("__wrapped__")]
        self._add_attributes(value, label, depth)
        if kind is _CACHED and type(inner := vars(value).get("__wrapped__")) is FunctionType:
            self.cached.add(inner.__code__)
        if kind is FunctionType:
            return self._add_closure(value, depth)
        if issubclass(kind, dict):
            return note(lambda: state.of_dict(value), _KEY).before
        if issubclass(kind, list | set | deque):
            return note(lambda: state.of_collection(value)).before
        if issubclass(kind, np.ndarray):
            self._add_array(value, label, depth)
        elif kind in (bytearray, memoryview):
            self.exposed += [note(lambda: State(lambda: [bytes(value)]))] * (depth == _NAMED)
        elif kind is contextvars.ContextVar:
            return note(lambda: State(lambda: [value.get(None)])).before
        elif issubclass(kind, np.random.RandomState | np.random.BitGenerator):
            note(lambda: state.of_generator(value))
        elif (held := _parts_of(value)) is not None:
            return held
        else:
            self._hide(label, depth)
        return ()

    def _hide(self, label: str, depth: int) -> None:
        if depth == _NAMED:
            self.hidden = self.hidden or label

    def _add_attribute(self, name: Any, value: Any, label: str, depth: int, short: int) -> None:
        """Follow it as far as its holder once some code names it, and till then a `short` way."""
        if type(value) in VALUES:
            return
        if depth == _NAMED and type(name) is str:
            if name in self._names or name[:2] == "__" == name[-2:]:
                self._waiting.append((value, label, depth))
                return
            self._unnamed[name].append((value, label))
        if short:
            self._waiting.append((value, label, min(depth, short) - 1))

    def _add_attributes(self, value: Any, label: str, depth: int, form: str = _ATTRIBUTE) -> None:
        kind, table = type(value), attributes_of(value)
        tables: list[Table] = []
        if issubclass(kind, threading.local):
            table = threading.local.__getattribute__(value, "__dict__")
        if table or kind.__dictoffset__ or issubclass(kind, threading.local):
            make = functools.partial(state.of_attributes, table)
            tables.append(self._note((id(value), "."), label, depth, make, form))
        if slots := slots_of(value):
            make = functools.partial(state.of_slots, value, slots)
            tables.append(self._note((id(value), "slots"), label, depth, make, form))
        for name, held in [item for each in tables for item in each.items()]:
            if issubclass(kind, logging.Logger) and name in _LOGGERS_OWN:
                continue
            its_label = label + form.format(name) if form == _OF_MODULE else label
            self._add_attribute(name, held, its_label, depth, _UNNAMED)
        self._waiting += [(x, label, depth) for x in (kind, table.get("__wrapped__"))]

    def _add_python_module(self, module: ModuleType, label: str, depth: int) -> list[Any]:
        if package_of(module) == "ctypes":
            self._hide(label, depth)
        if not is_trusted(module):
            make = functools.partial(state.of_attributes, attributes_of(module))
            for name, value in self._note(id(module), label, depth, make, _ATTRIBUTE).items():
                self._add_attribute(name, value, label, depth, 0)
        return []

    def _add_class(self, kind: type, label: str, depth: int) -> Iterable[Any]:
        if not is_trusted(kind):
            self._note(id(kind), label, depth, lambda: state.of_class(kind), _ATTRIBUTE)
            for name, member in list(namespace_of(kind).items()):
                is_method = member_of(type(member), "__get__") is not None
                if is_method or name[:2] != "__":
                    self._add_attribute(name, member, label, depth, 0 if is_method else _UNNAMED)
        return bases_of(kind)[1:]

    def _add_closure(self, function: FunctionType, depth: int) -> list[Any]:
        """A function's globals are noted when it runs."""
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            make = functools.partial(state.of_variable, Binding(name, cell, "cell"))
            self._waiting.append((self._note(id(cell), name, depth, make).before[0], name, depth))
        return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]

    def _add_array(self, value: Any, label: str, depth: int) -> None:
        array = np.asarray(value)
        if array.dtype.hasobject or (array.flags.writeable and array.nbytes > _MAX_ARRAY_BYTES):
            self._hide(label, depth)
        elif array.flags.writeable and (depth == _NAMED or array.nbytes <= _MAX_ARRAY_BYTES >> 8):
            noted = self._note(id(value), label, depth, lambda: state.of_array(array))
            self.exposed += [noted] * (depth == _NAMED)

    def _add_module(self, module: nn.Module, depth: int) -> None:
        kind, label = type(module), f"an attribute of {type(module).__name__}"
        self.distributed |= any(
            home_of(base).startswith(("torch.distributed", "torch.nn.parallel"))
            for base in bases_of(kind)
        )
        children, parameters, buffers, _ = module_parts(module)
        self.buffers |= {storage_id(buffer): buffer for buffer in buffers if buffer is not None}
        self._add_attributes(module, label, max(depth, _UNNAMED), _OF_MODULE)
        self._waiting += [(x, label, depth) for x in (*children, *parameters, *buffers)]
        if _SCRIPTED_EFFECTS.search(scripted_code(module)):
            self._hide("a scripted module", depth)

    def _add_tensor(self, tensor: Tensor, label: str, depth: int) -> None:
        if issubclass(type(tensor), nn.UninitializedParameter | nn.UninitializedBuffer):
            make = functools.partial(State, lambda: [type(tensor)])
            self.exposed.append(self._note(id(tensor), label, depth, make))
            return
        self._note(
            id(tensor), f"the autograd state of {label}", depth, lambda: state.of_autograd(tensor)
        )
        self._add_attributes(tensor, f"an attribute of {label}", depth)
        self.storages.add(storage_id(tensor))


def _parts_of(value: Any) -> Iterable[Any] | None:
    """What an object holds that cannot itself change. None if it has state that we cannot read."""
    kind: Any = type(value)
    if issubclass(kind, tuple | frozenset):
        return entries_of(value)
    if kind in (MethodType, staticmethod, classmethod, property, type(vars(type))):
        return gc.get_referents(value)
    if kind in (BuiltinFunctionType, MethodWrapperType):
        return [value.__self__]
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    if kind is np.random.Generator:
        return [value.bit_generator]
    if kind is _CACHED:  # Filling a cache is no effect, but changing what it holds is.
        held = [x for x in gc.get_referents(value) if x is not attributes_of(value)]
        return [y for x in held for y in (list(x.values()) if type(x) is dict else [x])]
    if issubclass(kind, functools.partial):  # No profiler is told of a call that C makes.
        is_unseen = type(value.func) is BuiltinFunctionType and not is_safe_call(value.func)
        return None if is_unseen else [value.func, *value.args, *value.keywords.values()]
    is_iterator = type(member_of(kind, "__next__")) not in (type(None), FunctionType)
    if (
        is_iterator
        or kind in weakref.ProxyTypes
        or hides_state(kind)
        or _SCRIPTED_EFFECTS.search(scripted_code(value))
    ):
        return None
    return ()
