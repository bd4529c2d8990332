"""The C++ of a nest. It is made from the nest's structure: sizes, strides and numbers are data."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import torch

from autolayout.layers.fused.nest import FUNCTIONS
from autolayout.targets.cpu.kernels.toolchain import header, lanes_type, shared_headers
from autolayout.torch_api.libraries import vector_function

ANY_STEP = -1
C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "unsigned char",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
}
_FORMULAS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "product({}, {})",
    "div": "{} / {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "~{}",
    "where": "{} ? {} : {}",
    "neg": "-{}",
    "abs": "magnitude({})",
    "sqrt": "root({})",
    "round": "rounded({})",
    "fma": "{} * {} + {}",
}
_ONE_BODY_FROM = 200  # Steps. Their time hides that of masked loads, and the compiler needs half.
_REGISTERS_IN_SUM, _REGISTERS = 32, 256  # Of a chunk.


class Access(NamedTuple):
    """Its numbers are: the start, a step for each of `loops`, a cut and an amount for each of
    `jumps`, the lanes' step if that is `ANY_STEP`, and a cut and an amount if it `wraps`."""

    pointer: int
    dtype: torch.dtype
    step: int  # Between its lanes.
    members: int  # Neighbours in memory that are moved together.
    loops: tuple[int, ...]  # By their counters in `loops.h`.
    jumps: tuple[int, ...]
    wraps: bool  # The lanes' loop has a jump.


class NestKernel(NamedTuple):
    dtype: torch.dtype
    width: int
    accesses: tuple[Access, ...]
    # As terms. The operands of a load are its access and its member, and a number has its place.
    steps: tuple[tuple[str, tuple[int, ...]], ...]
    stores: tuple[tuple[int, tuple[int, ...]], ...]  # An access, and the step of each member.
    kept: int  # Loops, apart from that of the lanes.
    summed: int
    is_along: bool  # The lanes' loop is summed.
    reduction: str
    name: str = "nest"

    @property
    def is_sum(self) -> bool:
        return self.is_along or self.summed > 0

    @property
    def chunk(self) -> int:
        return self.width * (_REGISTERS_IN_SUM if self.is_sum else _REGISTERS)

    def _functions(self) -> list[str]:
        return sorted({name for name, _ in self.steps if name in FUNCTIONS})

    def imports(self) -> list[int]:
        return [vector_function(name, self.dtype, self.width) for name in self._functions()]

    def headers(self) -> tuple[str, ...]:
        return shared_headers("product.h")[:1]

    def text(self, name: str) -> str:
        numbers = count()
        pointers = [self._pointer(at, numbers) for at in range(len(self.accesses))]
        results = len(self.stores) if self.is_sum else 1
        constants = 1 + sum(name == "number" for name, _ in self.steps)
        lines = [
            f"typedef {C_TYPES[self.dtype]} T;",
            f"typedef {lanes_type(self.dtype, self.width)} L;",
            f"constexpr int KEPT = {self.kept}, SUMMED = {self.summed}, RESULTS = {results};",
            f"constexpr bool IS_SUM = {self.is_sum:d}, IS_ALONG = {self.is_along:d};",
            f"constexpr int REDUCTION = {('sum', 'amax', 'amin').index(self.reduction)};",
            f"constexpr Index CHUNK = {self.chunk};",
            f"constexpr Index REGISTERS = {1 if self.is_along else _REGISTERS_IN_SUM};",
            "struct P { Index pool, threads, lanes, units, task_units, turns, part_turns,",
            f"  limits[KEPT + SUMMED + 3], result_steps[RESULTS], n[{next(numbers)}];",
            f"  double numbers[{constants}]; }};",
            f'extern "C" {{ void* imports[{1 + len(self._functions())}]; }}',
            header("autolayout.targets.cpu.routines", "tasks.h"),
            header(__package__, "accesses.h"),
            *self._row(pointers),
            "INLINE T* result(const P& p, char** at, const Index* i, int r) {",
            *(
                f"  if (r == {r}) {{ {pointers[access]} return a{access}; }}"
                for r, (access, _) in enumerate(self.stores if self.is_sum else ())
            ),
            "  return nullptr;\n}",
            header(__package__, "loops.h"),
        ]
        return "\n".join(lines)

    def _pointer(self, at: int, numbers: Iterator[int]) -> str:
        """Declares the start of a row as `a`, the step as `s`, and the cut and the jump."""
        access, n = self.accesses[at], lambda: f"p.n[{next(numbers)}]"
        kind, terms = C_TYPES[access.dtype], [n()]
        terms += [f"i[{loop}] * {n()}" for loop in access.loops]
        terms += [f"(i[{loop}] >= {n()} ? {n()} : 0)" for loop in access.jumps]
        more = [f"s{at} = {n() if access.step == ANY_STEP else access.step}"]
        more += [f"cut{at} = {n()}, jump{at} = {n()}"] if access.wraps else []
        start = f"({kind}*)at[{access.pointer}] + ({' + '.join(terms)})"
        return f"{kind}* const a{at} = {start}; const Index {', '.join(more)};"

    def _row(self, pointers: list[str]) -> Iterator[str]:
        """What is the same for all lanes comes before their loop."""
        yield "INLINE void row(const P& p, char** at, const Index* i, Index first, Index end,"
        yield "                V (*sums)[REGISTERS]) {"
        yield from pointers[: len(pointers) - len(self.stores) * self.is_sum]
        varying, inner = set[int](), list[str]()
        for at, (name, operands) in enumerate(self.steps):
            if name == "load":
                varies = self.accesses[operands[0]].step != 0
            else:
                varies = name != "number" and not varying.isdisjoint(operands)
            line = f"const auto v{at} = {self._formula(name, operands)};"
            varying.update([at] * varies)
            inner += [line] * varies
            yield from [line] * (not varies)
        runs = range(len(self.stores) * self.is_along)
        yield from (f"V run{r} = all(NEUTRAL);" for r in runs)
        yield "auto lanes = [&](auto edge, Index c, Index count) __attribute__((always_inline)) {"
        yield "constexpr bool EDGE = decltype(edge)::value;"
        for at, access in enumerate(self.accesses[: len(self.accesses) - len(self.stores)]):
            if access.members > 1:
                yield f"V r{at}[W]; load_runs(r{at}, {_lane(at)}, {access.members}, count);"
        yield from (*inner, *self._stores(), "};")
        cuts = [f"!is_within(cut{at} - c)" for at, x in enumerate(self.accesses) if x.wraps]
        yield "for (Index c = first; c < end; c += W)"
        if len(self.steps) < _ONE_BODY_FROM:
            yield f"if ({' && '.join(['c + W <= end', *cuts])}) lanes(Flag<false>{{}}, c, W); else"
        yield "lanes(Flag<true>{}, c, least(W, end - c));"
        yield from (f"sums[{r}][0] = reduced(sums[{r}][0], run{r});" for r in runs)
        yield "}"

    def _formula(self, name: str, operands: tuple[int, ...]) -> str:
        given = [f"v{x}" for x in operands]
        if name == "number":
            return f"all(T(p.numbers[{operands[0]}]))"
        if name in FUNCTIONS:
            kind = f"V (*)({', '.join('V' * len(given))})"
            return f"(({kind})imports[{self._functions().index(name)}])({', '.join(given)})"
        if name != "load":
            return _FORMULAS[name].format(*given)
        (at, member), access = operands, self.accesses[operands[0]]
        if access.step == 0 or access.members > 1:
            return f"r{at}[{member}]" if access.step else f"all(T(*a{at}))"
        wrap = f", cut{at} - c, jump{at}" * access.wraps
        return f"load<{access.step}, EDGE>({_lane(at)}, count{wrap})"

    def _stores(self) -> Iterator[str]:
        for r, (at, steps) in enumerate(self.stores):
            values = ", ".join(f"v{x}" for x in steps)
            if self.is_along:
                masked = f"EDGE ? (between(0, count) ? {values} : all(NEUTRAL)) : {values}"
                yield f"run{r} = reduced(run{r}, {masked});"
            elif self.is_sum:
                total = f"sums[{r}][(unsigned long long)(c - first) / W]"
                yield f"{total} = reduced({total}, {values});"
            else:
                store = f"store<{self.accesses[at].step}, EDGE>({_lane(at)}, count, members);"
                yield f"{{ const V members[] = {{{values}}}; {store} }}"


def _lane(access: int) -> str:
    return f"a{access} + c * s{access}, s{access}"
