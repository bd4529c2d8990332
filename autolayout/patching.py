"""`patch`: other people's `torch.einsum` calls and operators, sent through autolayout."""

import atexit
import contextlib
import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autolayout.torch_api.cover import cover_of, everywhere
from autolayout.torch_api.features import SCRIPTING
from autolayout.torch_api.modes import saved_tensor_hooks_active
from autolayout.torch_api.modules import script_as
from autolayout.torch_api.profiling import logger

_REAL = torch.functional.einsum
_LABELS = 52
_PLAIN_TYPES = (type(...), Tensor, torch.nn.Parameter)


def _is_plain(values: Any) -> bool:
    """Whether these are ordinary tensors, and an equation or sublists with torch's labels."""
    for value in values:
        kind = type(value)
        if kind is str or kind is int:
            is_plain = value.isascii() if kind is str else 0 <= value < _LABELS
        else:
            is_plain = _is_plain(value) if kind in (list, tuple) else kind in _PLAIN_TYPES
        if not is_plain:
            return False
    return True


class _StandIn:
    """Takes the place of a module's function. It is equal to it, for tables with it as a key."""

    def __init__(self, home: Any, real: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real)
        self._home, self._real = home, real
        self._replaced: Any = None
        # Whoever took a reference while the patch held gets the real function after it.
        self.tuned: Callable[..., Any] | None = None

    def send_to(self, tuned: Callable[..., Any] | None) -> None:
        if tuned is not None and self.tuned is None:
            self._replaced = getattr(self._home, self._real.__name__)
            setattr(self._home, self._real.__name__, self)
        elif tuned is None and self.tuned is not None:
            setattr(self._home, self._real.__name__, self._replaced)
        self.tuned = tuned

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.tuned or self._real)(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return getattr(other, "_real", other) is self._real

    def __hash__(self) -> int:
        return hash(self._real)


class _Einsum(_StandIn):
    saw_a_call = False

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return _REAL(*args, **kwargs)
        self.saw_a_call = True
        tuned = self.tuned
        if tuned is None or kwargs or len(args) < 2 or not _is_plain(args):
            return _REAL(*args, **kwargs)
        # A checkpoint may be recomputed after a `with` has ended, and must then save the same.
        if saved_tensor_hooks_active() and all(request.has_block for request in tuple(_holders)):
            return _REAL(*args)
        return tuned(*args)


_stand_ins = _Einsum(torch, _REAL), _Einsum(torch.functional, _REAL)
_for_numpy = {name: _StandIn(np, getattr(np, name)) for name in ("einsum", "tensordot")}
_lock = threading.Lock()
_holders: set["_Patch"] = set()


class _Patch:
    """One request for the patch, which holds until all requests are withdrawn."""

    has_block = False

    def __init__(self, operators: bool, numpy: bool) -> None:
        self.operators, self.numpy = operators, numpy

    def __enter__(self) -> None:
        self.has_block = True
        self.hold()

    def hold(self) -> None:
        from autolayout.contraction.api import einsum

        is_off = bool(SCRIPTING.obstacle())  # Else the patch would break `torch.jit.script`.
        with _lock:
            for stand_in in () if is_off else _stand_ins:
                if stand_in.tuned is None:
                    script_as(stand_in, "aten::einsum")
                    stand_in.send_to(einsum)
            if not _holders:
                atexit.register(_say_if_unused)
            _stand_ins[0].saw_a_call |= self.operators or self.numpy or is_off
            _holders.add(self)
            _follow_options()

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _holders.discard(self)
            _follow_options()
            for stand_in in () if _holders else _stand_ins:
                if stand_in.tuned is not None:
                    stand_in.send_to(None)
                    _say_if_unused()


def _follow_options() -> None:
    wants_numpy = any(request.numpy for request in _holders)
    ours = importlib.import_module("autolayout.numpy") if wants_numpy else None
    for name, stand_in in _for_numpy.items():
        stand_in.send_to(getattr(ours, name, None))
    is_wanted = any(request.operators for request in _holders)
    if is_wanted != (everywhere[0] is not None):
        from autolayout.operators.interception import cover_everywhere

        cover_everywhere(cover_of(is_inner=False) if is_wanted else None)


def _say_if_unused() -> None:
    """Once per process, and in the log: a program that turns warnings into errors goes on."""
    atexit.unregister(_say_if_unused)
    if not any(stand_in.saw_a_call for stand_in in _stand_ins):
        _stand_ins[0].saw_a_call = True
        logger.warning(
            "autolayout.patch() saw no call of torch.einsum. It does not reach code that ran "
            "`from torch import einsum` before it, and other operators need `operators=True`"
        )


def patch(
    *, operators: bool = False, numpy: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Send `torch.einsum`, in anyone's code and in all threads, through `autolayout.einsum`.

    In a `with`, the patch ends with the block, and leaves checkpointed calls to torch. Code that
    ran `from torch import einsum` before the patch keeps torch's function.

    Args:
        operators: Also tune torch's products, convolutions, pooling, scans and indexing, however
            they are reached, and in backward passes too.
        numpy: Also send `numpy.einsum` and `numpy.tensordot` through `autolayout.numpy`.

    >>> import autolayout, torch
    >>> with autolayout.patch():
    ...     torch.einsum("i,i", torch.ones(3), torch.ones(3))
    tensor(3.)
    """
    request = _Patch(bool(operators), bool(numpy))
    request.hold()
    return request
