"""The words in CPython's memory that change whenever an object does, in a way that matters to us.

It needs the version that each dict has up to Python 3.13. A trial tells whether that is reliable.
"""

import ctypes
import functools
import sys
from collections import OrderedDict
from typing import Any

import torch

# What is read of an object: its "type", its "attributes", its "entries", the "size" of a dict, its
# whole "value", or else the member of this name. Whoever names a member must keep its value alive.
# A name that starts with "&" is that of a pointer in C, which Python shows as an integer.
Reading = tuple[str, Any]

_WORD = 8
_TYPE, _SIZE, _VERSION = _WORD, 2 * _WORD, 3 * _WORD
_TABLES = dict, OrderedDict
_CONSTANTS = type(None), bool, int, float, str, bytes, torch.dtype, torch.device

_offsets: dict[tuple[type, str], int] = {}


def word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


def has_words(how: str, value: Any) -> bool:
    """Whether such a reading of an object of this kind can be told by its memory."""
    if how == "entries":
        return type(value) in (*_TABLES, tuple)
    return is_constant(value) if how == "value" else True


def addresses_of(how: str, value: Any) -> list[int] | None:
    """While the words there stay as they are, so does the reading. None if there are no such.

    >>> table = {}
    >>> (address,) = addresses_of("size", table)
    >>> table["key"] = 1
    >>> word_at(address)
    1
    """
    if not has_words(how, value):
        return None
    if how in ("entries", "value"):
        return [id(value) + _VERSION] * (type(value) in _TABLES)
    if how in ("type", "size"):
        return [id(value) + (_TYPE if how == "type" else _SIZE)]
    if how == "attributes":
        address = _address_of_attributes()(value)
        return [id(value) + _TYPE, address] if address else None
    if (key := (type(value), how)) not in _offsets:
        word = getattr(value, how[1:]) if how[0] == "&" else id(getattr(value, how))
        places = range(_SIZE, type(value).__basicsize__, _WORD)
        found = [at for at in places if word_at(id(value) + at) == word]
        if len(found) != 1:
            return None
        _offsets[key] = found[0]
    return [id(value) + _offsets[key]]


@functools.cache
def _address_of_attributes() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)
    return prototype(("_PyObject_GetDictPtr", ctypes.pythonapi))


@functools.cache
def are_reliable() -> bool:
    """Whether each way to change an object shows in its words, in this build of Python."""
    is_usual = sys.implementation.name == "cpython" and object.__basicsize__ == 2 * _WORD
    if not is_usual or sys.version_info >= (3, 14):
        return False
    holder: Any = type("Holder", (), {})()
    table, ordered = vars(holder), OrderedDict[int, int]()

    def shows(change: Any, *readings: Reading) -> bool:
        addresses = [x for reading in readings for x in addresses_of(*reading) or ()]
        before = list(map(word_at, addresses))
        change()
        return list(map(word_at, addresses)) != before

    def assign() -> None:
        holder.member = []

    return (
        all(shows(assign, ("entries", table)) for _ in range(100))  # Python specialises hot code.
        and shows(lambda: delattr(holder, "member"), ("entries", table))
        and shows(lambda: ordered.update({1: 1}), ("entries", ordered))
        and shows(lambda: table.update(other=1), ("size", table))
        and shows(lambda: setattr(holder, "__dict__", {}), ("attributes", holder))
        and shows(lambda: setattr(holder, "__class__", type("Other", (), {})), ("type", holder))
    )
