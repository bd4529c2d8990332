"""All the guards of a capture as one straight-line function, which needs no Dynamo.

For `forward(self, x)` of a model with one layer it is, in short:

    def fits(function, args, kwargs):
        if not c0() or len(args) != 2: return
        v1 = args[1]
        if type(v1) is not c1 or v1.is_nested: return
        s1 = v1.shape
        if s1[1] != 24 or not 2 <= s1[0]: return
        v2 = args[0]
        if type(v2) is not c2: return
        v3 = v2.__dict__["_parameters"]["weight"]
        ...
        return tensors.are_alike(v1, v3) and is_unchanged()

It holds no part of a model. Its constants are this process's classes, code and values. Another
process finds its own by running a twin of the function once, which compares their descriptions.
"""

import copy
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from autolayout.capture.likeness import Address, at_address, digest, with_contents
from autolayout.capture.saved_state import SavedState
from autolayout.capture.state import State
from autolayout.capture.watches import Watches
from autolayout.engine.spec.looking import attributes_of, namespace_of
from autolayout.support.interrupts import own
from autolayout.torch_api.modes import function_modes, interception, is_forward_mode_on
from autolayout.torch_api.modules import global_hook_tables
from autolayout.torch_api.tensors import dispatch_keys, tensor_guard

Fits = Callable[[Any, tuple[Any, ...], dict[str, Any]], bool | None]
Dims = list[int | None]  # None for what is left open.


def _entry_of(table: Any, key: Any) -> Any:
    return dict.__getitem__(table, key) if dict.__contains__(table, key) else {}[key]


def _are_equal(value: Any, constant: Any) -> bool:
    return type(value) is type(constant) and bool(value == constant)


_HELPERS = {
    "__builtins__": __builtins__,
    **{x.__name__: x for x in (attributes_of, namespace_of, dataclasses.fields, own)},
    "entry_of": _entry_of,
    "are_equal": _are_equal,
    "math": math,
    "torch": torch,
    "function_modes": function_modes,
    "is_forward_mode_on": is_forward_mode_on,
}


class Tensors:
    """Whether tensors are like those that were traced, and all distinct."""

    def __init__(self, forms: list[tuple[Any, ...]], in_inference_mode: bool) -> None:
        self._forms, self._in_inference_mode = forms, in_inference_mode
        self.are_as_before: Callable[..., bool] = lambda *tensors: False

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensors, (self._forms, self._in_inference_mode)

    @classmethod
    def like(cls, examples: list[tuple[Tensor, Dims, Dims]]) -> "Tensors":
        forms = [(_kind_of(x), sizes, strides) for x, sizes, strides in examples]
        return cls(forms, torch.is_inference_mode_enabled())

    def fixed_shapes(self) -> list[tuple[int | None, ...]]:
        """Those of the images, whose sides a first capture fixes."""
        given = [sizes for kind, sizes, _ in self._forms if kind[0] is Tensor]
        return [tuple(sizes) for sizes in given if len(sizes) > 3 and None not in sizes[2:]]

    def are_alike(self, *tensors: Tensor) -> bool:
        """If so, `are_as_before` becomes torch's quick test, for this thread's present modes."""
        if interception() or torch.is_inference_mode_enabled() != self._in_inference_mode:
            return False
        for x, (kind, sizes, strides) in zip(tensors, self._forms, strict=True):
            if _kind_of(x) != kind:
                return False
            pairs = zip((*sizes, *strides), (*x.shape, *x.stride()), strict=True)
            if any(wanted is not None and wanted != has for wanted, has in pairs):
                return False
        self.are_as_before = tensor_guard(tensors, [form[1:] for form in self._forms])
        return self.are_as_before(*tensors)


def _kind_of(x: Tensor) -> tuple[Any, ...]:
    return type(x), x.dtype, x.device, x.requires_grad, x.dim(), dispatch_keys(x)


@dataclass
class Constant:
    """`how` is "is", "equals", "weakly" for an identity that must not keep it, or "given"."""

    how: str
    digest: bytes
    address: Address | None = None  # Of one that is given.


@dataclass
class GuardList:
    survey: CodeType  # All of them, as `watches.Survey`.
    short: CodeType  # Those that a watch does not cover.
    hows: list[str]  # What the watch reads of each object of a survey.
    tensors: Tensors
    torch_state: Any  # Its `check` tells whether grad mode, autocast and the like are as they were.
    # The rest is for other processes.
    linking: CodeType | None = None  # It returns the values that it has fetched.
    constants: list[Constant] = field(default_factory=list)
    state: SavedState | None = None

    def with_constants(self, values: list[Any], state: State) -> Fits:
        """The function, for these constants of this process."""
        pairs = zip(self.constants, values, strict=True)
        held = [weakref.ref(x) if constant.how == "weakly" else x for constant, x in pairs]
        names = {"is_unchanged": state.is_unchanged, "holds_where_read": state.holds_where_read}
        watches = Watches(self._function(self.survey, held, names), self.hows, state)
        names = {"rest_is_unchanged": state.rest_is_unchanged, "fits_without": watches.fits_without}
        return self._function(self.short, held, names | {"watches": watches.by_models})

    def _function(self, code: CodeType, values: list[Any], more: dict[str, Any]) -> Any:
        names = {f"c{at}": value for at, value in enumerate(values)}
        names |= {f"hooks{at}": table for at, table in enumerate(global_hook_tables())}
        names |= {"tensors": self.tensors, "torch_state_holds": self.torch_state.check}
        return FunctionType(code, _HELPERS | names | more)

    def linked(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fits | None:
        """For a list that was saved: its function, if it fits this call."""
        assert self.linking is not None and self.state is not None
        found: dict[int, Any] = {}
        owners: dict[int, int] = {}

        def link(at: int, value: Any) -> bool:
            """Objects that were one must be one, and those that were two must be two."""
            constant = self.constants[at]
            if at in found and constant.how != "equals":
                return found[at] is value
            if digest(with_contents(value)) != constant.digest:
                return False
            is_mutable = constant.how == "equals" and type(value) in (list, set, dict)
            found[at] = copy.copy(value) if is_mutable else value
            return constant.how == "equals" or owners.setdefault(id(value), at) == at

        try:
            given = [x.address and at_address(x.address) for x in self.constants]
            fetched = self._function(self.linking, given, {"link": link})(function, args, kwargs)
            state = fetched and self.state.restored(fetched)
        except own(Exception):  # What the trace has read is gone, or is of another kind.
            return None
        if not state:
            return None
        return self.with_constants([found.get(at, x) for at, x in enumerate(given)], state)


@functools.cache
def is_held_safely(kind: type) -> bool:
    """Whether a constant of this class cannot keep a model alive, or could not be held weakly."""
    return issubclass(kind, type | CodeType | ModuleType) or not kind.__weakrefoffset__
