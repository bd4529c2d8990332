"""A convolution or a matrix product with packed weights and a fused epilogue, by `panels.h`."""

import functools
import math
from typing import NamedTuple

from autolayout.layers.convolution import CHANNELS_LAST, Layer, Part, parts
from autolayout.program.builder import Schedule
from autolayout.program.operations import Window
from autolayout.program.windows import permuted, sliced, split
from autolayout.targets.cpu.routines.copy import copy
from autolayout.targets.cpu.routines.geometry import (
    Finish,
    Geometry,
    cached_floats,
    even_blocks,
    finish,
    geometry,
    readable,
)
from autolayout.targets.cpu.routines.routine import Source, threads_for, tiled
from autolayout.targets.cpu.steps.tiles_source import padded
from autolayout.targets.runner import derived

_FEW_CHANNELS = 8  # Up to here, the taps of a line are read as one run.
_MAX_TERMS = 256  # In one pass. A longer sum of one sign would drift.
_TASK_CYCLES = 20_000
_TASKS_PER_THREAD = 4


class _Parameters(NamedTuple):
    geometry: Geometry
    finish: Finish
    groups: int
    columns: int  # Per group, as are the channels.
    channels: int
    block_rows: int
    block_taps: int
    block_channels: int
    task_panels: int
    zeros: int
    scratch_step: int


SOURCE = Source("panels", _Parameters, 8, ("floats", "activations", "affine"))


def emit(schedule: Schedule, layer: Layer, out: Window | None = None) -> Window:
    """Returns the result, with its channels last."""
    is_narrow = layer.x.shape[1] <= _FEW_CHANNELS and layer.taps[2] > 1
    joins_taps = is_narrow and layer.groups == layer.dilation[2] == 1 and not layer.is_transposed
    layer = readable(schedule, _with_padding(schedule, layer) if joins_taps else layer)
    out = out or schedule.new(layer.shape, CHANNELS_LAST)
    for part in parts(layer, out):
        _launch(schedule, layer, part, joins_taps)
    return out


def _with_padding(schedule: Schedule, layer: Layer) -> Layer:
    """The same layer on a dense copy of its input, with the padding of each line written out."""
    *shape, width = layer.x.shape
    margin = layer.padding[2]
    end = max((layer.sizes[2] - 1) * layer.stride[2] + layer.taps[2] - margin - width, 0)
    x = schedule.new((*shape, margin + width + end), CHANNELS_LAST)
    copy(schedule, None, sliced(x, 4, 0, margin))
    copy(schedule, None, sliced(x, 4, margin + width, end))
    copy(schedule, layer.x, sliced(x, 4, margin, width))
    return layer._replace(x=x, padding=(*layer.padding[:2], 0))


def _pack(panel: int, schedule: Schedule, weight: Window) -> Window:
    groups, columns, channels, *taps = weight.shape
    whole, rest = divmod(columns, panel)
    packed = schedule.new((groups, whole + bool(rest), *taps, channels, panel))
    target = permuted(packed, (0, 1, 6, 5, 2, 3, 4))
    copy(schedule, split(weight, 1, whole, panel), sliced(target, 1, 0, whole))
    if rest:
        last = sliced(target, 1, whole, 1)
        copy(schedule, None, last)
        source = split(sliced(weight, 1, whole * panel, rest), 1, 1, rest)
        copy(schedule, source, sliced(last, 2, 0, rest))
    return packed


def _launch(schedule: Schedule, layer: Layer, part: Part, joins_taps: bool) -> None:
    groups, columns, channels = part.weight.shape[:3]
    kernel, shape = tiled(SOURCE, columns), geometry(layer, part)
    panel, tile_rows = kernel.panel, kernel.tile.rows
    if joins_taps:
        channels, shape = channels * shape.taps[2], shape._replace(taps=(*shape.taps[:2], 1))
    rows, taps, panels = (
        math.prod(shape.pixels),
        math.prod(shape.taps),
        groups * -(-columns // panel),
    )
    weights = None
    if taps:
        weights = derived(schedule, part.weight, ("panels", panel), functools.partial(_pack, panel))
    block_channels = even_blocks(channels, _MAX_TERMS)
    block_taps = even_blocks(max(taps, 1), _MAX_TERMS // channels)
    cycles = max(taps, 1) * channels * kernel.tile.registers / 2  # For one row of one panel.
    threads = threads_for(max(rows, 12) * panels * cycles)
    # Weights that stay in the cache need only a few rows at a time. Others are streamed past as
    # many rows as stay there, counting that neighbouring taps read the same pixels.
    if taps * channels * panels * panel <= 2 * cached_floats():
        most_rows = 48
    else:
        most_rows = min(max(2 * cached_floats() // (channels * min(taps, 2)), 48), 256)
    block_rows = even_blocks(rows, most_rows, tile_rows)
    runs = -(-_TASKS_PER_THREAD * threads // -(-rows // block_rows)) if threads > 1 else 1
    task_panels = even_blocks(
        panels, max(-(-panels // runs), int(_TASK_CYCLES / 8 / block_rows / cycles))
    )
    zeros = groups * channels
    step = padded(2 * (2 + taps) * block_rows + zeros + kernel.width, 16)
    blocks = block_rows, block_taps, block_channels, task_panels
    parameters = _Parameters(
        shape, finish(layer.activation), groups, columns, channels, *blocks, zeros, step
    )
    scratch = schedule.new((threads * step,))
    pointers = layer.x, weights, *layer.affine, part.residual, part.out, scratch
    schedule.launch(kernel, threads, parameters, *pointers)
