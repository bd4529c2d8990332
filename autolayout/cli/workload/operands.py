"""The operands and the context of a workload's case."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autolayout.cli.workload.case import Case
from autolayout.hardware.devices import backend_for
from autolayout.tuning.noise import noise_like, span
from autolayout.units import format_bytes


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
