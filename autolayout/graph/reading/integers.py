"""Recognises the operators on integers and booleans of which models make masks and positions."""

from typing import Any

import torch

from autolayout.graph import nodes
from autolayout.graph.nodes import Node
from autolayout.graph.sizes import Open
from autolayout.layers.integers import DTYPES, OPERATORS

_CASTS = ("to", "bool", "long", "float", "type_as")
_FILLS = {"new_ones": 1, "new_zeros": 0, "ones": 1, "zeros": 0}


def recognised(name: str, args: Any, kwargs: Any, plain: Node) -> Node | None:
    """`plain` is the call by torch."""
    is_cast = name in _CASTS and plain.dtype == torch.float32
    if not (is_cast or plain.dtype in DTYPES) or not all(x.form for x in plain.inputs):
        return None
    if plain.op.copies_first and plain.inputs[0].dtype == torch.bool:
        return None  # Torch may refuse to cast its result.
    found = _operation(name.strip("_"), args, kwargs, plain.dtype)
    if found is None or any(x and x.dtype not in DTYPES for x in found[1]):
        return None
    return Node(plain.name, *found, plain.form, plain=plain, fused=[name])


def _is_integer(value: Any) -> bool:
    if type(value) is Open:
        return value.kind is int
    return type(value) in (int, bool) and abs(value) < 2**62


def _operation(name: str, args: Any, kwargs: Any, dtype: Any) -> tuple[Any, list[Any]] | None:
    first = args[0] if args and type(args[0]) is Node else None
    if kwargs.get("requires_grad") or kwargs.get("pin_memory") or "out" in kwargs:
        return None
    if name in _FILLS:
        return nodes.Integers("add", _FILLS[name]), [None, None]
    if name == "arange" and args and all(map(_is_integer, args)):
        start, _, step = (*([0] * (len(args) == 1)), *args, 1)[:3]
        is_usual = kwargs.keys() <= {"device", "dtype"} and dtype == torch.int64
        return (nodes.Integers("add", start, step), [None, None]) if is_usual else None
    if first is None:
        return None
    if name in _CASTS:
        return nodes.Integers("add"), [first, None]
    if name == "invert":
        return nodes.Integers("xor", 1 if dtype == torch.bool else -1), [first, None]
    if name in ("gather", "getitem"):
        return _taking(name, first, *args[1:], **kwargs)
    if name not in OPERATORS[:-1] or len(args) != 2 or kwargs:
        return None
    if name == "sub" and any(type(x) is bool or getattr(x, "dtype", 0) == torch.bool for x in args):
        return None  # Torch refuses it, but not as it captures.
    if type(args[1]) is Node:
        return nodes.Integers(name), list(args)
    return (nodes.Integers(name, args[1]), [first, None]) if _is_integer(args[1]) else None


def _taking(name: str, table: Node, *args: Any, **kwargs: Any) -> tuple[Any, list[Any]] | None:
    """A `gather`, or a tensor of indices for each of one or two dimensions."""
    if name == "gather":
        given = dict(zip(("dim", "index"), args, strict=False)) | kwargs
        dim, indices = given.get("dim"), [given.get("index")]
        is_usual = type(dim) is int and bool(table.shape) and len(given) == 2
    else:
        dim, indices = None, list(args[0]) if type(args[0]) is tuple else [args[0]]
        is_usual = 1 <= len(indices) == len(table.shape) <= 2
    if not is_usual or any(type(x) is not Node or x.dtype != torch.int64 for x in indices):
        return None
    if dim is not None and len(indices[0].shape) != len(table.shape):  # type: ignore[union-attr]
        return None
    return nodes.Take(dim), [*(*indices, None)[:2], table]
