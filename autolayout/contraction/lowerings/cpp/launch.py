"""What the compiled lowerings share."""

import ctypes
from collections.abc import Sequence

import torch

from autolayout.contraction.lowerings.builder import SPARE_LABEL, Builder, Slots, View
from autolayout.contraction.lowerings.cpp.loops_source import Axis
from autolayout.contraction.lowerings.pairs import in_working_dtype
from autolayout.kernels.toolchain import (
    C_TYPES,
    Source,
    functions,
    registers,
)
from autolayout.torch_private import is_zero_without_memory
from autolayout.tuning.noise import span

CYCLES_PER_SECOND = 3e9
_CALL_SECONDS = 1.5e-6
_PARALLEL_FROM_SECONDS = 1.5e-5


def can_compile(builder: Builder) -> bool:
    dtype = builder.dtype
    return builder.problem.device.type == "cpu" and dtype in C_TYPES and dtype != torch.bfloat16


def widest(builder: Builder) -> int:
    """The elements in a vector register. Complex ones take two registers."""
    return registers()[1] // builder.dtype.to_real().itemsize


def readable(builder: Builder, view: View) -> View:
    """Kernels widen bfloat16 as they read it. Any other dtype is converted first."""
    return view if view.dtype == torch.bfloat16 else in_working_dtype(builder, view)


def threads_for(builder: Builder, serial_seconds: float) -> int:
    return 1 if serial_seconds < _PARALLEL_FROM_SECONDS else builder.problem.threads


def partial_sums(builder: Builder, order: Sequence[str], parts: int) -> View:
    """A buffer with `parts` copies of an output, to be summed over `SPARE_LABEL`."""
    builder.sizes = {**builder.sizes, SPARE_LABEL: parts}
    return builder.new([SPARE_LABEL, *order])


def launch(
    builder: Builder, source: Source, numbers: list[int], views: Sequence[View], seconds: float
) -> None:
    """Emit a call of the kernel with these parameters, and a pointer for each view."""
    parameters = (ctypes.c_longlong * len(numbers))(*numbers)
    places = [(view.slot, view.offset * view.dtype.itemsize) for view in views]
    operands = [view.slot for view in views if view.slot < builder.result_slot]
    function = None

    def operation(slots: Slots) -> None:
        nonlocal function
        if function is None:  # It is compiled after the whole program is built.
            function = functions[source]
        for slot in operands:
            if is_zero_without_memory(tensor := slots[slot]):  # Autograd makes such tensors.
                slots = list(slots)
                slots[slot] = torch.zeros(span(tensor), dtype=tensor.dtype, device=tensor.device)
        function(parameters, *[slots[slot].data_ptr() + offset for slot, offset in places])

    builder.sources.append(source)
    builder.emit(operation, seconds + _CALL_SECONDS)


def shared_loops(axes: Sequence[Axis], threads: int) -> tuple[int, int]:
    """How many outer loops to spread over the threads, and how many tasks they make."""
    shared, tasks = 0, 1
    for size, strides, tile, width in axes:
        if threads > 1 and strides[-1] and tasks < 8 * threads:
            shared, tasks = shared + 1, tasks * -(-size // (tile * width))
    return shared, tasks
