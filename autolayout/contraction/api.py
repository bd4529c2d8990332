"""`einsum`: read the arguments, make the signature, and run what is bound to it."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from autolayout.contraction import ranks
from autolayout.contraction.arguments import (
    Arguments,
    Options,
    read_call,
    read_options,
    read_out,
    with_small_conversions,
)
from autolayout.contraction.gradients import Differentiable
from autolayout.contraction.out import (
    can_write_directly,
    check_out,
    copied_in_slabs,
    plain_call,
    scratch_for,
)
from autolayout.contraction.prepare import Run, Unplanned, prepare, transposes, without_autocast
from autolayout.contraction.runtime.bound import Bound
from autolayout.contraction.runtime.stored import Stored
from autolayout.contraction.short_steps import by_torchs_autograd
from autolayout.contraction.templates import Key, templates_for
from autolayout.engine.signatures import SignatureTable
from autolayout.engine.spec.context import context_signature
from autolayout.errors import one_of
from autolayout.hardware import memmaps
from autolayout.hardware.memmaps import is_mapped, is_read_only
from autolayout.hardware.openblas import with_idle_threads_asleep
from autolayout.settings import LAYOUTS, current
from autolayout.support.tables import BoundedTable
from autolayout.torch_api.cover import everywhere
from autolayout.torch_api.einsum import einsum_path_search
from autolayout.torch_api.features import SCRIPTING
from autolayout.torch_api.modes import any_autocast_enabled, interception, saved_tensor_hooks_active
from autolayout.torch_api.modules import script_as
from autolayout.torch_api.profiling import named_range, profiler_enabled
from autolayout.torch_api.tensors import tensor_guard

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_ONLY_LAYOUT = {layout: Options(layout) for layout in LAYOUTS}
_BESIDE_NUMPY_FROM = 1 << 15  # Elements. A smaller call is over before a thread would wake again.
_grad_enabled = torch.is_grad_enabled

_bindings: SignatureTable[Run] = SignatureTable(4096)
# With many operands, comparing them to the last call's is far quicker than describing them.
_GUARDED_FROM = 5
_networks: BoundedTable[tuple[Callable[..., bool], Key]] = BoundedTable(64)
_is_nested = operator.attrgetter("is_nested")


def einsum(
    equation: Any,
    *operands: Any,
    out: Any = None,
    device: torch.device | str | int | None = None,
    memory_limit: int | float | str | None = None,
    layout: str = "same",
    strategies: Iterable[str] | None = None,
    group: Any = None,
    optimize: Any = None,
) -> Tensor:
    """`torch.einsum`, made in the way that is fastest for these operands on this machine.

    Args:
        equation: As for `torch.einsum`, and with any symbol of `opt_einsum.get_symbol`. The sublist
            form works too, with any integers from 0.
        operands: Tensors, NumPy arrays, memmaps, arrays of h5py or zarr; or one list of them.
        out: Any of these to write to, of the result's shape and dtype.
        device: Where to compute. The result comes back where the operands are.
        memory_limit: What the call may allocate on that device, apart from the result:
            bytes, `"2GiB"`, `"80%"` of the free memory, or `"none"`. By default `"90%"`.
        layout: The result's stride order: `"same"` as torch's, `"contiguous"`, or `"any"`.
        strategies: Which of `"native"`, `"lowered"`, `"compiled"` and `"chunked"` may win.
        group: A `torch.distributed` process group whose ranks share the work.
        optimize: A path, the name of a path search or an optimiser, as opt_einsum takes them.

    >>> import autolayout, torch
    >>> autolayout.einsum("ij,jk->ik", torch.ones(2, 3), torch.ones(3, 1))
    tensor([[3.],
            [3.]])
    """
    if is_compiling():
        return plain_call(*read_call(equation, operands), one_of("layout", layout, LAYOUTS), out)
    if (
        out is device is strategies is group is memory_limit is optimize is None
        and layout in LAYOUTS
    ):
        if len(operands) == 1 and type(only := operands[0]) is Tensor and type(equation) is str:
            dims = transposes.get((equation, only.dim()))
            if dims and layout == "same" and not any_autocast_enabled():
                return only.permute(dims)
        run = _bindings.get(signature(equation, operands, _ONLY_LAYOUT[layout], None))
        if run is not None and not profiler_enabled():
            return run(operands)
    options = device, memory_limit, layout, strategies, group, optimize
    run = functools.partial(contract, *read_all(equation, operands, out, *options))
    if sum([x.size for x in operands if isinstance(x, np.ndarray)]) >= _BESIDE_NUMPY_FROM:
        return with_idle_threads_asleep(run)
    return run()


script_as(einsum, "aten::einsum")


def read_all(
    equation: Any,
    operands: tuple[Any, ...],
    out: Any = None,
    device: Any = None,
    memory_limit: Any = None,
    layout: str = "same",
    strategies: Iterable[str] | None = None,
    group: Any = None,
    optimize: Any = None,
) -> Arguments:
    """The arguments of `contract`. With a group, only once all its ranks have the same."""

    def read() -> Arguments:
        options = read_options(device, memory_limit, layout, strategies, group, optimize)
        text, given = read_call(equation, operands)
        return text, with_small_conversions(given, options), options, read_out(out)

    return read() if group is None else ranks.read_together(group, read)


def signature(
    equation: Any, operands: Sequence[Any], options: Options, out: Tensor | None
) -> Key | None:
    """The exact key of a call. None if it must go to torch as it is."""
    if interception() or not isinstance(equation, str):
        return None
    search = len(operands) > 2 and einsum_path_search()
    parts: list[Any] = [
        (equation, options, out is None, current(), context_signature(), _grad_enabled(), search)
    ]
    is_network = len(operands) >= _GUARDED_FROM and out is None and not memmaps.in_use
    if is_network and (known := _networks.get((parts[0], len(operands)))):
        is_plain = set(map(type, operands)).issubset(_PLAIN_TYPES)
        if is_plain and not any(map(_is_nested, operands)) and known[0](*operands):
            return known[1]
    for x in operands if out is None else (*operands, out):
        if type(x) not in _PLAIN_TYPES or x.layout is not torch.strided or x.is_nested:
            return None
        memory = (is_mapped(x), is_read_only(x)) if memmaps.in_use else None
        parts.append(
            (
                x.shape,
                x.stride(),
                x.dtype,
                x.device,
                x.requires_grad,
                x.is_conj(),
                x.is_neg(),
                memory,
            )
        )
    key = tuple(parts)
    if is_network and len(set(map(id, operands))) == len(operands):
        _networks.remember((parts[0], len(operands)), (tensor_guard(operands), key))
    return key


def contract(
    equation: Any,
    operands: Sequence[Any],
    options: Options,
    out: Tensor | None = None,
    run: Run | None = None,
) -> Tensor:
    """Make a call whose arguments have been read: by `run`, or as its signature is bound."""
    key = signature(equation, operands, options, out)
    if key is None:
        if any(isinstance(x, Stored) for x in (*operands, out)):
            return _with_stored_arrays(equation, operands, options, out, run)
        if options.dtype is not None:
            operands = [operand.to(options.dtype) for operand in operands]
        return plain_call(equation, operands, options.layout, out, options.optimize)
    if out is not None and not can_write_directly(out, operands):
        return _through_a_temporary(equation, operands, options, out, run)
    run = run or _bindings.get(key) or _bind(key, equation, operands, options, out)
    with named_range("einsum"):
        if out is None:
            return run(operands)
        run(operands, out)
    torch.autograd.graph.increment_version(out)  # Kernels write behind torch's back.
    return out


def can_take_blocks(equation: Any, operands: Sequence[Any], options: Options, out: Any) -> bool:
    """Whether a call has stored arrays, and nothing that needs them whole."""
    tensors = [x for x in (*operands, out) if x is not None and not isinstance(x, Stored)]
    if len(tensors) == len(operands) + (out is not None):
        return False
    if signature(equation, tensors, options, None) is None:
        return False
    return not any(x.is_meta or (x.requires_grad and _grad_enabled()) for x in tensors)


def _with_stored_arrays(
    equation: Any, operands: Sequence[Any], options: Options, out: Any, run: Run | None
) -> Any:
    if can_take_blocks(equation, operands, options, out):
        if out is not None and not can_write_directly(out, operands):
            return _through_a_temporary(equation, operands, options, out, run)
        if run is None:
            found = prepare(equation, operands, options, out, contract)
            if not isinstance(found, Unplanned):
                # Such a call has no signature, and its binding serves it alone.
                run = _bindings.bind(None, runnable(found.bound, operands, options), 1, found.count)
    if run is not None:
        result = run(operands, out)
        if isinstance(out, Tensor):
            torch.autograd.graph.increment_version(out)
        return out.array if isinstance(out, Stored) else result
    operands = [x.read() if isinstance(x, Stored) else x for x in operands]
    if isinstance(out, Stored):
        return _through_a_temporary(equation, operands, options, out, None)
    return contract(equation, operands, options, out)


def _through_a_temporary(
    equation: Any, operands: Sequence[Any], options: Options, out: Any, run: Run | None
) -> Any:
    """Write to `out` only once every operand has been read."""
    scratch = scratch_for(out, options.memory_limit) if run is options.group is None else None
    result = contract(equation, operands, options, scratch, run)
    if scratch is None and not isinstance(out, Stored):
        return plain_call("...->...", [result], "same", out)
    check_out(out, result.shape, result.dtype, result.requires_grad)
    may_be_a_view = scratch is None and len(operands) == 1 and isinstance(operands[0], Tensor)
    return copied_in_slabs(out, result.clone() if may_be_a_view else result)


def _bind(
    key: Key, text: str, tensors: Sequence[Tensor], options: Options, out: Tensor | None
) -> Run:
    SCRIPTING.obstacle()  # It warns here, since an import must not.
    templates, numbers = templates_for(key)
    if bound := templates.fill(numbers):
        return _bindings.remember(key, runnable(bound, tensors, options))
    found = prepare(text, tensors, options, out, contract)
    if isinstance(found, Unplanned):
        return _bindings.bind(key, found.run, found.uses)
    templates.learn(numbers, found, options)
    return _bindings.bind(key, runnable(found.bound, tensors, options), found.uses, found.count)


def runnable(bound: Bound, tensors: Sequence[Tensor], options: Options) -> Run:
    """A bound recipe, with autocast and autograd taken care of."""
    needs_grad = _grad_enabled() and any(tensor.requires_grad for tensor in tensors)

    def by_torch(tunes_operators: bool) -> Run | None:
        may = needs_grad and bound.recipe.autograd
        return by_torchs_autograd(bound.binder, options, tunes_operators) if may else None

    def cast(run: Run) -> Run:
        return without_autocast(bound.binder.problem)(run) if any_autocast_enabled() else run

    if (short := by_torch(False)) or not needs_grad:
        return cast(short or bound.entry())
    ours = Differentiable(cast(bound.entry()), contract, bound.binder, options)
    if (tuned := by_torch(True)) is None:
        return ours
    return functools.partial(_where_operators_are_tuned, cast(tuned), ours)


def _where_operators_are_tuned(run: Run, otherwise: Run, operands: Sequence[Tensor]) -> Tensor:
    """A checkpoint must save the same when it is recomputed, which may be after a patch's end."""
    return (run if everywhere[0] and not saved_tensor_hooks_active() else otherwise)(operands)
