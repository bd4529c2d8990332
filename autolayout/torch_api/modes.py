"""What is switched on around a call, and our own modes that watch or fake its operators."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from autolayout.support.interrupts import import_whole, own
from autolayout.torch_api.dynamo import is_dynamo_loaded
from autolayout.torch_api.features import FAKING, FUNCTIONS, TUNING
from autolayout.torch_api.lookup import find

_any_autocast = find("torch._C._is_any_autocast_enabled")
_graph_task = find("torch._C._current_graph_task_id")
_saved_tensor_hooks = find("torch._C._autograd._top_saved_tensors_default_hooks")
_DispatchMode: Any = find("torch.utils._python_dispatch.TorchDispatchMode", object)


def _autocast_on_mps_too() -> bool:
    return _any_autocast() or torch.is_autocast_enabled("mps")


def autocast_getter() -> Callable[[], bool]:
    """The fastest way to ask whether any autocast is on. Torch's own forgets Apple's GPU."""
    return _autocast_on_mps_too if torch.backends.mps.is_built() else _any_autocast


any_autocast_enabled = autocast_getter()
deterministic_mode = find("torch._C._get_deterministic_algorithms")
# Inside it, no subclass's `__torch_function__` runs.
without_subclasses = find("torch._C.DisableTorchFunctionSubclass")
fp32_precision = find("torch._C._get_fp32_precision_getter")
_dispatch_modes = find("torch._C._len_torch_dispatch_stack")
function_modes = find("torch._C._len_torch_function_stack")
_jit_tracing = find("torch._C._is_tracing")


def _check_names_first() -> bool:
    """It puts torch's own test in its place, so that later calls pay nothing for the check."""
    global _functorch_active
    if TUNING.obstacle():
        return True
    _functorch_active = torch._C._are_functorch_transforms_active
    return _functorch_active()


_functorch_active = _check_names_first


def interception() -> str | None:
    """Why calls must go to torch as they are, such as a mode that watches its operators.

    Callers test `torch.compiler.is_compiling()` first, since Dynamo cannot trace this.
    """
    if _functorch_active():
        return TUNING.obstacle() or "a torch.func transform is active"
    if _dispatch_modes():
        return "a torch dispatch mode is active"
    if _jit_tracing():
        return "the call is being traced"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd is active"
    if function_modes() and not all(
        isinstance(mode, torch.utils._device.DeviceContext)
        for mode in torch.overrides._get_current_function_mode_stack()
    ):
        return "a torch function mode is active"
    return None


def without_function_mode() -> contextlib.AbstractContextManager[Any]:
    """Takes this thread's innermost torch function mode off, if there is one."""
    return torch.overrides._pop_mode_temporarily() if function_modes() else contextlib.nullcontext()


def is_forward_mode_on() -> bool:
    return forward_ad._current_level >= 0


def in_backward() -> bool:
    """Whether this thread is inside a backward pass."""
    return _graph_task() != -1


def is_wanted(node: Any) -> bool:
    """Whether the backward pass that is running needs the gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except own(RuntimeError):  # It is a leaf that `autograd.grad` was asked for, or no pass runs.
        return True


def running_node() -> str | None:
    """The name of the autograd node that this thread is in, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node.name()


def saved_tensor_hooks_active() -> bool:
    """Whether saved-tensor hooks, such as those of checkpointing, are set."""
    return _saved_tensor_hooks(True) is not None


class _Watcher(_DispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Else the first operator would import Dynamo, which is switched off here anyway."""
        return False

    def __init__(self, on_operator: Callable[..., Any]) -> None:
        super().__init__()
        self._on_operator = on_operator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "_schema"):
            return func(*args, **(kwargs or {}))
        return self._on_operator(func, args, kwargs or {})


@contextlib.contextmanager
def watching_operators(on_operator: Callable[..., Any]) -> Iterator[None]:
    """Send each operator of a block to `on_operator(operator, args, kwargs)`."""
    # Compiled code that first ran under a dispatch mode would stay eager for good.
    eager = torch.compiler.set_stance if is_dynamo_loaded() else contextlib.nullcontext
    with eager("force_eager"), _Watcher(on_operator):
        yield


def operators_are_watched() -> bool:
    """Whether the innermost dispatch mode is that of `watching_operators`."""
    depth = _dispatch_modes() if FUNCTIONS.is_on else 0
    return depth > 0 and isinstance(torch._C._get_dispatch_stack_at(depth - 1), _Watcher)


@contextlib.contextmanager
def faking_tensors() -> Iterator[Callable[[Tensor], Tensor]]:
    """Run a block without data. Yields the function that makes a tensor's stand-in."""
    FAKING.require()
    import_whole("torch._dynamo")
    from torch._subclasses.fake_tensor import FakeTensorMode

    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True  # It logs each error that it raises.
    try:
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            yield lambda tensor: tensor if mode.is_our_fake(tensor) else mode.from_tensor(tensor)
    finally:
        log.disabled = was_disabled
