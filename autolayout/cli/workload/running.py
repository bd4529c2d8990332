"""Makes the operands of a workload's case, and tunes its call."""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import autolayout
from autolayout.cli.plans import timings
from autolayout.cli.workload.case import Case
from autolayout.engine.dispatcher import forget_tuning_counts
from autolayout.engine.plan import Cause
from autolayout.engine.report import Report
from autolayout.engine.tuning.noise import noise_like
from autolayout.errors import summary
from autolayout.hardware.devices import backend_for
from autolayout.support.strides import span
from autolayout.units import format_bytes

_BUSY_SECONDS = 600.0


@dataclass(frozen=True)
class CaseResult:
    """What became of a case. `source` is a report's, or `"failed"`."""

    number: int
    name: str
    equation: str
    source: str
    reason: str
    winner: str | None = None
    plain_seconds: float | None = None
    winner_seconds: float | None = None
    gain: float | None = None
    tuning_seconds: float = 0.0


def tune_case(number: int, case: Case) -> CaseResult:
    """Give a case its plans. One that fails must not cost the cases after it theirs."""
    result = functools.partial(CaseResult, number, case.name, case.equation)
    before = autolayout.stats().tuning_seconds
    forget_tuning_counts()
    try:
        with threads_of(case):
            report = explain_case(case)
    except Exception as error:
        return result("failed", summary(error))
    if report.cause is Cause.BUSY:
        return result("failed", report.reason)
    spent = autolayout.stats().tuning_seconds - before
    return result(report.source, report.reason, report.winner, *timings(report), spent)


def explain_case(case: Case) -> Report:
    """Make the case's call, and its backward calls, as the current mode would."""
    operands, options = make_operands(case), call_options(case)
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        with autocast_of(case):
            report = autolayout.explain(case.equation, *operands, **options)
        if report.cause is not Cause.BUSY or time.monotonic() > deadline:
            break
        time.sleep(1.0)
    if any(case.gradients()):
        with autocast_of(case):
            result = autolayout.einsum(case.equation, *operands, **options)
        wanted = [operand for operand in operands if operand.requires_grad]
        for gradient in _usual_gradients(result):
            torch.autograd.grad(result, wanted, gradient, retain_graph=True)
    return report


def _usual_gradients(result: torch.Tensor) -> list[torch.Tensor]:
    """Backward has a spec for each layout of the gradient: the result's, row-major, a sum's."""
    like_result = noise_like(torch.empty_like(result), seed=0)
    gradients = (like_result, like_result.contiguous(), result.new_ones(()).expand(result.shape))
    return list({gradient.stride(): gradient for gradient in gradients}.values())


def meta_operands(case: Case) -> list[Tensor]:
    """Tensors without data that have the case's shapes, strides, dtype and `requires_grad`."""
    dtype = getattr(torch, case.dtype)
    all_strides = case.strides or [None] * len(case.shapes)
    return [
        (
            torch.empty(shape, dtype=dtype, device="meta")
            if strides is None
            else torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        ).requires_grad_(wanted)
        for shape, strides, wanted in zip(case.shapes, all_strides, case.gradients(), strict=True)
    ]


def make_operands(case: Case) -> list[Tensor]:
    """Seeded random operands with the case's strides, dtype, device and `requires_grad`."""
    device = available_device(case.device)
    layouts = meta_operands(case)
    needed = sum(span(layout) * layout.element_size() for layout in layouts)
    free = backend_for(device).free_bytes()
    # The host promises memory that it lacks, and then kills the process that touches it.
    if free is not None and needed > free:
        raise MemoryError(
            f"the operands take {format_bytes(needed)}, and {format_bytes(free)} are free"
        )
    operands = []
    for seed, layout in enumerate(layouts):
        values = noise_like(torch.empty(span(layout), dtype=layout.dtype), seed).to(device)
        operand = values.as_strided(layout.shape, layout.stride()).detach()
        operands.append(operand.requires_grad_(layout.requires_grad))
    return operands


def available_device(name: str) -> torch.device:
    """The device of that name, or a `ValueError` if this machine lacks it."""
    if name.partition(":")[0] == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != name.partition(":")[0]:
        valid = "cpu" if accelerator is None else f"cpu, {accelerator.type}"
        raise ValueError(f'this machine has no device "{name}"; it has: {valid}')
    device = torch.device(name)
    if (device.index or 0) >= (count := torch.accelerator.device_count()):
        raise ValueError(f'this machine has no device "{name}"; it has {count} of that kind')
    return device


def call_options(case: Case) -> dict[str, Any]:
    """The keywords of the case's `einsum` call."""
    return {
        "device": case.compute_device and available_device(case.compute_device),
        "memory_limit": case.memory_limit,
        "layout": case.layout,
        "strategies": case.strategies,
    }


@contextlib.contextmanager
def threads_of(case: Case) -> Iterator[None]:
    """Run a block with the case's thread count."""
    before = torch.get_num_threads()
    if case.threads in (None, before):
        yield
        return
    torch.set_num_threads(case.threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def autocast_of(case: Case) -> contextlib.AbstractContextManager[object]:
    """The case's autocast, for the forward call."""
    if not case.autocast:
        return contextlib.nullcontext()
    dtype = None if case.autocast is True else getattr(torch, case.autocast)
    return torch.autocast(case.device.partition(":")[0], dtype=dtype)
