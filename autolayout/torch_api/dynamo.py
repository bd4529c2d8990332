"""Dynamo's private APIs, each behind a plain name. Nothing imports Dynamo until it is called."""

import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from autolayout.torch_api.lookup import find

OPEN_FLOAT = "autolayout_open_float"  # In the `meta` of an FX node: see `tracing.open_floats`.

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_SIGNS |= {"pow": "**", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_PREFIXES = {"neg": "-", "pos": "+", "not_": "not ", "truth": "bool"}


def number_text(value: Any, *arguments: str) -> str:
    """Python for a number, or for a function of `math`, `operator` or the builtins on these.

    >>> import math, operator
    >>> number_text(operator.mul, number_text(-math.inf), number_text(math.sqrt, "dt"))
    "((float('-inf')) * math.sqrt(dt))"
    """
    if not callable(value):
        return f"(float('{value}'))" if type(value) is float and value - value else f"({value!r})"
    name, home = value.__name__, value.__module__
    if home == "_operator" and name in _SIGNS:
        return f"({f' {_SIGNS[name]} '.join(arguments)})"
    if home == "_operator":
        return f"({_PREFIXES[name]}({arguments[0]}))"
    return f"{'math.' * (home == 'math')}{name}({', '.join(arguments)})"


def example_of(node: Any) -> Any:
    """What an FX node gave as it was traced: fake tensors and symbolic numbers."""
    return node.meta.get("example_value")


def expression_of(number: Any) -> Any:
    """A symbolic number as an expression of Python in a string or, if it is known, its value."""
    expression = number.node.expr
    return _printed(expression) if expression.free_symbols else expression


@functools.lru_cache(maxsize=4096)
def _printed(expression: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def is_module_state(tensor: Tensor) -> bool:
    """Whether Dynamo met it as a parameter or a buffer."""
    is_marked = getattr(tensor, "_dynamo_static_input_type", None) is not None
    return is_marked or type(tensor) is torch.nn.Parameter


def break_of(module: Any) -> str | None:
    """Why Dynamo ended a graph before the end of its function, if it did."""
    reason = getattr(module, "compile_subgraph_reason", None)
    is_break = reason is not None and reason.graph_break
    return break_at(reason.reason, reason.user_stack) if reason and is_break else None


def break_at(message: object, stack: Any) -> str:
    place = "".join(f" at {x.name}:{x.lineno}" for x in stack[-1:])
    return str(message).strip().partition("\n")[0][:120] + place


def is_grad_switch(target: Any) -> bool:
    return target is torch._C._set_grad_enabled


def is_usage_log(target: Any) -> bool:
    """A graph has this wherever its code makes a module, as a slice of a `ModuleList` does."""
    return target is torch._C._log_api_usage_once


def is_padding(target: Any) -> bool:
    """Dynamo traces into `F.pad`, and records what that calls."""
    return target is torch._C._nn.pad


def is_autocast_switch(target: Any) -> bool:
    return target in (torch.amp._enter_autocast, torch.amp._exit_autocast)


def is_registered_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def traced_value(number: Any) -> int:
    """What a size was as it was traced, without a guard on it."""
    return number if isinstance(number, int) else number.node.hint or 0


def is_seedless_operator(name: str) -> bool:
    """Whether ATen has an operator of this name, and none of its overloads may draw."""
    packet = getattr(torch.ops.aten, name, None)
    return isinstance(packet, torch._ops.OpOverloadPacket) and not any(
        torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags
        for overload in packet.overloads()
    )


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_dynamos_own(module_name: Any) -> bool:
    return type(module_name) is str and module_name.startswith("torch._dynamo")


def has_usual_stance() -> bool:
    """Whether `torch.compiler.set_stance` lets captures run."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if (stance := getattr(frames, "_stance", None)) is None:
        return True
    is_usual = stance.backend is None and not stance.skip_guard_eval_unsafe
    return is_usual and stance.stance in ("default", "eager_on_recompile")


def overriding_setting() -> str | None:
    """Why Dynamo would not call our callback now. It would raise, or capture in its own way."""
    if not has_usual_stance():
        return "torch.compiler.set_stance is in effect"
    is_off = getattr(sys.modules.get("torch._dynamo.config"), "disable", False)
    return "Dynamo is switched off" if is_off else None


def unpatched(value: Any) -> Any:
    """Methods of `nn.Module` have stand-ins while FX traces, and for good once Dynamo has."""
    home = value.__globals__.get("__name__") if type(value) is FunctionType else None
    if home == "torch.fx._symbolic_trace":
        return unpatched(vars(value)["__wrapped__"]) if "__wrapped__" in vars(value) else value
    if home == "torch._dynamo.mutation_guard" and value.__closure__:
        return value.__closure__[0].cell_contents
    return value


def is_graph_name(name: str) -> bool:
    """Whether a global of the code that Dynamo has written is a graph."""
    return name.startswith("__compiled_fn")


def is_resumption(name: str) -> bool:
    """Whether it is what goes on after a graph break."""
    return name.startswith("__resume_at")


def _set_in_table(holder: Any, name: str, value: Any) -> None:
    base: Any = threading.local if isinstance(holder, threading.local) else object
    base.__getattribute__(holder, "__dict__")[name] = value


# For the helpers that such code takes from Dynamo's modules.
STAND_INS = {
    "call_size": Tensor.size,
    "call_stride": Tensor.stride,
    "call_storage_offset": Tensor.storage_offset,
    "object_new": object.__new__,
    "dict_getitem": dict.__getitem__,
    "list_getitem": list.__getitem__,
    "object_setattr_ignore_descriptor": _set_in_table,
}

# A number that changes whenever a dict does.
table_version: Callable[[dict[Any, Any]], int] = find("torch._C._dynamo.guards.dict_version")


def table_behind(namespace: Any) -> dict[str, Any]:
    """The dict that a class's read-only `__dict__` shows."""
    return gc.get_referents(namespace)[0]


def is_compiler_failure(error: BaseException) -> bool:
    """Whether `torch.compile` itself failed, as opposed to the code that it compiled."""
    # The base of `BackendCompilerFailed`, `TritonMissing` and `GPUTooOldForTriton`.
    from torch._dynamo.exc import ShortenTraceback

    return isinstance(error, ShortenTraceback)


def compiler_is_locked() -> bool:
    """Whether another thread is inside `torch.compile`. This never imports Dynamo."""
    lock = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    if lock is None:
        return False
    if not lock.acquire(blocking=False):
        return True
    lock.release()
    return False


@contextlib.contextmanager
def keeping_distribution_checks() -> Iterator[None]:
    """The first `torch.compile` turns off the checks of `torch.distributions` for the process."""
    distribution = torch.distributions.Distribution
    checks = distribution._validate_args
    try:
        yield
    finally:
        distribution.set_default_validate_args(checks)


def is_dynamo_mark(attribute: str) -> bool:
    """Whether Dynamo left an attribute on a tensor or a function that it has seen."""
    return attribute.startswith(("_dynamo", "_torchdynamo"))


# The attribute by which a callable object tells Dynamo the function to trace in its place.
TRACED_INSTEAD = "_torchdynamo_inline"
