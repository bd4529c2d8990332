"""One piece of Python state as it once was: whether it has changed, and how to put it back."""

import functools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from autolayout.engine.spec.looking import entries_of, items_of, namespace_of, slot_value
from autolayout.engine.spec.reach import Binding
from autolayout.support.interrupts import own
from autolayout.torch_api.dynamo import is_dynamo_mark
from autolayout.torch_api.modes import without_subclasses
from autolayout.torch_api.tensors import gradient_hooks, storage_id

VALUES = frozenset({bool, int, float, complex, str, bytes, type(None), torch.Size, torch.dtype})

_MAX_SAVED_BYTES = 1 << 20

Items = Iterable[tuple[Any, Any]]


class State:
    """`read` gives values that compare by identity. `write` takes what it gave at first."""

    def __init__(
        self, read: Callable[[], list[Any]], write: Callable[[list[Any]], object] | None = None
    ) -> None:
        self.read, self.write, self.before = read, write, read()

    def has_changed(self) -> bool:
        now = self.read()
        return len(now) != len(self.before) or not (
            all(map(operator.is_, now, self.before)) or all(map(_same, now, self.before))
        )

    def changed_names(self) -> list[str]:
        return []


class Table(State):
    """Values by their keys."""

    def __init__(self, items: Callable[[], Items], write: Callable[[Items], object]) -> None:
        super().__init__(lambda: [x for item in items() for x in item], lambda x: write(_items(x)))

    def items(self) -> Items:
        return _items(self.before)

    def changed_names(self) -> list[str]:
        """Other keys than names may be data, which a stored reason must not hold."""
        old, new = (
            {key: x for key, x in _items(flat) if type(key) is str and key.isidentifier()}
            for flat in (self.before, self.read())
        )
        return [x for x in old | new if x not in old or x not in new or not _same(old[x], new[x])]


def of_variable(binding: Binding) -> State:
    return State(lambda: [binding.get()], lambda old: binding.set(old[0]))


def of_dict(table: dict[Any, Any]) -> Table:
    base: Any = OrderedDict if issubclass(type(table), OrderedDict) else dict

    def write(items: Items) -> None:
        base.clear(table)
        for key, value in items:
            base.__setitem__(table, key, value)

    return Table(lambda: items_of(table), write)


def of_attributes(table: Any, holder: Any = None) -> Table:
    """A `__dict__`, without what Python and Dynamo note there. A class's needs its `holder`."""

    def items() -> Items:
        pairs = items_of(table) if holder is None else list(table.items())
        return [pair for pair in pairs if not _is_a_note(pair[0])]

    def write(old: Items) -> None:
        before = dict(old)
        for name in dict(items()).keys() - before.keys():
            table.pop(name) if holder is None else type.__delattr__(holder, name)
        for name, value in before.items():
            if name not in table or table[name] is not value:
                table.update({name: value}) if holder is None else type.__setattr__(
                    holder, name, value
                )

    return Table(items, write)


def of_class(kind: type) -> Table:
    return of_attributes(namespace_of(kind), kind)


def of_slots(value: Any, slots: dict[str, Any]) -> Table:
    def write(items: Items) -> None:
        for name, old in items:
            if slot_value(member := slots[name], value) is not old:
                member.__delete__(value) if old is member else member.__set__(value, old)

    return Table(lambda: [(name, slot_value(x, value)) for name, x in slots.items()], write)


def of_collection(collection: Any) -> State:
    """A list, a set or a deque."""
    base: Any = next(base for base in (list, set, deque) if issubclass(type(collection), base))

    def write(entries: list[Any]) -> None:
        base.clear(collection)
        (set.update if base is set else base.extend)(collection, entries)

    return State(lambda: entries_of(collection), write)


def of_array(array: np.ndarray) -> State:
    """Only a small one can be put back."""
    write = None
    if array.nbytes <= _MAX_SAVED_BYTES:
        write = functools.partial(lambda saved, _: np.copyto(array, saved), array.copy())
    return State(lambda: [xxhash.xxh3_128_digest(array.ravel("K").view(np.uint8).data)], write)


def of_generator(generator: Any) -> State:
    """One of NumPy's: a `RandomState` or a `BitGenerator`."""
    get: Callable[[], Any]
    if issubclass(type(generator), np.random.RandomState):
        get, put = functools.partial(generator.get_state, legacy=False), generator.set_state
    else:
        get, put = lambda: generator.state, functools.partial(setattr, generator, "state")
    saved = get()
    return State(lambda: _flat(get()), lambda _: put(saved))


def of_autograd(tensor: Tensor) -> State:
    def read() -> list[Any]:
        # Reading the node of a view that was made without gradients, and written to since, raises.
        try:
            node = tensor.grad_fn
        except own(RuntimeError):
            node = None
        grad = tensor.grad if tensor.is_leaf else None
        hooks = len(gradient_hooks(tensor))
        return [tensor.requires_grad, node, grad, hooks, tensor.retains_grad, storage_id(tensor)]

    def read_plainly() -> list[Any]:
        with without_subclasses():
            return read()

    return State(read if type(tensor) in (Tensor, torch.nn.Parameter) else read_plainly)


def _items(flat: list[Any]) -> Items:
    return zip(flat[::2], flat[1::2], strict=True)


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in VALUES and first == second)


def _is_a_note(name: Any) -> bool:
    return type(name) is str and (name[:2] == "__" == name[-2:] or is_dynamo_mark(name))


def _flat(state: Any) -> list[Any]:
    if isinstance(state, dict):
        return [x for part in state.values() for x in _flat(part)]
    return [state.tobytes() if isinstance(state, np.ndarray) else state]
