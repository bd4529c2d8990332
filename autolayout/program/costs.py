"""The cost model's time for each operation. It only has to rank: the race has the last word."""

import math
from dataclasses import dataclass, replace
from typing import Any

from autolayout.program.operations import (
    Copy,
    Launch,
    Matmul,
    Multiply,
    MultiplySum,
    Operation,
    Pieces,
    Sum,
    turns,
)
from autolayout.program.program import Program
from autolayout.program.windows import Window
from autolayout.support.strides import is_contiguous

_LAUNCH_SECONDS = 1.5e-6
_NAIVE_BELOW = 400  # Torch multiplies smaller matrices in a plain loop, without BLAS.


@dataclass(frozen=True)
class Rates:
    """A target's speeds in one dtype."""

    products: float  # Multiply-adds per second in a large matrix product.
    elements: float  # Elements per second through memory.
    call: float  # Seconds per torch operator.
    threads: int
    on_host: bool

    def step_seconds(self, products: float, elements: float) -> float:
        return 3 * self.call + products / self.products + elements / self.elements


def program_seconds(program: Program, rates: Rates) -> float:
    """For the steps of a contraction. The times of layers are measured instead."""
    return sum(_seconds(operation, rates) for operation in program.operations)


def _seconds(operation: Operation, rates: Rates) -> float:
    match operation:
        case Copy(windows) | Sum(windows):
            return _elementwise(rates, *windows)
        case Multiply(three, ()):
            return _elementwise(rates, *three)
        case Multiply((left, right, target), terms):
            count = turns(terms)
            further_reads = (count - 1) * (left.elements() + right.elements()) / rates.elements
            return 0.7 * count * (_elementwise(rates, left, right, target) + further_reads)
        case MultiplySum((left, right, target, scratch), axis):
            volume, blocks = math.prod(left.shape), left.shape[axis] // scratch.shape[axis]
            seconds = _elementwise(rates, left, right) + _elementwise(rates, target)
            if rates.on_host and len(left.shape) > 3:  # Torch sums these one by one.
                seconds += volume * 1e-9
            return seconds + volume / rates.elements + 6 * rates.call * blocks
        case Matmul((left, right, target), looped, terms):
            moved = left.elements() + right.elements() + target.elements()
            arithmetic = math.prod(left.shape[:-2]) * _one_product(rates, left.shape[-1], target)
            return turns(looped + terms) * (arithmetic + moved / rates.elements + 4 * rates.call)
        case Launch():
            return _kernel_seconds(operation, rates) + _LAUNCH_SECONDS
        case Pieces(launches, loops, room):
            threads = room.shape[0]
            alone = replace(rates, products=rates.products / threads, threads=1)
            piece = sum(_kernel_seconds(launch, alone) for launch in launches)
            return piece * math.prod([-(-dim.size // step) for dim, step in loops]) / threads
    return 0.0  # Whoever emits a library call knows its work.


def _kernel_seconds(launch: Any, rates: Rates) -> float:
    return launch.parameters.seconds(launch.kernel, rates)


def _elementwise(rates: Rates, *windows: Window) -> float:
    """A torch operator over windows of one shape: short rows and strided reads are slow."""
    shape = windows[0].shape
    seconds = rates.call * (1 + len(windows))
    seconds += sum(window.elements() for window in windows) / rates.elements
    if not (shape and rates.on_host):
        return seconds
    row = shape[-1]
    for dim in reversed(range(len(shape) - 1)):
        if any(window.strides[dim] != row * window.strides[-1] for window in windows):
            break
        row *= shape[dim]
    is_strided = any(window.strides[-1] > 1 for window in windows)
    per_element = 8e-9 / row + (0.8e-9 if is_strided else 0.1e-9)
    return seconds + math.prod(shape) * per_element / rates.threads


def _one_product(rates: Rates, inner: int, target: Window) -> float:
    """The arithmetic of one matrix product in a batch."""
    rows, columns = target.shape[-2:]
    if not rates.on_host:
        return (rows + 16) * (columns + 16) * (inner + 4) / rates.products
    if rows * columns * inner < _NAIVE_BELOW:
        return rows * columns * (inner + 3) * 1e-9 / rates.threads
    start = 3e-7 / rates.threads if is_contiguous(target.shape, target.strides) else 2.5e-6
    return start + (rows + 6) * (columns + 6) * (inner + 4) / rates.products
