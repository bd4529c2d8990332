"""A compiled copy between two stride orders, for the inputs that kernels pack."""

import math

from autolayout.contraction.planning.costs import Rates
from autolayout.layers.steps.builder import Builder, View
from autolayout.program.operations import Dim
from autolayout.targets.cpu.kernels.toolchain import C_TYPES
from autolayout.targets.cpu.steps import launch
from autolayout.targets.cpu.steps.loops_cost import LoopParameters
from autolayout.targets.cpu.steps.loops_source import RUNTIME, Axis, LoopKernel

_CACHE_LINE = 64
_READS_PER_LINE = 4  # Neighbours taken from a line at once, before another may evict it.
_SECONDS_PER_ELEMENT = 4e-10
_MIN_ELEMENTS = 1 << 12


class _Parameters(LoopParameters):
    def seconds(self, kernel: LoopKernel, rates: Rates) -> float:
        elements = math.prod([axis.size for axis in self.axes])
        return elements * (_SECONDS_PER_ELEMENT / self.threads + 2 / rates.elements)


def copy(builder: Builder, is_general: bool, source: View, target: View) -> View:
    """As `Builder.copy`. Each turn of the innermost loop writes whole cache lines."""
    elements = builder.count(target.strides)
    is_small = builder.usual_count(target.strides) < _MIN_ELEMENTS
    if is_small or source.dtype not in C_TYPES or target.dtype != builder.dtype:
        return builder.copy(source, target)
    *outer, written = builder.dims(target.order(target.strides), (source, target))
    read = min(outer, key=lambda dim: dim.strides[0], default=written)
    itemsize = target.dtype.itemsize
    room = builder.room(written, is_general)
    width = min(launch.widest(builder.dtype), 1 << room.bit_length() - 1)
    per_line = max(1, min(_CACHE_LINE // (width * itemsize), room // width))
    axes = [_axis(dim) for dim in outer if dim is not read]
    inner = [_axis(written, per_line, width)]
    if read is not written:
        if read.strides[0] < written.strides[0]:
            run = builder.room(read, is_general)
            is_square = read.strides[0] == 1 and run >= width and not target.dtype.is_complex
            inner.append(_axis(read, width if is_square else min(_READS_PER_LINE, run)))
        else:
            inner.insert(0, _axis(read))
    axes += inner

    threads = launch.threads_for(builder, elements * _SECONDS_PER_ELEMENT)
    general = [
        axis._replace(size=RUNTIME, strides=tuple(s if s == 1 else RUNTIME for s in axis.strides))
        for axis in axes
    ]
    kernel = LoopKernel(tuple(general), (source.dtype, target.dtype), -1)
    launch.emit(builder, kernel, _Parameters(threads, 0, tuple(axes)), (source, target))
    builder.copied_bytes += elements * itemsize
    builder.free(source)
    return target


def _axis(dim: Dim, tile: int = 1, width: int = 1) -> Axis:
    return Axis(dim.size, dim.strides, tile, width)
