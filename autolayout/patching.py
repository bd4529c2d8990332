"""`patch`: other people's `torch.einsum` calls and operators, sent through autolayout."""

import atexit
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autolayout.errors import PlanMissError
from autolayout.operators.cover import cover_of, everywhere
from autolayout.profiling import logger
from autolayout.torch_private import saved_tensor_hooks_active, script_as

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


class _Einsum:
    """Stands in for `torch.einsum`, and is equal to it, for tables that have it as a key."""

    def __init__(self, home: Any, may_miss: bool) -> None:
        functools.update_wrapper(self, _REAL)
        self.home = home  # The module whose `einsum` it replaces.
        self.replaced: Any = None
        self._may_miss = may_miss  # Release 0.1.0 did not reach it, so its stores lack the plans.
        self.tuned: Callable[..., Tensor] | None = None
        self.saw_a_call = False

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return _REAL(*args, **kwargs)
        self.saw_a_call = True
        # Whoever took a reference while the patch held gets torch's own function after it.
        tuned = self.tuned
        if tuned is None or kwargs or len(args) < 2 or not _is_plain(args):
            return _REAL(*args, **kwargs)
        # A checkpoint may be recomputed after a `with` has ended, and must then save the same.
        if saved_tensor_hooks_active() and all(request.has_block for request in tuple(_holders)):
            return _REAL(*args)
        try:
            return tuned(*args)
        except PlanMissError:
            if not self._may_miss:
                raise
        return _REAL(*args)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Einsum) or other is _REAL

    def __hash__(self) -> int:
        return hash(_REAL)


_stand_ins = _Einsum(torch, may_miss=False), _Einsum(torch.functional, may_miss=True)
_lock = threading.Lock()
_holders: set["_Patch"] = set()


class _Patch:
    """One request for the patch, which holds until all requests are withdrawn."""

    has_block = False

    def __init__(self, operators: bool) -> None:
        self.operators = operators

    def __enter__(self) -> None:
        self.has_block = True
        self.hold()

    def hold(self) -> None:
        from autolayout.contraction.api import einsum

        with _lock:
            for stand_in in _stand_ins:
                if stand_in.tuned is None:
                    script_as(stand_in, "aten::einsum")
                    stand_in.replaced, stand_in.tuned = stand_in.home.einsum, einsum
                    stand_in.home.einsum = stand_in
            if not _holders:
                atexit.register(_say_if_unused)
            _stand_ins[0].saw_a_call |= self.operators
            _holders.add(self)
            _cover_operators()

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _holders.discard(self)
            _cover_operators()
            for stand_in in () if _holders else _stand_ins:
                if stand_in.tuned is not None:
                    stand_in.home.einsum, stand_in.tuned = stand_in.replaced, None
                    _say_if_unused()


def _cover_operators() -> None:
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


def patch(*, operators: bool = False) -> contextlib.AbstractContextManager[None]:
    """Send `torch.einsum`, in anyone's code and in all threads, through `autolayout.einsum`.

    In a `with`, the patch ends with the block, and leaves checkpointed calls to torch. Code that
    ran `from torch import einsum` before the patch keeps torch's function.

    Args:
        operators: Also tune torch's products, convolutions, pooling, scans and indexing, however
            they are reached, and in backward passes too.

    >>> import autolayout, torch
    >>> with autolayout.patch():
    ...     torch.einsum("i,i", torch.ones(3), torch.ones(3))
    tensor(3.)
    """
    request = _Patch(bool(operators))
    request.hold()
    return request
