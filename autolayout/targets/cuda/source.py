"""Writes the source of a Triton kernel, and collects the numbers that a launch passes to it.

The text follows from the structure of a call alone. Sizes, strides and constants are arguments.
"""

import contextlib
import functools
import math
import struct
from collections.abc import Hashable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch

from autolayout.layers.fused.nest import Address, Index

_GRAIN = 8  # Elements. A multiple of it allows loads of 16 bytes.
_SUBSCRIPTS = "[:, None]", "[None, :]"
_NARROW_BELOW = (1 << 31) - (1 << 20)  # A counter may overshoot its loop by some tiles.


class Function(NamedTuple):
    """What Triton compiles."""

    text: str
    pointers: tuple[torch.dtype, ...]
    integers: int
    warps: int
    aligns: bool  # It gains from pointers that are multiples of 16 bytes.


class Stage(NamedTuple):
    """One launch of a function."""

    function: Function
    blocks: int
    slots: tuple[int, ...]  # Those of its pointers.
    integers: tuple[int, ...]
    scalars: tuple[int, ...]  # The slots of floats on the host, whose bits follow the integers.


def bits_of(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


def type_of(dtype: torch.dtype) -> str:
    return "tl.uint8" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def power_above(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Source:
    """With `aligns`, the kernel knows which of its integers are multiples of eight."""

    def __init__(self, sizes: Sequence[int], aligns: bool = False) -> None:
        self.sizes, self._aligns = sizes, aligns
        self._head: list[str] = []
        self._body: list[str] = []
        self._depth = 1
        self._integers: list[int] = []
        self._pointers: dict[int, torch.dtype] = {}
        self._scalars: list[int] = []

    def line(self, text: str) -> None:
        self._body.append("    " * self._depth + text)

    def let(self, formula: str) -> str:
        """Returns the name of its value."""
        self.line(f"{(name := f'v{len(self._body)}')} = {formula}")
        return name

    @contextlib.contextmanager
    def loop(self, counter: str, first: str, end: str, step: int) -> Iterator[None]:
        self.line(f"for {counter} in range({first}, {end}, {step}):")
        self._depth += 1
        yield
        self._depth -= 1

    def integer(self, value: int, kind: str = "tl.int64", may_align: bool = True) -> str:
        name = f"n{len(self._integers)}"
        grain = _GRAIN if self._aligns and may_align and value % _GRAIN == 0 else 1
        self._integers.append(value // grain)
        self._head.append(f"    {name} = tl.cast({name}, {kind})" + f" * {grain}" * (grain > 1))
        return name

    def number(self, value: float, dtype: torch.dtype) -> str:
        return self._from_bits(self.integer(bits_of(value), may_align=False), dtype)

    def scalar(self, slot: int, dtype: torch.dtype) -> str:
        """A float that lies on the host."""
        self._scalars += [slot] * (slot not in self._scalars)
        return self._from_bits(f"tl.cast(s{self._scalars.index(slot)}, tl.int64)", dtype)

    def _from_bits(self, bits: str, dtype: torch.dtype) -> str:
        return f"{bits}.to(tl.float64, bitcast=True).to({type_of(dtype)})"

    def start(self, address: Address) -> str:
        """A pointer to the element at which all counters are 0."""
        self._pointers.setdefault(address.slot, address.dtype)
        pointer = list(self._pointers).index(address.slot)
        return f"p{pointer} + {self.integer(address.at.start)}"

    def take(self, count: int) -> str:
        """A digit of the block's number, which has so many values."""
        base = self.integer(count, "tl.int32", may_align=False)
        digit = self.let(f"block % {base}")
        self.line(f"block = block // {base}")
        return digit

    def stage(self, name: str, blocks: int, warps: int) -> Stage:
        integers = [f"n{at}" for at in range(len(self._integers))]
        integers += [f"s{at}" for at in range(len(self._scalars))]
        arguments = [f"p{at}" for at in range(len(self._pointers))]
        arguments += [f"{x}: tl.int64" for x in integers]
        first = f"def {name}({', '.join(arguments)}):", "    block = tl.program_id(0)"
        text = "\n".join([*first, *self._head, *self._body, ""])
        dtypes = tuple(self._pointers.values())
        function = Function(text, dtypes, len(integers), warps, self._aligns)
        numbers = tuple(self._pointers), tuple(self._integers), tuple(self._scalars)
        return Stage(function, blocks, *numbers)


class Axis:
    """Some loops as one side of a tile. Its counter runs through them all, the last one fastest.

    With loops of sizes 5 and 3, the counter 7 stands for the turns 2 and 1. An access with the
    steps 100 and 1 is then at the offset 201.
    """

    def __init__(self, source: Source, loops: Sequence[int], width: int) -> None:
        self._source, self.loops, self.width = source, loops, width
        self.size = math.prod([source.sizes[loop] for loop in loops])
        self.blocks = -(-self.size // width)
        self._kind = "tl.int32" if self.size < _NARROW_BELOW else "tl.int64"
        self.end = source.integer(self.size, self._kind)
        self.inside = ""  # The mask of the lanes that are within the loops.
        self._turns: dict[int, str] = {}
        self._offsets: dict[Hashable, str] = {}

    def enter_block(self) -> None:
        """Its part is a digit of the block's number."""
        block = self._source.take(self.blocks)
        self.enter(f"tl.cast({block}, {self._kind}) * {self.width}")

    def share(self, part: str, parts: int) -> tuple[str, str]:
        """The start and the end of one of so many parts, each of whole tiles."""
        source = self._source
        tiles = source.integer(-(-self.blocks // parts), self._kind, may_align=False)
        first = source.let(f"tl.cast({part}, {self._kind}) * {tiles} * {self.width}")
        return first, source.let(f"tl.minimum({first} + {tiles} * {self.width}, {self.end})")

    def enter(self, first: str) -> None:
        source = self._source
        counter = source.let(f"{first} + tl.arange(0, {self.width})")
        self.inside = source.let(f"{counter} < {self.end}")
        self.split(counter)

    def split(self, counter: str) -> None:
        source = self._source
        for loop in self.loops[:0:-1]:
            size = source.integer(source.sizes[loop], self._kind)
            self._turns[loop] = source.let(f"tl.cast({counter} % {size}, tl.int64)")
            counter = source.let(f"{counter} // {size}")
        for loop in self.loops[:1]:
            self._turns[loop] = source.let(f"tl.cast({counter}, tl.int64)")

    def nearest(self, at: Index) -> float:
        """The shortest step of an access along it. It is infinite if the access does not move."""
        return min([abs(at.steps[x]) for x in self.loops if at.steps[x]], default=math.inf)

    def offsets(self, address: Address) -> str:
        """Empty if the access does not move along it."""
        source, (_, steps, jumps) = self._source, address.at
        moves = tuple([(loop, steps[loop]) for loop in self.loops if steps[loop]])
        jumps = tuple([jump for jump in jumps if jump.loop in self.loops])
        if (key := (address.slot, moves, jumps)) not in self._offsets:
            terms = [
                self._turns[loop] + ("" if step == 1 else f" * {source.integer(step)}")
                for loop, step in moves
            ]
            terms += [
                f"tl.where({self._turns[loop]} >= {source.integer(cut)}, {source.integer(by)}, 0)"
                for loop, cut, by in jumps
            ]
            self._offsets[key] = source.let(" + ".join(terms)) if terms else ""
        return self._offsets[key]


@functools.cache
def threads_dimension() -> int:
    """That of a tile along which Triton lays its threads, if it cannot see a step of 1."""
    is_old = find_spec("triton") and import_module("triton").__version__.startswith("3.6.")
    return 0 if is_old else 1


def _as_spread(address: Address, axes: Sequence[Axis]) -> tuple[dict[Axis, str], bool]:
    """Each axis with its subscript, so that threads lie along the one with the shorter step.

    Also whether that transposes the tile.
    """
    if len(axes) == 1:
        return {axes[0]: ""}, False
    steps = [axis.nearest(address.at) for axis in axes]
    is_turned = steps[threads_dimension()] > min(steps)
    return dict(zip(axes[::-1] if is_turned else axes, _SUBSCRIPTS, strict=True)), is_turned


def load(source: Source, address: Address, down: Axis, across: Axis, shift: str = "") -> str:
    """A tile, a row, a column or a number."""
    moving = [axis for axis in (down, across) if axis.nearest(address.at) < math.inf]
    spread, is_turned = _as_spread(address, (down, across))
    pointers, mask = _place(source, address, shift, spread, moving)
    tile = f"tl.load({pointers}, {mask}, 0)" if moving else f"tl.load({pointers})"
    return f"tl.trans({tile})" if is_turned else tile


def store(source: Source, address: Address, value: str, *axes: Axis, shift: str = "") -> None:
    """`value` has a dimension for each of the axes."""
    shape = [axis.width for axis in axes]
    value = f"tl.broadcast_to({value}, {shape}).to({type_of(address.dtype)})"
    spread, is_turned = _as_spread(address, axes)
    pointers, mask = _place(source, address, shift, spread, axes)
    source.line(f"tl.store({pointers}, {f'tl.trans({value})' if is_turned else value}, {mask})")


def _place(
    source: Source, address: Address, shift: str, spread: dict[Axis, str], axes: Sequence[Axis]
) -> tuple[str, str]:
    terms = [source.start(address), *filter(None, [shift])]
    terms += [(x.offsets(address) or f"tl.zeros([{x.width}], tl.int32)") + spread[x] for x in axes]
    return " + ".join(terms), " & ".join([x.inside + spread[x] for x in axes])
