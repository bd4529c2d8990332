"""Every use of a private torch API, behind a plain name."""

import contextlib
import ctypes
import functools
import gc
import itertools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from autolayout.support.interrupts import import_whole, own

_C = torch._C


def _autocast_on_mps_too() -> bool:
    return _C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


def autocast_getter() -> Callable[[], bool]:
    """The fastest way to ask whether any autocast is on. Torch's own forgets Apple's GPU."""
    return _autocast_on_mps_too if torch.backends.mps.is_built() else _C._is_any_autocast_enabled


any_autocast_enabled = autocast_getter()
deterministic_mode = _C._get_deterministic_algorithms
without_subclasses = _C.DisableTorchFunctionSubclass  # Their `__torch_function__` does not run.
fp32_precision = _C._get_fp32_precision_getter
# Some gradients, such as that of `sgn`, are zeros with a shape and strides but no memory.
is_zero_without_memory = Tensor._is_zerotensor

_dispatch_modes = _C._len_torch_dispatch_stack
function_modes = _C._len_torch_function_stack
_functorch_active = _C._are_functorch_transforms_active
_jit_tracing = _C._is_tracing


def interception() -> str | None:
    """What is watching or transforming torch's operators now, if anything.

    Callers test `torch.compiler.is_compiling()` first, since Dynamo cannot trace this.
    """
    if _functorch_active():
        return "a torch.func transform is active"
    if _dispatch_modes():
        return "a torch dispatch mode is active"
    if _jit_tracing():
        return "the call is being traced"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd is active"
    if function_modes() and not all(
        isinstance(mode, DeviceContext)
        for mode in torch.overrides._get_current_function_mode_stack()
    ):
        return "a torch function mode is active"
    return None


def profiler_enabled() -> bool:
    """Whether `torch.profiler` is recording."""
    return torch.autograd.profiler._is_profiler_enabled


def in_backward() -> bool:
    """Whether this thread is inside a backward pass."""
    return _C._current_graph_task_id() != -1


def running_node() -> str | None:
    """The name of the autograd node that this thread is in, if any."""
    node = _C._current_autograd_node()
    return None if node is None else node.name()


def is_batched_gradient(tensor: Tensor) -> bool:
    """Whether this is the stand-in, without memory, that `is_grads_batched` sends backward."""
    return _C._functorch.is_legacy_batchedtensor(tensor)


def saved_tensor_hooks_active() -> bool:
    """Whether saved-tensor hooks, such as those of checkpointing, are set."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def einsum_along(equation: str, operands: Sequence[Tensor], path: list[int] | None) -> Tensor:
    """`torch.einsum` along a given flat path, without its own search."""
    return torch._VF.einsum(equation, operands, path=path)  # type: ignore[attr-defined]


# From a module's `__dict__`: its submodules, parameters and buffers, and its four tables of hooks.
module_tables = itemgetter(
    *("_modules", "_parameters", "_buffers"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
)


def module_parts(
    module: torch.nn.Module,
) -> tuple[Iterable[Any], Iterable[Any], Iterable[Any], tuple[int, ...]]:
    """A module's own submodules, parameters and buffers (some may be None), and its hooks' ids."""
    submodules, parameters, buffers, *hooks = module_tables(module.__dict__)
    ids = tuple(itertools.chain(*hooks)) if any(hooks) else ()
    return submodules.values(), parameters.values(), buffers.values(), ids


def module_with_parts(module: Any, submodules: list[Any], buffers: list[Any]) -> torch.nn.Module:
    """Another module of the same class and attributes. The lists are as in `module_parts`."""
    twin, attributes = object.__new__(type(module)), module.__dict__
    tables = {"_modules": submodules, "_buffers": buffers}
    new = {name: dict(zip(attributes[name], x, strict=True)) for name, x in tables.items()}
    object.__setattr__(twin, "__dict__", attributes | new)
    return twin


def scripted_code(value: Any) -> str:
    """The graph of a TorchScript function or module as text; empty for anything else."""
    if type(value).__name__ in ("ScriptFunction", "ScriptMethod"):
        return str(value.inlined_graph)
    compiled: Any = value.__dict__.get("_c") if issubclass(type(value), torch.nn.Module) else None
    if type(compiled).__name__ != "ScriptModule":
        return ""
    return "".join(str(compiled._get_method(name).graph) for name in compiled._method_names())


def global_module_hooks() -> list[Any]:
    """The hooks that run around every module."""
    tables = vars(torch.nn.modules.module)
    names = ("forward_pre", "forward", "backward_pre", "backward")
    return [hook for name in names for hook in tables[f"_global_{name}_hooks"].values()]


def storage_id(tensor: Tensor) -> int:
    """Equal for live tensors that share memory. One without a storage has an id of its own."""
    try:
        return _C._storage_address(tensor)  # type: ignore[attr-defined]
    except own(RuntimeError):
        return id(tensor)


def _address_from_storage(tensor: Tensor) -> int:
    return _C._data_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize  # type: ignore[attr-defined]


# Unlike `data_ptr`, this does not ask for writable memory, which would copy a lazy clone.
address_to_read: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address_from_storage)


def write_count(tensor: Tensor) -> int:
    """Grows with each in-place write. Inference tensors keep no count, and give -1."""
    return -1 if tensor.is_inference() else tensor._version


def set_write_count(tensor: Tensor, count: int) -> None:
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (count,))


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """The live table of the hooks that `register_hook` put on a tensor."""
    return tensor._backward_hooks or {}


@functools.cache
def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that an operator may write to.

    The schema alone misses the running statistics of batch and instance norm.
    """
    info = _C._SchemaInfo(operator._schema)
    names = [argument.name for argument in operator._schema.arguments]
    return tuple((index, name) for index, name in enumerate(names) if info.is_mutable(name))


def operator_name(operator: Any) -> tuple[str, str]:
    """An operator's namespace and name, such as `("aten", "add_")`."""
    namespace, _, name = operator._schema.name.partition("::")
    return namespace, name


class _Watcher(TorchDispatchMode):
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
    depth = _dispatch_modes()
    return depth > 0 and isinstance(_C._get_dispatch_stack_at(depth - 1), _Watcher)


@contextlib.contextmanager
def faking_tensors() -> Iterator[Callable[[Tensor], Tensor]]:
    """Run a block without data. Yields the function that makes a tensor's stand-in."""
    import_whole("torch._dynamo")
    from torch._subclasses.fake_tensor import FakeTensorMode

    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True  # It logs each error that it raises.
    try:
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            yield lambda tensor: tensor if mode.is_our_fake(tensor) else mode.from_tensor(tensor)
    finally:
        log.disabled = was_disabled


@contextlib.contextmanager
def recording_allocations() -> Iterator[list[int]]:
    """Yield a list that, after the block, holds this thread's allocations and (negative) frees.

    Kernels' own temporaries are included. While a profiler runs, nothing can be recorded.
    """
    sizes: list[int] = []
    autograd: Any = torch.autograd
    if autograd._profiler_enabled():
        yield sizes
        return
    extras = _C._profiler._ExperimentalConfig()
    state = autograd.ProfilerState.CPU
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(state, False, True, False, False, False, extras)
    )
    # Freeing older tensors now would count against the block, and make torch print a warning.
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield sizes
    finally:
        threads = autograd._disable_profiler_legacy()
        if collecting:
            gc.enable()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    events.sort(key=lambda event: event.start_us())
    sizes += [0, *(event.cpu_memory_usage() + event.cuda_memory_usage() for event in events)]


def is_compiler_failure(error: BaseException) -> bool:
    """Whether `torch.compile` itself failed, as opposed to the code that it compiled."""
    # The base of `BackendCompilerFailed`, `TritonMissing` and `GPUTooOldForTriton`.
    from torch._dynamo.exc import ShortenTraceback

    return isinstance(error, ShortenTraceback)


def cpu_multiplies_in(dtype: torch.dtype) -> bool:
    """Whether oneDNN has matrix products in this half-precision dtype on this CPU."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, name)())


def script_as(function: Any, operator: str) -> None:
    """Make TorchScript compile a call of `function` to an operator, such as `aten::einsum`."""
    torch.jit._builtins._register_builtin(function, operator)


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return _C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    """Autograd nodes are numbered in the order in which they were made."""
    return node._sequence_nr()


def tensors_on_storage(storage: torch.UntypedStorage) -> int:
    """A count that is higher by one for each tensor, in Python or not, that uses `storage`."""
    return _C._storage_Use_Count(storage._cdata)


_einsum_overrides = vars(torch.backends.opt_einsum)
_einsum_flags = vars(_einsum_overrides["m"])


def einsum_path_search() -> str | None:
    """How `torch.einsum` searches for paths now, or None if it does not.

    The attributes of `torch.backends.opt_einsum` say the same, but take microseconds to read.
    """
    if _einsum_overrides.get("enabled", _einsum_flags["enabled"]):
        return _einsum_overrides.get("strategy", _einsum_flags["strategy"])
    return None


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that autograd knows this one as a view of, if any."""
    return tensor._base


def negative_view(tensor: Tensor) -> Tensor:
    """The negated tensor in the same memory: its negative bit is flipped."""
    return torch._neg_view(tensor)


def saved_by(node: Any) -> list[Tensor]:
    """The tensors that an autograd node saved, and whose versions it will check."""
    found = []
    kind: Any = type(node)
    for name in _saved_names(kind):
        saved = getattr(node, name)
        for entry in saved if isinstance(saved, tuple | list) else (saved,):
            if entry is not None and entry.unpack_hook is None and entry.data is not None:
                found.append(entry.data)
    return found


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def compiler_is_locked() -> bool:
    """Whether another thread is inside `torch.compile`. This never imports Dynamo."""
    lock = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    if lock is None:
        return False
    if not lock.acquire(blocking=False):
        return True
    lock.release()
    return False


def keeper_of_private_state() -> Callable[[], None]:
    """Note the dispatch modes, the profiler and Dynamo's stance. Returns what restores them."""
    depth, profiling = _dispatch_modes(), torch.autograd._profiler_enabled()
    flags = {name: on for name, on in vars(_python_dispatch).items() if name.startswith("_is_in_")}
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)

    def restore() -> None:
        while _dispatch_modes() > depth:
            _python_dispatch._pop_mode()
        vars(_python_dispatch).update(flags)
        if not profiling and _C._autograd._profiler_type().name == "LEGACY":
            torch.autograd._disable_profiler_legacy()
        dynamo = sys.modules.get("torch._dynamo.eval_frame")
        if getattr(getattr(dynamo, "_stance", stance), "stance", "") == "force_eager":
            dynamo._stance = stance or dynamo.DynamoStance()  # type: ignore[union-attr]

    return restore


@contextlib.contextmanager
def keeping_distribution_checks() -> Iterator[None]:
    """The first `torch.compile` turns off the checks of `torch.distributions` for the process."""
    distribution = torch.distributions.Distribution
    checks = distribution._validate_args
    try:
        yield
    finally:
        distribution.set_default_validate_args(checks)


def share_write_count(one: Tensor, other: Tensor) -> bool:
    """Whether a write to one counts for the other: so for views and `detach`, not for `data`."""
    if one.is_inference() or other.is_inference():
        return False
    before = other._version
    with torch.autograd._unsafe_preserve_version_counter(one):
        torch.autograd.graph.increment_version(one)
        return other._version != before


def is_dynamo_mark(attribute: str) -> bool:
    """Whether Dynamo left an attribute on a tensor or a function that it has seen."""
    return attribute.startswith(("_dynamo", "_torchdynamo"))


# The attribute by which a callable object tells Dynamo the function to trace in its place.
TRACED_INSTEAD = "_torchdynamo_inline"


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test of whether other tensors are just like these, and all distinct.

    It compares the type, sizes, strides, dtype, device and `requires_grad`, and the dispatch keys,
    which tell the layout, lazy bits, names and inference mode. It does not keep the tensors.
    Given a nested tensor, it aborts the process.
    """
    guards: Any = _C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def thread_pool() -> int:
    """The address of `torch_parallel_for`, from torch's stable C interface."""
    function = ctypes.CDLL(_C.__file__).torch_parallel_for
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules
