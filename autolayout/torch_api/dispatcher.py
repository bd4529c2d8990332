"""Torch's private APIs for intercepting operators, behind plain names."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from autolayout.torch_api.lookup import find
from autolayout.torch_api.schemas import overload

_C: Any = torch._C
_KEY = "autolayout"
_local = threading.local()
_has_state = find("torch._C._is_key_in_tls", lambda key: False)
_get_state, _set_state = find("torch._C._get_obj_in_tls"), find("torch._C._stash_obj_in_tls")

# Both keys lie beneath autograd and above every device. Replacing a device's own kernel would not
# do, since torch calls the original without letting other Python threads run.
ALL_THREADS = "BackendSelect"
# A thread can switch this key on for itself, so that the others run no Python for their operators.
# Torch has reserved it, and we give way as soon as torch registers a fall-back there.
_SPARE = find("torch._C._parse_dispatch_key(Fake)")
_is_taken = find("torch._C._dispatch_has_backend_fallback", bool)
ONE_THREAD = ALL_THREADS if _SPARE is None or _is_taken(_SPARE) else "Fake"

Kernel = Callable[..., Any]  # Takes the dispatch keys, and then the operator's arguments.

without_autocast = find("torch._C._DisableAutocast")
onednn_enabled = find("torch._C._get_mkldnn_enabled")


def _state_in_torch() -> Any:
    return _get_state(_KEY) if _has_state(_KEY) else None


def _set_state_in_torch(state: Any) -> None:
    if state is not None:
        _set_state(_KEY, state)
    elif _has_state(_KEY):  # Torch cannot free a Python object as a thread ends.
        _C._remove_obj_from_tls(_KEY)


def _state_in_python() -> Any:
    """Torch resets the key when a node ends, so a state that was set under the key ends with it."""
    state, had_key = getattr(_local, "state", (None, False))
    return None if had_key and not thread_key()[0] else state


def _set_state_in_python(state: Any) -> None:
    _local.state = state, thread_key()[0]


# A value for this thread. If it is set inside an autograd node or its hook, after the key, it lasts
# until the node ends. An older torch would keep it without a reference, and could not drop it.
thread_state, set_thread_state = (
    (_state_in_torch, _set_state_in_torch)
    if torch.__version__ >= "2.13"
    else (_state_in_python, _set_state_in_python)
)


def thread_key() -> tuple[bool, bool]:
    """Whether `ONE_THREAD` is switched on, and whether a dispatch mode has masked it."""
    return (
        _C._dispatch_tls_is_dispatch_key_included(_SPARE),
        _C._dispatch_tls_is_dispatch_key_excluded(_SPARE),
    )


def set_thread_key(is_on: bool, is_masked: bool) -> None:
    """This reaches the threads of a backward pass. Inside a node or its hook, it ends with it."""
    if ONE_THREAD != ALL_THREADS:
        _C._dispatch_tls_set_dispatch_key_included(_SPARE, is_on)
        _C._dispatch_tls_set_dispatch_key_excluded(_SPARE, is_masked)


def redispatcher(name: str) -> Kernel:
    """What goes on with a call, at the dispatch keys that it is given."""
    return overload(name)._handle.redispatch_boxed


def keys_below(keys: Any, key: str) -> tuple[Any, bool]:
    """The keys to go on with, and whether all tensors are dense ones on a real device."""
    below = keys & _C._dispatch_keyset_full_after(_C._parse_dispatch_key(key))
    lowest = below.remove(_C.DispatchKey.BackendSelect)
    return (lowest, True) if lowest.raw_repr() in _dense_keys() else (below, False)


@functools.cache
def _dense_keys() -> set[int]:
    """The bits of each device's key, alone and with the CPU's."""
    keys = [_C.DispatchKeySet(getattr(_C.DispatchKey, x)) for x in ("CPU", "CUDA", "XPU", "MPS")]
    return {each.raw_repr() for x in keys for each in (x, x | keys[0])}


def register_kernels(key: str, kernels: Iterable[tuple[str, Kernel]]) -> Callable[[], None]:
    """Register kernels of torch's operators, by name. Returns what removes them."""
    if key != ALL_THREADS:
        _pass_through(key)
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels:
        _hide_from_dynamo(kernel)
        library.impl(name, kernel, key, with_keyset=True)
    return library._destroy


@functools.cache
def _pass_through(key: str) -> Any:
    """Let operators without a kernel at a key go on, for as long as the result lives."""
    library = torch.library.Library("_", "IMPL")
    library.fallback(torch.library.fallthrough_kernel, key)
    # Those of higher order, such as `cond`, are dispatched in Python, and heed no fall-back.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_SPARE)
    for operator in list(torch._ops._higher_order_ops.values()):
        operator.fallthrough(_SPARE)
    return library


def _hide_from_dynamo(function: Any) -> None:
    """After a graph break, it would compile the function and all that it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def convolution_route(*arguments: Any) -> str:
    """What decides the strides of a convolution's result. Raises for a bad call."""
    backend = _C._select_conv_backend(*arguments)
    return f"{backend.name} {_C._conv_determine_backend_memory_format(*arguments[:2], backend)}"
