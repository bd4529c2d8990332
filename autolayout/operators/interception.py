"""Kernels beneath autograd that send the long calls of the table's operators to their plans."""

import os
import re
import threading
from collections.abc import Callable
from typing import Any

from torch.autograd.function import BackwardCFunction

from autolayout.engine.spec.containers import tensors_in
from autolayout.operators import entry
from autolayout.operators.site import Operator
from autolayout.operators.table import TABLE
from autolayout.torch_api.cover import Cover, active, everywhere
from autolayout.torch_api.dispatcher import (
    ALL_THREADS,
    ONE_THREAD,
    Kernel,
    keys_below,
    redispatcher,
    register_kernels,
)
from autolayout.torch_api.features import OPERATORS
from autolayout.torch_api.tensors import next_node_number, node_number

# The autograd nodes whose backward may call an operator of the table.
_NODES = re.compile(
    "|".join(sorted({re.sub(r"_|\..*", "", name) for name in TABLE} - {"clone"} | {"index"})),
    re.IGNORECASE,
)

_removers: dict[str, Callable[[], None]] = {}  # By dispatch key.
_lock = threading.RLock()
_is_worth_a_hook: dict[type, bool] = {}


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _kernel(operator: Operator, key: str) -> Kernel:
    redispatch = redispatcher(operator.name)
    routes: dict[int, tuple[Any, bool]] = {}

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        bits = keys.raw_repr()
        below, is_dense = routes.get(bits) or routes.setdefault(bits, keys_below(keys, key))
        if is_dense and operator.is_long(*args) and (cover := active()):
            return entry.make(entry.Call(operator, args, kwargs, redispatch, below), cover)
        return redispatch(below, *args, **kwargs)

    return kernel


def install(key: str = ONE_THREAD) -> bool:
    """Register the kernels, unless that has been done. False if this torch does not allow it."""
    if key not in _removers:
        if OPERATORS.obstacle():
            return False
        with _lock:
            if key not in _removers:
                kernels = [(name, _kernel(operator, key)) for name, operator in TABLE.items()]
                _removers[key] = register_kernels(key, kernels)
    return True


def cover_everywhere(cover: Cover | None) -> None:
    """Start or end the patch. A kernel that another thread may be running must stay registered."""
    with _lock:
        everywhere[0] = cover if cover and install(ALL_THREADS) else None
        if cover is None and threading.active_count() == 1 and ONE_THREAD != ALL_THREADS:
            _removers.pop(ALL_THREADS, lambda: None)()


def covered(function: Callable[..., Any], cover: Cover) -> Callable[..., Any]:
    """`function` with its operators tuned, those of its backward pass too."""
    if not install():
        return function

    def run(*args: Any, **kwargs: Any) -> Any:
        first_node = next_node_number()
        result = cover.run(lambda: function(*args, **kwargs))
        if next_node_number() != first_node:
            cover_backward(result, first_node, cover)
        return result

    return run


def cover_backward(result: Any, first_node: int, cover: Cover) -> None:
    """Have each autograd node that a call has made enter the cover as it starts."""

    def hook(gradients: Any) -> None:
        cover.enter()

    nodes = range(first_node, next_node_number())
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors_in(result)]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen and node_number(node) in nodes:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            if (kind := type(node)) not in _is_worth_a_hook:
                is_python = issubclass(kind, BackwardCFunction)
                _is_worth_a_hook[kind] = is_python or bool(_NODES.match(kind.__name__))
            if _is_worth_a_hook[kind]:
                node.register_prehook(hook)
