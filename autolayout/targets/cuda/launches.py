"""Launches Triton's functions. The first result of each binding is compared with torch's."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from autolayout.errors import DeclinedError, summary
from autolayout.hardware.devices import backend_for
from autolayout.hardware.memory import is_out_of_memory
from autolayout.layers.fused.nest import Nest
from autolayout.program.builder import Builder
from autolayout.program.costs import Rates
from autolayout.program.operations import Launch
from autolayout.program.program import Program
from autolayout.program.windows import Window
from autolayout.support.interrupts import own
from autolayout.support.strides import span_of
from autolayout.targets.calls import getter
from autolayout.targets.cuda import toolchain
from autolayout.targets.cuda.checks import Sample
from autolayout.targets.cuda.source import Stage, bits_of
from autolayout.targets.target import Action, Slots
from autolayout.torch_api.tensors import is_zero_without_memory

# Given a device, a function of Triton's and its number of blocks, and its arguments.
Start = Callable[[torch.device, Callable[..., Any], int, list[Any]], None]

_LAUNCH_SECONDS = 1.5e-5
_OPERATIONS_PER_SECOND = 1e13


class Parameters(NamedTuple):
    stages: tuple[Stage, ...]
    nest: Nest  # What they compute together.
    work: float  # Products for the matrix units if it `is_tiled`, and else additions.
    is_tiled: bool
    is_tf32: bool

    def seconds(self, kernel: object, rates: Rates) -> float:
        nest = self.nest
        moved = sum(
            math.prod([size for size, step in zip(nest.sizes, x.at.steps, strict=True) if step])
            for x in (*nest.loads(), *nest.stores())
        )
        arithmetic = self.work / (rates.products if self.is_tiled else _OPERATIONS_PER_SECOND)
        return len(self.stages) * _LAUNCH_SECONDS + moved / rates.elements + arithmetic


def launch_of(
    builder: Builder,
    nest: Nest,
    stages: Sequence[Stage],
    work: float,
    is_tiled: bool = False,
    is_tf32: bool = False,
) -> Launch:
    """Each of its windows is all the memory of a buffer."""
    windows = []
    for slot in dict.fromkeys(x for stage in stages for x in stage.slots + stage.scalars):
        _, dtype, shape, strides = builder.buffers[slot]
        windows.append(Window(slot, dtype, 0, (span_of(shape, strides),), (1,)))
    kernel = toolchain.Kernel(tuple([stage.function for stage in stages]))
    parameters: Any = Parameters(tuple(stages), nest, work, is_tiled, is_tf32)
    return Launch(tuple(windows), kernel, parameters)


def start_on_gpu(
    device: torch.device, run: Callable[..., Any], blocks: int, args: list[Any]
) -> None:
    with torch.cuda.device(device):
        run(*args, grid=(blocks,), warmup=False)


def bind(launch: Launch, program: Program, start: Start) -> Action:
    """The action raises `DeclinedError` if its kernel is dropped, or cannot be checked just now."""
    kernel, parameters = launch.kernel, cast(Parameters, launch.parameters)
    getters = {x.slot: getter(x, program) for x in launch.windows if x}
    stages = [(toolchain.jitted(x.function), *x[1:]) for x in parameters.stages]
    written, first = parameters.nest.stores()[0].slot, parameters.stages[0]
    # Triton compiles such a function once for each way in which these are aligned.
    aligned, checked = first.slots * first.function.aligns, set[tuple[bool, ...]]()

    def run(memory: dict[int, Tensor]) -> None:
        for function, blocks, pointers, integers, scalars in stages:
            bits = [bits_of(memory[slot].item()) for slot in scalars]
            args = [*[memory[slot] for slot in pointers], *integers, *bits]
            start(memory[written].device, function, blocks, args)

    def fault_of(memory: dict[int, Tensor]) -> str | None:
        try:
            scalars = {slot: memory[slot].item() for x in parameters.stages for slot in x.scalars}
            sample = Sample(parameters.nest, memory, scalars, parameters.is_tf32)
            run(memory)
            return None if sample.is_met() else "its result differs from torch's"
        except own(Exception) as error:
            if is_out_of_memory(error):
                raise
            return f"it failed with {summary(error)}"

    def action(slots: Slots) -> None:
        if kernel in toolchain.failures:
            raise DeclinedError("a kernel was dropped")
        memory = {slot: _as_reals(get(slots)) for slot, get in getters.items()}
        if (kind := tuple([memory[x].data_ptr() % 16 == 0 for x in aligned])) in checked:
            return run(memory)
        if backend_for(memory[written].device).is_capturing():
            raise DeclinedError("a kernel cannot be checked during a capture")
        if fault := fault_of(memory):
            toolchain.drop(kernel, fault)
            raise DeclinedError(fault)
        return checked.add(kind)

    return action


def _as_reals(flat: Tensor) -> Tensor:
    if is_zero_without_memory(flat):
        flat = torch.zeros(flat.shape, dtype=flat.dtype, device=flat.device)
    if flat.dtype.is_complex:
        return torch.view_as_real(flat).view(-1)
    return flat.view(torch.uint8) if flat.dtype == torch.bool else flat
