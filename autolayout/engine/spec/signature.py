"""The signature of a `dispatch` call: a key, and tensors that a guard must accept.

Reading a tensor's strides, dtype and device in Python takes half a microsecond, and torch's own
`tensor_guard` checks them in a fifth of that. So the key has all the rest, and is made by a walk
that is written once per structure of arguments. For `fn(x, [y, 2.0])` it is, in short:

    def walk(args, kwargs):
        if len(args) != 2 or kwargs: return
        v0, v1, = args
        if type(v0) is not Tensor or type(v1) is not list or len(v1) != 2: return
        v2, v3, = v1
        if type(v2) is not Tensor or type(v3) is not float: return
        return (matcher, v0.shape, v2.shape, ..., current(), context_signature()), (v0, v2)

`matcher` stands for the structure. `matcher(key, guard)` is a quicker test for one
signature, for calls that are bound to the plain call. That suits any order of keywords, any
attribute of a tensor and any tracer, so it leaves those out.
"""

import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from autolayout.engine.spec import arguments, context
from autolayout.engine.spec.arguments import OpaqueError, has_entries, sign
from autolayout.engine.spec.containers import children
from autolayout.engine.spec.context import context_signature
from autolayout.engine.spec.looking import member_of
from autolayout.settings import current
from autolayout.support.tables import BoundedTable
from autolayout.torch_api.modes import function_modes
from autolayout.torch_api.profiling import profiler_enabled

Signature = tuple[tuple[Any, ...], tuple[Tensor, ...]]  # Each tensor is there once.
Walk = Callable[[tuple[Any, ...], dict[str, Any]], Signature | None]  # None: it does not fit.
# A type and, for a container, its keys and its entries' structures. A repeated tensor's number.
Structure = tuple[Any, ...]

_MAX_VALUES = 64
_READERS = ("__len__", "__iter__", "__getitem__")  # A walk would run a class's own.
_TENSORS = (Tensor, nn.Parameter)
_READS = {int: "sign_integer({0}, None)", **dict.fromkeys((bool, str, torch.dtype), "{0}")}
_SOURCE = """
def walk(args, kwargs):
    try:
        {checks}
        context = current(), is_grad_enabled(), context_signature()
        return (matcher, ({values}), ({notes}), context), ({tensors})
    except OpaqueError:
        return
    except own(RuntimeError):  # The shape of a nested tensor raises.
        return

def matcher(key, guard):
    _, values, _, (settings, grad, context) = key
    threads, deterministic, matmul, conv, cuda, autocast = context
    def matches(args, kwargs):
      try:
        {loose_checks}
        return (
            not (function_modes() or profiler_enabled() {nested}) and guard({tensors})
            and ({values}) == values and current() is settings and is_grad_enabled() is grad
            and get_num_threads() == threads and deterministic_mode() is deterministic
            and fp32_precision("mkldnn", "matmul") == matmul
            and fp32_precision("mkldnn", "conv") == conv
            and (not cuda or cuda == cuda_precisions())
        )
      except own(OpaqueError, KeyError, ValueError):
        return
    # The guard's dispatch keys tell whether autocast is on, but not its dtype.
    return matches if {has_tensors} and not autocast else None
"""

_walks: BoundedTable[Walk] = BoundedTable(1024)


def general_walk(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature | None:
    """Fits every call that a spec can describe, at three times the cost."""
    try:
        values = sign((*args, *kwargs.values()), {})
    except (OpaqueError, RecursionError):
        return None
    return (values, tuple(kwargs), current(), torch.is_grad_enabled(), context_signature()), ()


def walk_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Walk:
    """The walk for calls of this structure, unless that is too large or too odd to have its own."""
    room = iter(range(_MAX_VALUES))
    tensors: list[int] = []

    def structure_of(value: Any) -> Structure:
        kind = type(value)
        if next(room, None) is None or kind is slice:  # The bounds of a slice may be tensors.
            raise OpaqueError
        if kind in _TENSORS:
            sign((value,), {})  # It may be sparse.
            if id(value) in tensors:
                return (tensors.index(id(value)),)
            tensors.append(id(value))
        if not has_entries(kind):
            return (kind,)
        if FunctionType in [type(member_of(kind, x)) for x in _READERS]:
            raise OpaqueError
        entries = children(value)
        if isinstance(value, dict) and any(type(key) is not str for key, _ in entries):
            raise OpaqueError
        return kind, tuple([key for key, _ in entries]), *[structure_of(x) for _, x in entries]

    try:
        structure = structure_of(args), structure_of(kwargs)
    except OpaqueError:
        return general_walk
    return _walks.get(structure) or _walks.remember(structure, _Writer().walk(*structure))


class _Writer:
    """Writes the source of a walk. Types and keys enter it as constants, never as text."""

    def __init__(self) -> None:
        self._checks: list[tuple[str, str]] = []  # Each also in a form that ignores order.
        self._values: list[str] = []
        self._tensors: list[str] = []
        self._variables = (f"v{number}" for number in itertools.count())
        self._names = {
            **{name: getattr(torch, name) for name in ("is_grad_enabled", "get_num_threads")},
            "function_modes": function_modes,
            "profiler_enabled": profiler_enabled,
            **vars(arguments),
            **vars(context),
            "current": current,
        }

    def walk(self, args: Structure, kwargs: Structure) -> Walk:
        self._enter("args", args)
        self._enter("kwargs", kwargs)
        checks, loose_checks = ("\n        ".join(x) for x in zip(*self._checks, strict=True))
        source = _SOURCE.format(
            checks=checks,
            loose_checks=loose_checks,
            values="".join(f"{value}, " for value in self._values),
            notes="".join(f"{x}.shape, (*{x}.__dict__,), " for x in self._tensors),
            nested="".join(f" or {x}.is_nested" for x in self._tensors),
            tensors="".join(f"{x}, " for x in self._tensors),
            has_tensors=bool(self._tensors),
        )
        exec(source, self._names)
        return self._names["walk"]

    def _constant(self, value: Any) -> str:
        self._names[name := f"c{len(self._names)}"] = value
        return name

    def _line(self, line: str, loose: str = "") -> None:
        self._checks.append((line, loose or line))

    def _enter(self, name: str, structure: Structure) -> None:
        """Check the size or the keys of a container, and read its entries."""
        kind, keys, *entries = structure
        variables = [next(self._variables) for _ in entries]
        same_size = f"if len({name}) != {len(keys)}: return"
        if issubclass(kind, tuple | list):
            self._line(same_size, "pass")
            self._line(f"[{', '.join(variables)}] = {name}")
        elif issubclass(kind, dict):
            same_keys = f"if (*{name},) != {self._constant(keys)}: return"
            self._line(same_keys, same_size if kind is dict else "")
        for key, variable, entry in zip(keys, variables, entries, strict=True):
            if not issubclass(kind, tuple | list):
                read = "{}[{}]" if issubclass(kind, dict) else "getattr({}, {}, None)"
                self._line(f"{variable} = {read.format(name, self._constant(key))}")
            self._read(variable, entry)

    def _read(self, name: str, structure: Structure) -> None:
        kind = structure[0]
        if isinstance(kind, int):
            self._line(f"if {name} is not {self._tensors[kind]}: return")
            return
        self._line(f"if type({name}) is not {self._constant(kind)}: return")
        if len(structure) > 1:
            self._enter(name, structure)
        elif kind in _TENSORS:
            self._tensors.append(name)
        elif kind not in (float, type(None)):
            self._values.append(_READS.get(kind, "sign(({0},), {{}})").format(name))
