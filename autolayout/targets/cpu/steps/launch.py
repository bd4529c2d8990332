"""What the compiled lowerings share."""

from collections.abc import Sequence

import torch

from autolayout.hardware.devices import registers
from autolayout.layers.steps.builder import SPARE_LABEL, StepBuilder, View
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.targets.cpu.kernels.toolchain import C_TYPES
from autolayout.targets.cpu.routines import copy as copies

CYCLES_PER_SECOND = 3e9
LATENCY = 4  # Cycles before a sum can take its next term.
CACHE_LINE = 64
_COPIED_FROM_ELEMENTS = 1 << 12
_PARALLEL_FROM_SECONDS = 1.5e-5


def can_compile(builder: StepBuilder) -> bool:
    return builder.dtype in C_TYPES and builder.dtype not in HALF_DTYPES


def widest(dtype: torch.dtype) -> int:
    """The elements in a vector register. Complex ones take two registers."""
    return min(registers()[1] // dtype.to_real().itemsize, 16)


def readable(builder: StepBuilder, view: View) -> View:
    """Kernels widen half precision as they read it. Any other dtype is converted first."""
    return view if view.dtype in HALF_DTYPES else builder.in_working_dtype(view)


def threads_for(builder: StepBuilder, serial_seconds: float) -> int:
    return 1 if serial_seconds < _PARALLEL_FROM_SECONDS else builder.rates.threads


def partial_sums(builder: StepBuilder, order: Sequence[str], parts: int) -> View:
    """A buffer with `parts` copies of an output, to be summed over `SPARE_LABEL`."""
    builder.sizes = {**builder.sizes, SPARE_LABEL: parts}
    return builder.new([SPARE_LABEL, *order])


def copy(builder: StepBuilder, source: View, target: View) -> View:
    """As `StepBuilder.copy`, but by the kernel for copies unless that is not worth a launch."""
    read, written = builder.windows(target.order(target.strides), (source, target))
    is_large = builder.usual_count(target.strides) >= _COPIED_FROM_ELEMENTS
    if not (launch := is_large and copies.launch_of(read, written, builder.rates.threads)):
        return builder.copy(source, target)
    builder.emit(launch)
    builder.copied_bytes += builder.count(target.strides) * target.dtype.itemsize
    return target
