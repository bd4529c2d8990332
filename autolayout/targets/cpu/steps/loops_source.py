"""Writes a loop nest that keeps a tile of the output in registers.

Where a tile does not divide an output axis, the last one is moved back to overlap its neighbour,
so there is no code for edges. A summed axis cannot overlap, and gets a scalar tail.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from autolayout.targets.cpu.kernels.toolchain import C_TYPES, header, lanes_type, shared_headers

RUNTIME = -1  # A size or stride that is passed with the call, not compiled in.
# In the parameters: after the pool, the threads, the cut, the shared loops and how far to prefetch.
_FIRST_AXIS = 5

Point = tuple[int, ...]  # A place in the tile: an offset along each axis.


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # In each input, then in the output; there 0 means summed.
    tile: int = 1  # Registers along this axis.
    width: int = 1  # Elements in each of them. At most one axis has more than 1.


class LoopKernel(NamedTuple):
    """A loop nest. What is `RUNTIME` in its axes comes with its parameters."""

    axes: tuple[Axis, ...]  # Outermost first; the summed ones come last.
    dtypes: tuple[torch.dtype, ...]
    parts_axis: int  # This output axis counts blocks of the first summed one; or -1.
    prefetched: int = -1  # The input that streams from memory, if any.
    run: int = 0  # A register hands its sum to a cascade after so many terms; with 0, never.

    def headers(self) -> tuple[str, ...]:
        return *shared_headers("cascade.h"), header(__package__, "loops.h")

    def text(self, name: str) -> str:
        return "\n".join(_Writer(self).function(name))


class _Writer:
    def __init__(self, kernel: LoopKernel) -> None:
        self.kernel = kernel
        self.axes = kernel.axes
        self.out = len(kernel.dtypes) - 1
        self.kept = [i for i, axis in enumerate(self.axes) if axis.strides[-1]]
        self.summed = [i for i, axis in enumerate(self.axes) if not axis.strides[-1]]
        self.vector = next((i for i, axis in enumerate(self.axes) if axis.width > 1), None)

    def function(self, name: str) -> Iterator[str]:
        types = [C_TYPES[dtype] for dtype in self.kernel.dtypes]
        kinds = [f"{'const ' * (t != self.out)}{kind}*" for t, kind in enumerate(types)]
        pointers = ", ".join(f"{kind} __restrict t{t}" for t, kind in enumerate(kinds))
        yield "__attribute__((noinline)) static void loops("
        yield f"const Index* p, const Index* from, const Index* to, {pointers}) {{"
        yield f"typedef Scalar<{types[-1]}> S;"
        if self.vector is None:
            yield "typedef S L;"
        else:
            yield f"typedef {lanes_type(self.kernel.dtypes[-1], self.axes[self.vector].width)} L;"
        numbers = itertools.count(_FIRST_AXIS)
        for i, axis in enumerate(self.axes):
            names = [f"n{i}", *(f"s{i}_{t}" for t in range(len(types)))]
            for variable, value, at in zip(
                names, (axis.size, *axis.strides), numbers, strict=False
            ):
                yield f"const Index {variable} = {f'p[{at}]' if value == RUNTIME else value};"
        yield from self._output_loops()
        yield "}"
        given = ", ".join(f"({kind})tensors[{t}]" for t, kind in enumerate(kinds))
        yield "static void nest(const Index* p, const Index* from, const Index* to, void** tensors)"
        yield f"{{ loops(p, from, to, {given}); }}"
        yield from self._entry(name)

    def _entry(self, name: str) -> Iterator[str]:
        sizes = "".join(f"p[{_FIRST_AXIS + i * (2 + self.out)}], " for i in self.kept)
        spans = "".join(f"{self._span(i)}, " for i in self.kept)
        yield f'extern "C" bool {name}(const Index* p, void** tensors) {{'
        yield f"const Index size[] = {{{sizes}0}}, span[] = {{{spans}0}};"
        yield f"const Index zeros[{len(self.kept) + 1}] = {{}};"
        yield "if (p[3] == 0) return nest(p, zeros, size, tensors), true;"
        yield f"Job job = {{nest, p, size, span, {len(self.kept)}, tensors}};"
        yield "on_threads(p, share_loops, &job); return true; }"

    def _output_loops(self) -> Iterator[str]:
        for i in self.kept:
            is_one_turn = self.axes[i].size == self._span(i)
            start, end = ("0", f"n{i}") if is_one_turn else (f"from[{i}]", f"to[{i}]")
            yield f"for (Index j{i} = {start}, e{i} = {end}; j{i} < e{i}; j{i} += {self._span(i)})"
        yield "{"
        for i in self.kept:
            start = f"least(j{i}, n{i} - {self._span(i)})" if self._span(i) > 1 else f"j{i}"
            yield f"const Index i{i} = {start};"
        for t in range(self.out + 1):
            yield f"auto* x{t} = t{t}{self._position(t, self.kept)};"
        points = self._points(self.kept)
        if not self.summed:
            lines, factors = self._loads(points, "L")
            yield from lines
            values = [" * ".join(names) for names in factors]
        elif self.vector in self.summed:
            yield from self._sum_across_lanes(points)
            values = [f"r{n}" for n in range(len(points))]
        else:
            values = [f"c{n}" for n in range(len(points))]
            yield from self._summing({"L": values}, self._sum_in_lanes(points, values))
        yield from map(self._store, points, values)
        yield "}"

    def _sum_across_lanes(self, points: list[Point]) -> Iterator[str]:
        """The vector axis is the innermost summed one: wide steps, narrow steps, then scalars."""
        v = self.summed[-1]
        axis, count = self.axes[v], len(points)
        wide = self._points([v, *self.kept])
        sums = [f"c{n}" for n in range(len(wide))]
        tails = [f"r{n}" for n in range(count)]

        def steps() -> Iterator[str]:
            yield f"for (; i{v} + {self._span(v)} <= end; i{v} += {self._span(v)})"
            yield from self._accumulate(wide, sums, "L")
            if axis.tile > 1:
                yield f"for (; i{v} + {axis.width} <= end; i{v} += {axis.width})"
                yield from self._accumulate(points, sums[:count], "L")
            yield f"for (; i{v} < end; i{v}++)"
            yield from self._accumulate(points, tails, "S")

        yield from self._summing({"L": sums, "S": tails}, steps())
        for n, name in enumerate(tails):
            yield f"{name} = {name} + L::total({' + '.join(sums[n::count])});"

    def _sum_in_lanes(self, points: list[Point], sums: list[str]) -> Iterator[str]:
        """Each lane has an output of its own, so the innermost summed axis has scalar steps."""
        last = self.summed[-1]
        if 0 < self.axes[last].size <= 4 and self._end(last) == f"n{last}":
            yield "#pragma GCC unroll 4"
        yield f"for (; i{last} < end; i{last}++)"
        yield from self._accumulate(points, sums, "L")

    def _summing(self, sums: dict[str, list[str]], steps: Iterator[str]) -> Iterator[str]:
        """The summed loops, around `steps`, which take the innermost one's index up to `end`.

        `sums` has the names of the running sums, by their type of lanes.
        """
        last, run = self.summed[-1], self.kernel.run
        yield from (f"{lanes}::V {x} = {{}};" for lanes, names in sums.items() for x in names)
        if run:
            yield from (f"Cascade<{x}::V, {len(names)}> cascade{x};" for x, names in sums.items())
            yield "Index run = 0;"
        for i in self.summed[:-1]:
            yield f"for (Index i{i} = 0, e = {self._end(i)}; i{i} < e; i{i}++)"
        if not run:
            yield from (f"{{ Index i{last} = 0; const Index end = {self._end(last)};", *steps, "}")
            return
        span, block = self._span(last), run * self._span(last)
        yield f"for (Index begin = 0, e = {self._end(last)}; begin < e; begin += {block}) {{"
        yield f"Index i{last} = begin; const Index end = least(e, begin + {block});"
        yield from steps
        yield f"if ((run += (end - begin) / {span} + (end - begin) % {span}) >= {run}) {{"
        for lanes, names in sums.items():
            yield f"const {lanes}::V all{lanes}[] = {{{', '.join(names)}}};"
            yield f"cascade{lanes}.add(all{lanes}); {' = '.join(names)} = {lanes}::V{{}};"
        yield "run = 0; } }"
        for lanes, names in sums.items():
            yield f"{lanes}::V all{lanes}[] = {{{', '.join(names)}}};"
            yield f"cascade{lanes}.add_to(all{lanes});"
            yield from (f"{name} = all{lanes}[{n}];" for n, name in enumerate(names))

    def _end(self, i: int) -> str:
        parts = self.kernel.parts_axis
        if parts >= 0 and i == self.summed[0]:
            return f"least(n{i}, p[2] - i{parts} * n{i})"
        return f"n{i}"

    def _accumulate(self, points: list[Point], sums: list[str], lanes: str) -> Iterator[str]:
        yield "{"
        for t in range(self.out):
            yield f"auto* y{t} = x{t}{self._position(t, self.summed)};"
        lines, factors = self._loads(points, lanes, "y")
        yield from lines
        for name, (*first, last) in zip(sums, factors, strict=True):
            product = f"add_product({name}, {' * '.join(first)}, {last});"
            yield product if first else f"{name} = {name} + {last};"
        yield "}"

    def _loads(
        self, points: list[Point], lanes: str, base: str = "x"
    ) -> tuple[list[str], list[list[str]]]:
        """Each distinct load once, and for each point the names of its factors."""
        names: dict[str, str] = {}
        factors = []
        for point in points:
            loads = []
            for t in range(self.out):
                address = f"{base}{t}{self._shift(t, point)}"
                stride = 0 if lanes == "S" else self._lane_stride(t)
                load = f"gather({address}, s{self.vector}_{t})"
                if stride in (0, 1):
                    load = f"{'load' if stride else 'splat'}({address})"
                loads.append(names.setdefault(load, f"v{len(names)}"))
            factors.append(loads)
        lines = [f"auto {name} = {lanes}::{load};" for load, name in names.items()]
        if (t := self.kernel.prefetched) >= 0 and lanes == "L":
            shifts = dict.fromkeys(self._shift(t, point) for point in points)
            lines += [f"__builtin_prefetch({base}{t}{shift} + p[4], 0, 2);" for shift in shifts]
        return lines, factors

    def _store(self, point: Point, value: str) -> str:
        address = f"x{self.out}{self._shift(self.out, point)}"
        stride = self._lane_stride(self.out)
        if stride == 0:
            return f"*({address}) = {value};"
        if stride == 1:
            return f"L::store({address}, {value});"
        return f"L::scatter({address}, s{self.vector}_{self.out}, {value});"

    def _lane_stride(self, t: int) -> int:
        return 0 if self.vector is None else self.axes[self.vector].strides[t]

    def _span(self, i: int) -> int:
        return self.axes[i].tile * self.axes[i].width

    def _points(self, indices: list[int]) -> list[Point]:
        steps = [range(0, self._span(i), self.axes[i].width) for i in indices]
        places = (dict(zip(indices, offsets, strict=True)) for offsets in itertools.product(*steps))
        return [tuple(place.get(i, 0) for i in range(len(self.axes))) for place in places]

    def _position(self, t: int, indices: list[int]) -> str:
        return "".join(f" + i{i} * s{i}_{t}" for i in indices if self.axes[i].strides[t])

    def _shift(self, t: int, point: Point) -> str:
        moves = [(i, n) for i, n in enumerate(point) if n and self.axes[i].strides[t]]
        return "".join(f" + {n} * s{i}_{t}" for i, n in moves)
