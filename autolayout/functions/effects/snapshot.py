"""The Python state around a call: noted before it, compared after it, and put back."""

import functools
import logging
import operator
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autolayout.functions.invocation import Invocation
from autolayout.functions.runtime.copies import memory_of, overwrite
from autolayout.hardware.devices import Backend, backend_for
from autolayout.interrupts import own
from autolayout.spec.reach import Binding, attributes_of, is_trusted, package_of
from autolayout.torch_private import gradient_hooks, is_dynamo_mark, storage_id, write_count

_DEPTH = 3  # Containers and objects below a variable, an argument or a module.
_MAX_ENTRIES = 1000  # A larger container is watched, but its entries are not.
_MAX_SAVED_BYTES = 1 << 20
_VALUES = (bool, int, float, complex, str, bytes, type(None), torch.Size, torch.dtype)
_NOT_STATE = (*_VALUES, ModuleType, logging.Logger, torch.Generator, torch.device)
_HOST = backend_for(torch.device("cpu"))


def rng_states(backend: Backend) -> dict[Backend, Tensor]:
    """The states of the default generators of the host and of the computing device."""
    backends = (_HOST,) if backend is _HOST or backend.is_capturing() else (_HOST, backend)
    return {each: each.rng_state() for each in backends}


def restore_rng(states: dict[Backend, Tensor]) -> None:
    for backend, state in states.items():
        backend.set_rng_state(state)


def is_only_worker() -> bool:
    """Whether a change to a global generator must be this thread's. Daemons seldom draw."""
    this = threading.current_thread()
    return all(thread is this or thread.daemon for thread in threading.enumerate())


@dataclass(frozen=True)
class _Watch:
    label: str
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], object] | None
    before: list[Any]
    entry: str = ""  # For a table, which is read as its keys and then its values: an entry's name.

    def name(self) -> str:
        """What has changed, as closely as it can be told."""
        if not self.entry:
            return self.label
        old, new = _as_table(self.before), _as_table(self.read())
        for key in {**old, **new}:
            if key not in old or key not in new or not _same(old[key], new[key]):
                is_name = isinstance(key, str) and key.isidentifier()  # Other keys may be data.
                return self.label + self.entry.format(key) if is_name else self.label
        return self.label

    def changed(self) -> bool:
        now = self.read()
        return len(now) != len(self.before) or not (
            all(map(operator.is_, now, self.before)) or all(map(_same, now, self.before))
        )


def _as_table(flat: list[Any]) -> dict[Any, Any]:
    half = len(flat) // 2
    return dict(zip(flat[:half], flat[half:], strict=True))


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in _VALUES and first == second)


@dataclass(frozen=True)
class _Held:
    tensor: Tensor
    writes: int
    saved: Tensor | None


class Snapshot:
    """With `save_values`, small tensors other than parameters can be put back too.

    `private` tensors, such as copies of arguments, are nobody's state.
    """

    def __init__(
        self,
        bindings: Iterable[Binding],
        call: Invocation,
        save_values: bool = False,
        private: Iterable[Tensor] = (),
    ) -> None:
        self.storages: set[int] = set()
        self.buffers: dict[int, Tensor] = {}  # By storage.
        self.iterator: str | None = None  # One in reach, whose state cannot be read.
        self.distributed = False
        self._save_values = save_values
        self._watches: list[_Watch] = []
        self._held: list[_Held] = []
        self._seen = {id(tensor) for tensor in private}
        for value in (*call.args, *call.kwargs.values()):
            self._add(value, "an argument", _DEPTH + 1)
        self._argument_watches = len(self._watches)
        for binding in bindings:
            self._add_binding(binding)

    def watch_global_generators(self, names: Iterable[str]) -> None:
        """Watch `random` and `numpy.random`, unless a change could well be another thread's."""
        if is_only_worker() or "random" in names:
            self._add_state("the random module", random.getstate, random.setstate)
            self._add_state("numpy.random", np.random.get_state, np.random.set_state)

    def change(self, arguments_only: bool = False) -> str | None:
        """The name of something that has changed, if anything has."""
        watches = self._watches[: self._argument_watches if arguments_only else None]
        return next((watch.name() for watch in watches if watch.changed()), None)

    def was_written(self) -> bool:
        """Whether a tensor in reach was written to."""
        return any(
            write_count(held.tensor) != held.writes
            or (held.saved is not None and _differs(held.tensor, held.saved))
            for held in self._held
        )

    def is_blind(self) -> bool:
        """Whether a write could go unnoticed: large inference tensors keep no count of them."""
        return any(held.saved is None and held.writes < 0 for held in self._held)

    def undo(self) -> bool:
        """Put everything back and return True, or, if something cannot be, touch nothing."""
        if any(watch.write is None and watch.changed() for watch in self._watches) or any(
            held.saved is None and write_count(held.tensor) != held.writes for held in self._held
        ):
            return False
        self.restore_python()
        for held in self._held:
            if held.saved is not None and _differs(held.tensor, held.saved):
                overwrite(held.tensor, held.saved)
        return True

    def restore_python(self) -> None:
        """Put back the variables, attributes and containers."""
        for watch in self._watches:
            if watch.write is not None and watch.changed():
                watch.write(watch.before)

    def _watch(
        self, label: str, read: Callable[[], list[Any]], write: Any, entry: str = ""
    ) -> None:
        self._watches.append(_Watch(label, read, write, read(), entry))

    def _add_binding(self, binding: Binding) -> None:
        if binding.kind != "fixed":
            self._watch(binding.name, lambda: [binding.get()], lambda old: binding.set(old[0]))
        # A library's globals are registries and loggers, whose insides change lazily.
        depth = 1 if binding.in_library and binding.kind == "global" else _DEPTH
        self._add(binding.get(), binding.name, depth)

    def _add_state(self, label: str, get: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        state = get()
        self._watch(label, lambda: [_hashed(get())], lambda _: put(state))

    def _add(self, value: Any, label: str, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, _NOT_STATE) or id(value) in self._seen:
            return
        if issubclass(kind, Tensor):
            self._add_tensor(value, label)
        elif issubclass(kind, nn.Module):
            self._add_module(value)
        elif depth > 0:
            self._seen.add(id(value))
            for child in self._add_holder(value, label):
                self._add(child, label, depth - 1)

    def _add_holder(self, value: Any, label: str) -> Iterable[Any]:
        """Watch a container or an object, and return what it holds."""
        kind = type(value)
        if issubclass(kind, dict):
            return self._add_dict(value, label)
        if issubclass(kind, list | set | deque | bytearray):
            self._watch(label, lambda: list(value), functools.partial(_refill, value))
        elif issubclass(kind, np.ndarray):
            if value.nbytes <= _MAX_SAVED_BYTES and value.flags.writeable:
                self._add_state(label, value.copy, functools.partial(np.copyto, value))
        elif issubclass(kind, random.Random) and kind is not random.SystemRandom:
            self._add_state(label, value.getstate, value.setstate)
        elif issubclass(kind, np.random.RandomState):
            self._add_state(label, value.get_state, value.set_state)
        elif issubclass(kind, np.random.Generator):
            bits = value.bit_generator
            self._add_state(label, lambda: bits.state, functools.partial(setattr, bits, "state"))
        elif issubclass(kind, Iterator):
            self.iterator = label
        elif not issubclass(kind, tuple) and package_of(kind) != "autolayout":
            return self._add_object(value, label)
        holds = issubclass(kind, tuple | list | set | frozenset | deque)
        return list(value) if holds and len(value) <= _MAX_ENTRIES else ()

    def _add_dict(self, value: dict[Any, Any], label: str, entry: str = "[{!r}]") -> Iterable[Any]:
        put_back = functools.partial(_reset, value)
        self._watch(label, lambda: [*value, *dict.values(value)], put_back, entry)
        if len(value) > _MAX_ENTRIES:
            return ()
        return [*dict.values(value), *(key for key in value if isinstance(key, Tensor))]

    def _add_object(self, value: Any, label: str) -> Iterable[Any]:
        if issubclass(type(value), type):
            return () if is_trusted(value) else self._add_class(value, label)
        held = [type(value), *self._add_dict(attributes_of(value), label, ".{}")]
        if hasattr(type(value), "__slots__") and not is_trusted(type(value)):
            members = vars(type(value)).items()
            slots = [name for name, member in members if type(member) is MemberDescriptorType]
            self._watch(
                label,
                lambda: [getattr(value, name, None) for name in slots],
                functools.partial(_assign, value, slots),
            )
            held += self._watches[-1].before
        return held

    def _add_class(self, kind: type, label: str) -> Iterable[Any]:
        members = vars(kind)
        names = [n for n, v in members.items() if n[:2] != "__" and not hasattr(v, "__get__")]
        self._watch(
            label,
            lambda: [members.get(name) for name in names],
            functools.partial(_assign, kind, names),
        )
        return self._watches[-1].before

    def _add_module(self, root: nn.Module) -> None:
        for module in root.modules():
            if id(module) in self._seen:
                continue
            self._seen.add(id(module))
            kind = type(module)
            self.distributed |= any(
                base.__module__.startswith(("torch.distributed", "torch.nn.parallel"))
                for base in kind.__mro__
            )
            label = f"an attribute of {kind.__name__}"
            self.buffers.update({storage_id(b): b for b in module.buffers(recurse=False)})
            self._add(kind, label, 2)
            self._add_dict(vars(module), label, ": {}")
            for name, value in list(vars(module).items()):
                if not issubclass(type(value), _NOT_STATE):
                    self._add(value, f"{label}: {name}", _DEPTH - 1)

    def _add_tensor(self, tensor: Tensor, label: str) -> None:
        self._seen.add(id(tensor))
        if nn.parameter.is_lazy(tensor):
            self._watch(label, lambda: [type(tensor)], None)
            return
        self._watch(f"the autograd state of {label}", functools.partial(_state, tensor), None)
        self._watch(
            f"an attribute of {label}",
            functools.partial(_attributes, tensor),
            functools.partial(_reset, tensor.__dict__),
        )
        self.storages.add(storage_id(tensor))
        saved = None
        if self._save_values and _is_small(tensor):
            saved = memory_of(tensor).clone()
        self._held.append(_Held(tensor, write_count(tensor), saved))


def _state(tensor: Tensor) -> list[Any]:
    # Reading the node of a view that was made without gradients, and written to since, raises.
    try:
        node = tensor.grad_fn
    except own(RuntimeError):
        node = None
    grad = tensor.grad if tensor.is_leaf else None
    hooks = len(gradient_hooks(tensor))
    return [tensor.requires_grad, node, grad, hooks, tensor.retains_grad, storage_id(tensor)]


def _attributes(tensor: Tensor) -> list[Any]:
    own = {name: v for name, v in tensor.__dict__.items() if not is_dynamo_mark(name)}
    return [*own, *own.values()]


def _is_small(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and tensor.numel() * tensor.element_size() <= _MAX_SAVED_BYTES
    )


def _differs(tensor: Tensor, saved: Tensor) -> bool:
    now = memory_of(tensor)
    if now.shape != saved.shape or torch.equal(now, saved):
        return False
    return not bool(((now == saved) | ((now != now) & (saved != saved))).all())


def _hashed(state: Any) -> Any:
    if isinstance(state, np.ndarray):
        return state.tobytes()
    if isinstance(state, tuple | dict):
        parts = state.values() if isinstance(state, dict) else state
        return hash(tuple([part if type(part) is int else _hashed(part) for part in parts]))
    return state


def _assign(holder: Any, names: list[str], values: list[Any]) -> None:
    for name, value in zip(names, values, strict=True):
        if getattr(holder, name, None) is not value:
            setattr(holder, name, value)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _reset(table: dict[Any, Any], flat: list[Any]) -> None:
    table.clear()
    for key, value in _as_table(flat).items():
        table[key] = value
