"""What the compiled lowerings share."""

from collections.abc import Sequence

import torch

from autolayout.contraction.planning.problem import HALF_DTYPES
from autolayout.layers.steps.builder import SPARE_LABEL, Builder, View
from autolayout.layers.steps.pairs import in_working_dtype
from autolayout.program.operations import Launch, Parameters
from autolayout.targets.cpu.kernels.toolchain import C_TYPES, Kernel, registers
from autolayout.targets.cpu.steps.loops_source import Axis

CYCLES_PER_SECOND = 3e9
_PARALLEL_FROM_SECONDS = 1.5e-5


def can_compile(builder: Builder) -> bool:
    dtype = builder.dtype
    return builder.problem.device.type == "cpu" and dtype in C_TYPES and dtype not in HALF_DTYPES


def widest(dtype: torch.dtype) -> int:
    """The elements in a vector register. Complex ones take two registers."""
    return min(registers()[1] // dtype.to_real().itemsize, 16)


def readable(builder: Builder, view: View) -> View:
    """Kernels widen half precision as they read it. Any other dtype is converted first."""
    return view if view.dtype in HALF_DTYPES else in_working_dtype(builder, view)


def threads_for(builder: Builder, serial_seconds: float) -> int:
    return 1 if serial_seconds < _PARALLEL_FROM_SECONDS else builder.problem.threads


def partial_sums(builder: Builder, order: Sequence[str], parts: int) -> View:
    """A buffer with `parts` copies of an output, to be summed over `SPARE_LABEL`."""
    builder.sizes = {**builder.sizes, SPARE_LABEL: parts}
    return builder.new([SPARE_LABEL, *order])


def emit(builder: Builder, kernel: Kernel, parameters: Parameters, views: Sequence[View]) -> None:
    builder.emit(Launch(kernel, parameters, tuple([view.window() for view in views])))


def shared_loops(axes: Sequence[Axis], threads: int) -> tuple[int, int]:
    """How many outer loops to spread over the threads, and how many tasks they make."""
    shared, tasks = 0, 1
    for size, strides, tile, width in axes:
        if threads > 1 and strides[-1] and tasks < 8 * threads:
            shared, tasks = shared + 1, tasks * -(-size // (tile * width))
    return shared, tasks
