"""The way of a call whose signature is new, from its tensors to something that runs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from autolayout.contraction import ranks
from autolayout.contraction.arguments import Options
from autolayout.contraction.call import Contract, EinsumCall
from autolayout.contraction.describe import DtypeError, describe, make_binder, make_spec
from autolayout.contraction.out import check_out, plain_call
from autolayout.contraction.planning import torch_rules
from autolayout.contraction.planning.equation import LETTERS, Equation, EquationError, brief, parse
from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.runtime.bound import Bound
from autolayout.engine.dispatcher import Resolution, history_of, resolve
from autolayout.errors import MemoryLimitError
from autolayout.hardware.devices import CPU, META
from autolayout.hardware.memmaps import is_mapped, is_read_only
from autolayout.hardware.memory import DeviceMemoryError
from autolayout.settings import current
from autolayout.support.interrupts import own
from autolayout.support.tables import BoundedTable
from autolayout.targets.lookup import on_host
from autolayout.torch_api.einsum import einsum_along
from autolayout.torch_api.modes import any_autocast_enabled

Run = Callable[..., Tensor]  # Takes the operands and, if the call has one, `out`.

_RECHECKED_FROM_BYTES = 256 << 20  # On the host, running out of memory cannot be caught.

# Equations that only permute, by their text and the operand's rank: they need no signature.
transposes: BoundedTable[list[int]] = BoundedTable(1024)


class Unplanned(NamedTuple):
    """A call that needs no plan, or can have none."""

    run: Run
    reason: str
    uses: int | None = None  # As in `Resolution`.


def prepare(
    text: str,
    tensors: Sequence[Tensor],
    options: Options,
    out: Tensor | None = None,
    contract: Contract | None = None,
    plans_meta: bool = False,
) -> Resolution[Bound] | Unplanned:
    """Parse the equation, describe the problem, and have the dispatcher find and bind its plan."""

    def left_to_torch(reason: str, uses: int | None = None) -> Unplanned:
        def run(operands: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
            return plain_call(text, operands, options.layout, out, options.optimize)

        return Unplanned(run, reason, uses)

    if not tensors:
        return left_to_torch("there are no operands")
    try:
        equation = parse(text, tuple([tensor.dim() for tensor in tensors]))
        sizes = equation.sizes([tensor.shape for tensor in tensors])
    except EquationError as error:
        raise _like_torch(error, text, tensors) from None
    if len(tensors) == 1 and out is None and len(sizes) == len(equation.output):
        if not isinstance(tensors[0], Tensor):
            return left_to_torch("the result is the whole array")
        return Unplanned(_view(equation, tensors[0], options), "the result is a view")
    if 0 in sizes.values():
        if not equation.suits_torch:
            return left_to_torch("an operand is empty")
        return Unplanned(_empty(text, options.layout), "an operand is empty")
    if reason := _reason_to_leave(equation, tensors, out, sizes, options, plans_meta):
        return left_to_torch(reason)
    try:
        call = ranks.jointly(
            options.group,
            "describing a contraction",
            lambda: describe_call(equation, tensors, options, out, contract),
        )
    except DtypeError:
        return left_to_torch("torch decides about these dtypes")
    problem = call.problem
    with without_autocast(problem):
        if options.group is not None:
            return ranks.plan_together(call, options.group)
        try:
            resolution = resolve(call, call.settings)
        except MemoryLimitError as error:
            if call.binder.limited or problem.target.is_host:
                raise
            if not problem.is_local():
                raise DeviceMemoryError.of(problem.device, error) from None
            # Nobody asked for this limit. If the device is really full, torch says so.
            return left_to_torch(str(error), uses=1)
    needed = resolution.bound.runner.peak_bytes + problem.result.nbytes()
    if call.limit.share and problem.target.is_host and needed > _RECHECKED_FROM_BYTES:
        return replace(resolution, uses=1)
    if call.squeezed and resolution.uses is None:
        return replace(resolution, uses=history_of(call.spec, call.settings).uses())
    return resolution


@contextlib.contextmanager
def without_autocast(problem: Problem) -> Iterator[None]:
    """A problem with a dtype has autocast's worked in, so autocast has nothing left to do."""
    with contextlib.ExitStack() as stack:
        if problem.dtype is not None and any_autocast_enabled():
            kinds = {problem.device.type, problem.result.device.type}
            for kind in filter(torch.amp.is_autocast_available, kinds):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _reason_to_leave(
    equation: Equation,
    tensors: Sequence[Tensor],
    out: Tensor | None,
    sizes: dict[str, int],
    options: Options,
    plans_meta: bool,
) -> str | None:
    """Why `torch.einsum` gets the call as it is, if so."""
    devices = {tensor.device for tensor in tensors}
    if any(device == META for device in devices) and not (plans_meta and len(devices) == 1):
        return "meta tensors hold no data"
    if len(devices) > 1 and options.device is None:
        return "the operands are on different devices"
    if equation.suits_torch and sum(size > 1 for size in sizes.values()) > len(LETTERS):
        return f"more than {len(LETTERS)} dimensions have a size over 1"
    settings = current()
    limited = options.memory_limit or settings.memory_limit
    if settings.mode == "off" and not (limited or options.device or options.group or options.dtype):
        given = tensors if out is None else [*tensors, out]
        # Torch would need all of an array in a file at once.
        if all(isinstance(x, Tensor) and not is_mapped(x) for x in given):
            return 'the mode is "off"'
    return None


def _like_torch(error: EquationError, text: str, tensors: Sequence[Tensor]) -> Exception:
    """Our message, in the type of exception that torch raises. That depends on its path search."""
    message = f"einsum {brief(text)!r}: {error}"
    try:
        torch_rules.torch_einsum(
            text, *[torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors]
        )
    except own(Exception) as theirs:
        return type(theirs)(message)
    return RuntimeError(message)


def _view(equation: Equation, tensor: Tensor, options: Options) -> Run:
    text, layout = equation.text, options.layout
    if is_read_only(tensor):  # Writing to a view of it would crash the process.
        return lambda operands: plain_call(text, operands, layout, None).clone()
    permutes = len(equation.terms[0]) == len(equation.output)
    # On some devices, autocast converts even the operand of a view.
    if layout == "contiguous" or not (permutes and equation.suits_torch) or any_autocast_enabled():
        return lambda operands: plain_call(text, operands, layout, None)
    dims = [equation.terms[0].index(label) for label in equation.output]
    transposes.remember((text, len(dims)), dims)
    return lambda operands: operands[0].permute(dims)


def _empty(text: str, layout: str) -> Run:
    def run(operands: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        try:
            return plain_call(text, operands, layout, out)
        except own(ArithmeticError, ValueError):  # Torch's path search trips over some empty calls.
            return plain_call("...->...", [einsum_along(text, operands, None)], layout, out)

    return run


def describe_call(
    equation: Equation,
    tensors: Sequence[Tensor],
    options: Options,
    out: Tensor | None,
    contract: Contract | None = None,
) -> EinsumCall:
    if options.device is not None:
        options = options._replace(device=_indexed(options.device, tensors[0].is_meta))
    binder = make_binder(equation, tuple(map(describe, equation.terms, tensors)), options)
    needs_grad = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    if out is not None:
        result = binder.problem.result
        check_out(out, result.shape, result.dtype, any(needs_grad))
        problem = replace(binder.problem, result=describe(result.labels, out))
        binder = replace(binder, problem=problem, plain_order=False, has_out=True)
    spec = make_spec(binder.problem, tensors, needs_grad, options)
    return EinsumCall(binder, spec, tensors, options, contract)


def _indexed(device: torch.device, only_plans: bool) -> torch.device:
    """`device` as tensors on it report it. This fails if there is no such device."""
    if on_host(device):
        return CPU
    return device if only_plans else torch.empty(0, device=device).device
