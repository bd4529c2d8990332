"""The walk over a call's arguments: exact for the signature, in buckets for the spec.

Each type is classified once, so that the walk of a later call only reads values.
"""

import numbers
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autolayout.engine.spec.containers import children, is_container
from autolayout.engine.spec.identity import (
    CONSTANTS,
    FunctionLike,
    code_hash,
    digest,
    qualified_name,
)
from autolayout.engine.spec.looking import attributes_of, entries_of
from autolayout.engine.spec.modules import module_fields, module_signature
from autolayout.engine.spec.tensors import bucket, tensor_fields
from autolayout.support.tables import BoundedTable
from autolayout.torch_api.dynamo import is_dynamo_mark

SMALL_INT = 16  # Larger ints are sizes or counters, and go by their bucket.
_STRIDED = torch.strided
HAS_NAMES = hasattr(Tensor, "has_names")  # Named dimensions are gone from later versions of torch.

Key = Any  # Anything hashable.
Seen = dict[int, int]
Signer = Callable[[Any, Seen], Key]


class OpaqueError(Exception):
    """An argument is something that a spec cannot see into. The message names its type."""


def sign(values: Iterable[Any], seen: Seen) -> tuple[Key, ...]:
    """The exact description of some values. `seen` numbers tensors, to notice repeats."""
    parts: list[Key] = []
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is nn.Parameter:
            if value.layout is not _STRIDED or value.is_nested:
                raise OpaqueError("sparse or nested tensor")
            parts.append(
                (
                    value.shape,
                    value.stride(),
                    value.dtype,
                    value.device,
                    value.requires_grad,
                    *value.__dict__,
                    HAS_NAMES and value.names,
                    seen.setdefault(id(value), len(seen)),
                )
            )
        else:
            parts.append((_signers.get(kind) or _classify(kind))(value, seen))
    return tuple(parts)


def extras_of(tensor: Tensor) -> str | None:
    """What a tensor carries that no spec describes and no check compares, if anything."""
    if names := [name for name in tensor.__dict__ if not is_dynamo_mark(name)]:
        return f"the Python attribute {names[0]!r}"
    return "named dimensions" if HAS_NAMES and any(getattr(tensor, "names", ())) else None


def sign_owner(owner: Any) -> Key:
    """The `self` of a method: its switches, and the layout of the tensors and modules it holds."""
    if issubclass(type(owner), nn.Module):
        return module_signature(owner)
    visible = _visible_attributes(owner)
    return type(owner), tuple(visible), sign(visible.values(), {})


def _visible_attributes(owner: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in attributes_of(owner).items()
        if type(value) in (bool, Tensor, nn.Parameter) or issubclass(type(value), nn.Module)
    }


def _exact(value: Any, seen: Seen) -> Key:
    return type(value), value


def _type_only(value: Any, seen: Seen) -> Key:
    return type(value)


def sign_integer(value: Any, seen: Seen | None) -> Key:
    if -SMALL_INT <= value <= SMALL_INT:
        return value
    return "about", bucket(abs(int(value))) * (1 if value > 0 else -1)


def _interval(value: slice | range, seen: Seen) -> Key:
    return type(value), sign((value.start, value.stop, value.step), seen)


def _sequence(value: Any, seen: Seen) -> Key:
    return type(value), sign(value if type(value) in (tuple, list) else entries_of(value), seen)


def _container(value: Any, seen: Seen) -> Key:
    entries = children(value)
    keys = tuple([key for key, _ in entries])
    if not all(type(key) in (str, int) for key in keys):
        raise OpaqueError(f"{type(value).__name__} with keys that are not strings or ints")
    return type(value), keys, sign([child for _, child in entries], seen)


def _function(value: FunctionType, seen: Seen) -> Key:
    return value.__code__


def _builtin(value: Any, seen: Seen) -> Key:
    if isinstance(getattr(value, "__self__", None), Tensor | list | dict | set):
        raise OpaqueError("bound method")
    return BuiltinFunctionType, qualified_name(value)


def _module(value: nn.Module, seen: Seen) -> Key:
    return module_signature(value)


def _opaque(value: Any, seen: Seen) -> Key:
    raise OpaqueError(type(value).__name__)


_KINDS: tuple[tuple[Any, Signer], ...] = (
    ((bool, np.bool_, str, bytes, type(None), type(...), type, *CONSTANTS), _exact),
    (numbers.Integral, sign_integer),
    (numbers.Complex, _type_only),
    ((slice, range), _interval),
    ((tuple, list), _sequence),
    ((FunctionType, FunctionLike), _function),
    (BuiltinFunctionType, _builtin),
    (nn.Module, _module),
)
_signers: BoundedTable[Signer] = BoundedTable(2048)


def _classify(kind: type) -> Signer:
    otherwise = _container if is_container(kind) else _opaque
    signer = next((signer for types, signer in _KINDS if issubclass(kind, types)), otherwise)
    return _signers.remember(kind, signer)


def has_entries(kind: type) -> bool:
    """Whether values of a type are signed by what they hold."""
    return (_signers.get(kind) or _classify(kind)) in (_sequence, _container)


def is_plain_value(value: Any) -> bool:
    """Whether a leaf is a number, a string or the like, which `==` compares."""
    return _classify(type(value)) in (_exact, sign_integer, _type_only, _interval)


@dataclass
class ArgumentFields:
    """The fields of a call's arguments, and what the walk met on the way."""

    fields: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # Each once, by its first name.
    modules: list[nn.Module] = field(default_factory=list)
    has_varying_numbers: bool = False  # Some numbers are not told apart by the spec.
    has_large_ints: bool = False
    _names: dict[int, str] = field(default_factory=dict)

    def add(self, name: str, value: Any) -> None:
        """Describe a value that `sign` accepts."""
        if issubclass(type(value), Tensor):
            self._add_tensor(name, value)
            return
        signer = _signers.get(type(value)) or _classify(type(value))
        if signer is _module:
            self.modules.append(value)
            self.fields.update(module_fields(name, value))
        elif signer is _interval:
            self.add(name, (value.start, value.stop, value.step))
        elif signer in (_sequence, _container):
            entries = children(value)
            self.fields[f"{name}.type"] = f"{type(value).__name__} of {len(entries)}"
            for key, child in entries:
                self.add(f"{name}[{_text(key)}]", child)
        else:
            self.fields[f"{name}.value"] = self._leaf(signer, value)

    def add_owner(self, name: str, owner: Any) -> None:
        """Describe a value that `sign_owner` accepts."""
        if isinstance(owner, nn.Module):
            self.add(name, owner)
            return
        held = ArgumentFields()  # Its tensors are not arguments, and so are never copied.
        for attribute, value in _visible_attributes(owner).items():
            held.add(f"{name}.{attribute}", value)
        self.fields.update({f"{name}.type": type(owner).__qualname__, **held.fields})
        self.modules += held.modules

    def _add_tensor(self, name: str, tensor: Tensor) -> None:
        first = self._names.setdefault(id(tensor), name)
        if first != name:
            self.fields[f"{name}.value"] = f"the same tensor as {first}"
            return
        self.tensors[name] = tensor
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        self.fields.update(tensor_fields(name, tensor, needs_grad))

    def _leaf(self, signer: Signer, value: Any) -> str:
        if signer is _function:
            return f"function {code_hash(value.__code__)}"
        if signer is _builtin or isinstance(value, type):
            return qualified_name(value)
        if signer is _exact:
            return _text(value)
        signed = signer(value, {})
        if signer is sign_integer and not isinstance(signed, tuple):
            return str(int(value))
        self.has_varying_numbers = True
        self.has_large_ints |= signer is sign_integer
        return f"int up to {signed[1]}" if isinstance(signed, tuple) else type(value).__name__


def _text(value: Any) -> str:
    text = repr(value)
    return f"#{digest(text)}" if len(text) > 60 or os.sep in text else text
