"""The way of a call whose signature is new, from its tensors to something that runs."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autolayout.contraction import ranks
from autolayout.contraction.arguments import Options
from autolayout.contraction.call import EinsumCall
from autolayout.contraction.describe import DtypeError, make_binder, make_spec, writing_to
from autolayout.contraction.gradients import Differentiable
from autolayout.contraction.out import can_write_directly, check_out, plain_call
from autolayout.contraction.planning import torch_rules
from autolayout.contraction.planning.equation import LETTERS, Equation, EquationError, parse
from autolayout.contraction.runtime.bound import Bound
from autolayout.contraction.runtime.memmaps import is_mapped, is_read_only
from autolayout.dispatcher import BoundedTable, Resolution, history_of, resolve
from autolayout.errors import MemoryLimitError
from autolayout.hardware.memory import DeviceMemoryError
from autolayout.interrupts import own
from autolayout.profiling import named_range
from autolayout.settings import Settings, current
from autolayout.spec.context import context_signature
from autolayout.torch_private import (
    any_autocast_enabled,
    einsum_along,
    einsum_path_search,
    interception,
)

Run = Callable[..., Tensor]  # Takes the operands and, if the call has one, `out`.

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_RECHECKED_FROM_BYTES = 256 << 20  # On the host, running out of memory cannot be caught.

bound: BoundedTable[Run] = BoundedTable(4096)
# Equations that only permute, by their text and the operand's rank: they need no signature.
transposes: BoundedTable[list[int]] = BoundedTable(1024)


@dataclass(frozen=True, slots=True)
class Prepared:
    run: Run
    resolution: Resolution[Bound] | None = None
    reason: str = ""  # Why there is no resolution.
    lasting: bool = True
    uses: int | None = None  # As in `Resolution`.

    def kept_under(self, key: Hashable) -> Run:
        """What to run now. Later calls find it in the table, for as long as it lasts."""
        run = bound.expiring(key, self.run, self.uses)
        if self.lasting:
            bound.remember(key, run)
        return run


def tensor_signatures(operands: Sequence[Any]) -> list[Hashable] | None:
    """None unless all operands are ordinary dense tensors."""
    signatures: list[Hashable] = []
    for x in operands:
        if type(x) not in _PLAIN_TYPES or x.layout is not torch.strided or x.is_nested:
            return None
        signatures.append(
            (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_conj(), x.is_neg())
        )
    if len(operands) > 2:
        signatures.append(einsum_path_search())
    return signatures


def contract(
    equation: Any, operands: Sequence[Any], options: Options, out: Tensor | None = None
) -> Tensor:
    """The general entry: any options, and operands that may be mapped files."""
    signatures = None if interception() else tensor_signatures(with_out(operands, out))
    if signatures is None or not isinstance(equation, str):
        if options.dtype is not None:
            operands = [operand.to(options.dtype) for operand in operands]
        return plain_call(equation, operands, options.layout, out)
    if out is not None and not can_write_directly(out, operands):
        result = contract(equation, operands, options)
        return plain_call("...->...", [result], "same", out)
    settings = current()
    kinds = [(is_mapped(x), is_read_only(x)) for x in with_out(operands, out)]
    context = (settings, context_signature(), torch.is_grad_enabled())
    key = (equation, options, out is None, context, *signatures, *kinds)
    run = bound.get(key)
    if run is None:
        run = prepare(equation, operands, options, settings, out).kept_under(key)
    with named_range("einsum"):
        if out is None:
            return run(operands)
        run(operands, out)
    torch.autograd.graph.increment_version(out)  # Kernels write behind torch's back.
    return out


def obstacle_to_planning(equation: Any, tensors: Sequence[Any]) -> str | None:
    """Why `contract` hands a call to torch without looking at it, if it does."""
    if not isinstance(equation, str) or tensor_signatures(tensors) is None:
        return interception() or "an operand is not an ordinary dense tensor"
    return interception()


def with_out(operands: Sequence[Any], out: Tensor | None) -> Sequence[Any]:
    return operands if out is None else [*operands, out]


def prepare(
    text: str,
    tensors: Sequence[Tensor],
    options: Options,
    settings: Settings,
    out: Tensor | None = None,
    plans_meta: bool = False,
) -> Prepared:
    def left_to_torch(reason: str) -> Prepared:
        layout = options.layout
        return Prepared(lambda x, out=None: plain_call(text, x, layout, out), reason=reason)

    if not tensors:
        return left_to_torch("there are no operands")
    try:
        equation = parse(text, tuple([tensor.dim() for tensor in tensors]))
        sizes = equation.sizes([tensor.shape for tensor in tensors])
    except EquationError as error:
        raise _like_torch(error, text, tensors) from None
    if len(tensors) == 1 and out is None and len(sizes) == len(equation.output):
        return Prepared(_view(equation, tensors[0], options), reason="the result is a view")
    if 0 in sizes.values():
        return Prepared(_empty(text, options.layout), reason="an operand is empty")
    if reason := _reason_to_leave(tensors, sizes, options, settings, plans_meta):
        return left_to_torch(reason)
    try:
        binder = ranks.jointly(
            options.group,
            "describing a contraction",
            lambda: make_binder(equation, sizes, tensors, options, settings),
        )
    except DtypeError:
        return left_to_torch("torch decides about these dtypes")
    grad_mode = torch.is_grad_enabled()
    needs_grad = [grad_mode and tensor.requires_grad for tensor in tensors]
    if out is not None:
        check_out(out, binder.problem.result.shape, binder.problem.result.dtype, any(needs_grad))
        binder = writing_to(binder, out)
    problem = binder.problem
    spec = make_spec(problem, tensors, needs_grad, options, settings)
    call = EinsumCall(binder, spec, tensors, options, settings)

    # The problem has autocast's dtype worked in, so autocast has nothing left to do.
    devices = {problem.device.type, problem.result.device.type}
    quiet = devices if any_autocast_enabled() and problem.dtype is not None else set()
    with _without_autocast(quiet) if quiet else contextlib.nullcontext():
        if options.group is None:
            try:
                resolution = resolve(call, settings)
            except MemoryLimitError as error:
                if binder.limited or problem.device.type == "cpu":
                    raise
                if not problem.is_local():
                    raise DeviceMemoryError.of(problem.device, error) from None
                # Nobody asked for this limit. If the device is really full, torch says so.
                return replace(left_to_torch(str(error)), lasting=False)
            runner = resolution.bound.runner
            run = getattr(runner, "shortcut", None) if out is None and not binder.limited else None
            run = run or resolution.bound.run
        else:
            resolution, run = ranks.plan_together(call, options.group)
    if quiet:
        run = _without_autocast(quiet)(run)
    if any(needs_grad):
        run = Differentiable(run, contract, problem, options, settings)
    needed = resolution.bound.runner.peak_bytes + problem.result.nbytes()
    rechecked = call.limit.share and problem.device.type == "cpu" and needed > _RECHECKED_FROM_BYTES
    uses = resolution.uses or (history_of(spec, settings).uses() if call.squeezed else None)
    return Prepared(run, resolution, lasting=resolution.lasting and not rechecked, uses=uses)


@contextlib.contextmanager
def _without_autocast(device_types: set[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type in filter(torch.amp.is_autocast_available, device_types):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _reason_to_leave(
    tensors: Sequence[Tensor],
    sizes: dict[str, int],
    options: Options,
    settings: Settings,
    plans_meta: bool,
) -> str | None:
    """Why `torch.einsum` gets the call as it is, if so."""
    devices = {tensor.device for tensor in tensors}
    if any(device.type == "meta" for device in devices) and not (plans_meta and len(devices) == 1):
        return "meta tensors hold no data"
    if len(devices) > 1 and options.device is None:
        return "the operands are on different devices"
    if len(sizes) > len(LETTERS) and sum(size > 1 for size in sizes.values()) > len(LETTERS):
        return f"more than {len(LETTERS)} dimensions have a size over 1"
    limited = options.memory_limit or settings.memory_limit
    if settings.mode == "off" and not (limited or options.device or options.group or options.dtype):
        return 'the mode is "off"'
    return None


def _like_torch(error: EquationError, text: str, tensors: Sequence[Tensor]) -> Exception:
    """Our message, in the type of exception that torch raises. That depends on its path search."""
    message = f"einsum {text!r}: {error}"
    try:
        torch_rules.torch_einsum(text, *[torch.empty_like(x, device="meta") for x in tensors])
    except own(Exception) as theirs:
        return type(theirs)(message)
    return RuntimeError(message)


def _view(equation: Equation, tensor: Tensor, options: Options) -> Run:
    text, layout = equation.text, options.layout
    if is_read_only(tensor):  # Writing to a view of it would crash the process.
        return lambda operands: plain_call(text, operands, layout, None).clone()
    permutes = len(equation.terms[0]) == len(equation.output)
    # On some devices, autocast converts even the operand of a view.
    if layout == "contiguous" or not permutes or any_autocast_enabled():
        return lambda operands: plain_call(text, operands, layout, None)
    dims = [equation.terms[0].index(label) for label in equation.output]
    transposes.remember((text, len(dims)), dims)
    return lambda operands: operands[0].permute(dims)


def _empty(text: str, layout: str) -> Run:
    def run(operands: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        try:
            return plain_call(text, operands, layout, out)
        except own(ArithmeticError, ValueError):  # Torch's path search trips over some empty calls.
            return plain_call("...->...", [einsum_along(text, list(operands), None)], layout, out)

    return run
