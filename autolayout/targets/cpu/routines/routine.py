"""A routine: a kernel that takes a struct of parameters and some pointers, and may decline.

Its header defines `bool run(const P& p, pointers...)`. The struct `P` is generated from a named
tuple, so the two cannot drift apart.
"""

import functools
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args, get_type_hints

import torch

from autolayout.hardware.devices import registers
from autolayout.program.builder import Builder
from autolayout.program.operations import Launch
from autolayout.program.symbolic import one_step
from autolayout.program.windows import Window
from autolayout.targets.cpu.kernels.tiles import TILES, Tile, padded
from autolayout.targets.cpu.kernels.toolchain import C_TYPES, header, lanes_type, shared_headers
from autolayout.torch_api.libraries import thread_pool

Triple = tuple[int, int, int]
Quadruple = tuple[int, int, int, int]

_MAX_THREADS = 256  # As in tasks.h.
_PARALLEL_FROM_CYCLES = 30_000
_POINTER = "struct Pointer { char* at; template <class U> operator U*() const { return (U*)at; } };"


class Source(NamedTuple):
    name: str  # Of its header.
    parameters: Any  # The named tuple's class.
    pointers: int
    needs: tuple[str, ...] = ()  # Other headers of this folder.


class Routine(NamedTuple):
    """One compilation of a source."""

    source: Source
    dtype: torch.dtype
    width: int  # W
    tile: Tile = Tile(1, 1, 1.0)  # MR and NV
    size: int = 0  # M
    widens: torch.dtype | None = None  # From, if that is not T: what a source or a weight holds.
    narrows: torch.dtype | None = None  # To, if that is not T: what the plain call's result holds.

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def panel(self) -> int:
        return self.tile.registers * self.width

    def reading(self, dtype: torch.dtype) -> "Routine":
        """For weights of this dtype."""
        return self if dtype == self.dtype else self._replace(widens=dtype)

    def within(self, dtype: torch.dtype) -> "Routine":
        """With the range of this dtype. That of bfloat16 is float32's."""
        return self._replace(narrows=dtype) if dtype == torch.float16 else self

    def headers(self) -> tuple[str, ...]:
        return shared_headers("product.h")

    def text(self, name: str) -> str:
        source = self.source
        fields = [
            f"{'double' if code == 'd' else 'Index'} {field}{f'[{count}]' * (count > 1)};"
            for field, code, count in _fields(source.parameters)
        ]
        pointers = "".join(f", Pointer{{at[{i}]}}" for i in range(source.pointers))
        lines = [
            f"typedef {C_TYPES[self.dtype]} T;",
            f"typedef {C_TYPES[self.widens or self.dtype]} From;",
            f"typedef {C_TYPES[self.narrows or self.dtype]} To;",
            f"typedef {lanes_type(self.dtype, self.width) if self.width > 1 else 'Scalar<T>'} L;",
            f"constexpr int MR = {self.tile.rows}, NV = {self.tile.registers}, M = {self.size};",
            f"struct P {{ Index pool, threads; {' '.join(fields)} }};",
            *(header(__package__, f"{x}.h") for x in ("tasks", *source.needs, source.name)),
            _POINTER,
            f'extern "C" bool {name}(const P* p, char** at) {{ return run(*p{pointers}); }}',
        ]
        return "\n".join(lines)


class Parameters(NamedTuple):
    """The struct `P`."""

    threads: int
    values: Any

    def packed(self) -> bytes:
        kind: Any = type(self.values)
        return _layout(kind).pack(thread_pool(), self.threads, *_flat(self.values))

    def words(self) -> list[Any]:
        """The same as integers, which may be symbols, and without the thread pool."""
        kind: Any = type(self.values)
        pairs = zip(_codes(kind), _flat(self.values), strict=True)
        return [0, self.threads, *[bits_of(x) if code == "d" else x for code, x in pairs]]


@one_step
def bits_of(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def launch(
    builder: Builder, kernel: Routine, threads: int, values: Any, *windows: Window | None
) -> None:
    builder.emit(Launch(windows, kernel, Parameters(threads, values)))


def lanes(dtype: torch.dtype) -> int:
    return registers()[1] // dtype.itemsize


def routine(source: Source, dtype: torch.dtype) -> Routine:
    return Routine(source, dtype, lanes(dtype))


@functools.lru_cache(maxsize=1024)
def tiled(source: Source, dtype: torch.dtype, columns: int = 0, size: int = 0) -> Routine:
    """With the tile that suits a product of so many columns. Each further tile costs a build."""
    width, (usual, *others) = lanes(dtype), TILES[registers()[0]]

    def work(tile: Tile) -> float:
        return padded(columns, tile.registers * width) / tile.share * (1 if tile is usual else 1.1)

    return Routine(source, dtype, width, min(usual, *others, key=work), size)


@one_step
def threads_for(cycles: float) -> int:
    return 1 if cycles < _PARALLEL_FROM_CYCLES else min(torch.get_num_threads(), _MAX_THREADS)


def _fields(kind: Any) -> Iterator[tuple[str, str, int]]:
    """The name, the code for `struct`, and the length of each. Nested named tuples are opened."""
    for name, hint in get_type_hints(kind).items():
        if hasattr(hint, "_fields"):
            yield from _fields(hint)
        else:
            kinds = get_args(hint) or (hint,)
            yield name, "d" if kinds[0] is float else "q", len(kinds)


@functools.cache
def _codes(kind: Any) -> str:
    return "".join(code * count for _, code, count in _fields(kind))


@functools.cache
def _layout(kind: Any) -> struct.Struct:
    return struct.Struct(f"2q{_codes(kind)}")


def _flat(values: tuple[Any, ...]) -> list[Any]:
    found: list[Any] = []
    for value in values:
        if isinstance(value, tuple):
            found += value if type(value) is tuple else _flat(value)
        else:
            found.append(value)
    return found
