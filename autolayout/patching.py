"""`patch`: other people's `torch.einsum` calls, sent through autolayout."""

import atexit
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autolayout.profiling import logger
from autolayout.torch_private import saved_tensor_hooks_active, script_as

_REAL = torch.functional.einsum
_PLAIN_TYPES = (str, int, type(...), Tensor, torch.nn.Parameter)


def _is_plain(values: Any) -> bool:
    """Whether these are an equation or sublists, and ordinary tensors."""
    return all(
        _is_plain(value) if type(value) in (list, tuple) else type(value) in _PLAIN_TYPES
        for value in values
    )


class _Einsum:
    """Stands in for `torch.einsum`, and is equal to it, for tables that have it as a key."""

    def __init__(self) -> None:
        functools.update_wrapper(self, _REAL)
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
        return tuned(*args)

    def __eq__(self, other: object) -> bool:
        return other is self or other is _REAL

    def __hash__(self) -> int:
        return hash(_REAL)


_stand_in = _Einsum()
_lock = threading.Lock()
_holders: set["_Patch"] = set()
_replaced: list[Any] = []


class _Patch:
    """One request for the patch, which holds until all requests are withdrawn."""

    has_block = False

    def __enter__(self) -> None:
        self.has_block = True
        self.hold()

    def hold(self) -> None:
        from autolayout.contraction.api import einsum

        with _lock:
            if not _holders:
                script_as(_stand_in, "aten::einsum")
                _replaced.append(torch.einsum)
                _stand_in.tuned = einsum
                torch.einsum = _stand_in
                atexit.register(_say_if_unused)
            _holders.add(self)

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _holders.discard(self)
            if not _holders and _replaced:
                _stand_in.tuned = None
                torch.einsum = _replaced.pop()
                _say_if_unused()


def _say_if_unused() -> None:
    """Once per process, and in the log: a program that turns warnings into errors goes on."""
    atexit.unregister(_say_if_unused)
    if not _stand_in.saw_a_call:
        _stand_in.saw_a_call = True
        logger.warning(
            "autolayout.patch() saw no call of torch.einsum. It does not reach other operators, "
            "nor code that ran `from torch import einsum` before it"
        )


def patch() -> contextlib.AbstractContextManager[None]:
    """Send `torch.einsum`, in anyone's code and in all threads, through `autolayout.einsum`.

    In a `with`, the patch ends with the block, and leaves checkpointed calls to torch. Code that
    ran `from torch import einsum` before the patch keeps torch's function.

    >>> import autolayout, torch
    >>> with autolayout.patch():
    ...     torch.einsum("i,i", torch.ones(3), torch.ones(3))
    tensor(3.)
    """
    request = _Patch()
    request.hold()
    return request
