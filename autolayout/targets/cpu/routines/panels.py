"""A convolution or a matrix product with packed weights and a fused epilogue, by `panels.h`."""

import functools
import math
from typing import Any, NamedTuple

import torch

from autolayout.layers.convolution import CHANNELS_LAST, IN_16_BITS, Layer, Part, has_parts, parts
from autolayout.program.builder import Builder
from autolayout.program.symbolic import one_step
from autolayout.program.windows import Window, permuted, sliced, split
from autolayout.support.strides import even_blocks
from autolayout.targets.cpu.kernels.tiles import padded
from autolayout.targets.cpu.routines import depthwise, pairs
from autolayout.targets.cpu.routines.geometry import (
    Finish,
    Geometry,
    cached_floats,
    finish,
    geometry,
    readable,
)
from autolayout.targets.cpu.routines.routine import Routine, Source, launch, threads_for, tiled

_FEW_CHANNELS = 8  # Up to here, the taps of a line are read as one run.
_MAX_TAPS = 2048  # For each row of a block, a thread holds a pointer to each.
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


SOURCE = Source("panels", _Parameters, 8, ("floats", "activations", "affine", "results", "rows"))


def suits(layer: Layer) -> bool:
    return has_parts(layer) and not depthwise.suits(layer) and math.prod(layer.taps) <= _MAX_TAPS


def variants(builder: Builder, layer: Layer) -> list[int]:
    return [0, *[IN_16_BITS] * (_has_pairs(layer) and pairs.suit(layer.dtype))] * suits(layer)


def _has_pairs(layer: Layer) -> bool:
    """Without taps, weights that are read in place are as fast."""
    channels = layer.x.shape[1] // layer.groups
    is_single = math.prod(layer.taps) == layer.groups == 1
    return channels > _FEW_CHANNELS and channels % 2 == 0 and not is_single


def emit(builder: Builder, layer: Layer, variant: int) -> Window:
    """Returns the result, with its channels last."""
    is_narrow = layer.x.shape[1] <= _FEW_CHANNELS and layer.taps[2] > 1
    joins_taps = is_narrow and layer.groups == layer.dilation[2] == 1 and not layer.is_transposed
    size = pairs.size(layer.dtype, variant) * _has_pairs(layer)
    x = builder.laid_out(layer.x, CHANNELS_LAST, torch.bfloat16) if size else None
    layer = readable(builder, _with_padding(builder, layer) if joins_taps else layer, x)
    out = layer.out or builder.new(layer.shape, torch.float32, CHANNELS_LAST)
    for part in parts(layer, out):
        _launch(builder, layer, part, joins_taps, size)
    return out


def _with_padding(builder: Builder, layer: Layer) -> Layer:
    """The same layer on a dense copy of its input, with the padding of each line written out."""
    margin, width = layer.padding[2], layer.x.shape[4]
    end = max((layer.sizes[2] - 1) * layer.stride[2] + layer.taps[2] - margin - width, 0)
    x = builder.padded(layer.x, [(margin, end)], CHANNELS_LAST)
    return layer._replace(x=x, padding=(*layer.padding[:2], 0))


def _pack(panel: int, in_pairs: bool, builder: Builder, weight: Window) -> Window:
    groups, columns, channels, *taps = weight.shape
    (whole, rest), lane = divmod(columns, panel), 1 + in_pairs
    shape = groups, whole + bool(rest), *taps, channels // lane, panel, lane
    packed = builder.new(shape, torch.bfloat16 if in_pairs else torch.float32)
    target = permuted(packed, (0, 1, 6, 5, 7, 2, 3, 4))
    weight = split(weight, 2, channels // lane, lane)
    builder.copy(split(weight, 1, whole, panel), sliced(target, 1, 0, whole))
    if rest:
        last = sliced(target, 1, whole, 1)
        builder.copy(None, last)
        source = split(sliced(weight, 1, whole * panel, rest), 1, 1, rest)
        builder.copy(source, sliced(last, 2, 0, rest))
    return packed


def _launch(builder: Builder, layer: Layer, part: Part, joins_taps: bool, size: int) -> None:
    groups, columns, channels = part.weight.shape[:3]
    kernel = tiled(SOURCE, torch.float32, columns, size).within(layer.dtype)
    shape = geometry(layer, part)
    if size:
        strides: Any = tuple(stride // 2 for stride in shape.x_strides)
        channels, shape = channels // 2, shape._replace(x_strides=strides)
    panel = kernel.panel
    if joins_taps:
        channels, shape = channels * shape.taps[2], shape._replace(taps=(*shape.taps[:2], 1))
    rows, taps, panels = (
        math.prod(shape.pixels),
        math.prod(shape.taps),
        groups * -(-columns // panel),
    )
    weights = None
    if taps:
        pack = functools.partial(_pack, panel, bool(size))
        weights = builder.derived(part.weight, ("panels", panel, size), pack)
    block_channels = even_blocks(channels, _MAX_TERMS)
    block_taps = even_blocks(max(taps, 1), _MAX_TERMS // channels)
    threads, block_rows, task_panels = _tasks(kernel, rows, taps, channels, panels)
    zeros = groups * channels
    step = padded(2 * (2 + taps) * block_rows + zeros + kernel.width, 16)
    blocks = block_rows, block_taps, block_channels, task_panels
    parameters = _Parameters(shape, finish(layer), groups, columns, channels, *blocks, zeros, step)
    scratch = builder.new((threads * step,), kernel.dtype)
    pointers = layer.x, weights, *layer.affine, part.residual, part.out, scratch
    launch(builder, kernel, threads, parameters, *pointers)


@one_step
def _tasks(kernel: Routine, rows: int, taps: int, channels: int, panels: int) -> tuple[int, ...]:
    """The threads, and the rows and the panels of a task."""
    cycles = max(taps, 1) * (channels * kernel.tile.registers / 2 + 3)  # For a row of a panel.
    threads = threads_for(max(rows, 12) * panels * cycles)
    # Weights that stay in the cache need only a few rows at a time. Others are streamed past as
    # many rows as stay there, counting that neighbouring taps read the same pixels.
    if taps * channels * panels * kernel.panel <= 2 * cached_floats():
        most_rows = 48
    else:
        most_rows = min(max(2 * cached_floats() // (channels * min(taps, 2)), 48), 256)
    block_rows = even_blocks(rows, most_rows, kernel.tile.rows)
    runs = -(-_TASKS_PER_THREAD * threads // -(-rows // block_rows)) if threads > 1 else 1
    fewest = int(_TASK_CYCLES / 8 / block_rows / cycles)
    return threads, block_rows, even_blocks(panels, max(-(-panels // runs), fewest))
