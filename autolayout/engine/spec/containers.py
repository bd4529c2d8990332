"""Nested arguments and results: what is inside them, and copies with other tensors inside."""

import copy
import dataclasses
import functools
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from autolayout.engine.spec.looking import entries_of, items_of, member_of


def _is_container(kind: type) -> bool:
    is_dataclass = member_of(kind, "__dataclass_fields__") is not None
    is_collection = issubclass(kind, tuple | list | dict | UserDict)
    return (is_collection or is_dataclass) and not issubclass(kind, Tensor)


is_container: Callable[[type], bool] = functools.lru_cache(maxsize=2048)(_is_container)


def children(container: Any) -> list[tuple[Any, Any]]:
    """The key and value of each entry of a container."""
    kind = type(container)
    if issubclass(kind, tuple | list):
        return list(enumerate(container if kind in (tuple, list) else entries_of(container)))
    if issubclass(kind, dict | UserDict):
        return items_of(container)
    return [(f.name, getattr(container, f.name, None)) for f in dataclasses.fields(container)]


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside `value` that is not a container, in order."""
    if not is_container(type(value)):
        yield value
    else:
        for _, child in children(value):
            yield from leaves(child)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors inside `value`, in order, with repeats."""
    if issubclass(type(value), Tensor):
        return [value]
    return [leaf for leaf in leaves(value) if issubclass(type(leaf), Tensor)]


def distinct_tensors(value: Any) -> list[Tensor]:
    """The tensors inside `value`, in order, each once."""
    return list({id(tensor): tensor for tensor in tensors_in(value)}.values())


def outline(value: Any) -> Any:
    """The types and keys of the containers in `value`, without the leaves."""
    if not is_container(type(value)):
        return None
    return type(value), [(key, outline(child)) for key, child in children(value)]


def swap_tensors(value: Any, replacements: dict[int, Tensor]) -> Any:
    """`value` with each tensor whose `id` is a key replaced."""
    return map_tensors(value, lambda tensor: replacements.get(id(tensor), tensor))


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`value` with `change` applied to its tensors. Unchanged containers are not copied."""
    kind = type(value)
    if issubclass(kind, Tensor):
        return change(value)
    if not is_container(kind):
        return value
    changed = {
        key: new for key, old in children(value) if (new := map_tensors(old, change)) is not old
    }
    if not changed:
        return value
    if isinstance(value, tuple):
        items = [changed.get(index, item) for index, item in children(value)]
        return getattr(kind, "_make", kind)(items)
    twin = copy.copy(value)
    for key, new in changed.items():
        if isinstance(twin, list | dict | UserDict):
            twin[key] = new
        else:
            object.__setattr__(twin, key, new)  # The dataclass may be frozen.
    return twin
