"""Lowers a nest to Triton: elementwise chains, transposing copies, and sums of any terms.

A block computes a tile whose two sides are groups of loops. In a sum, one side has the loops that
are kept and the other those that are summed. Long sums with few results are split among blocks,
and a second launch adds up the parts. No atomic is used, so the result is always the same.
"""

import math
from collections.abc import Sequence

import torch

from autolayout.layers.fused.nest import FUNCTIONS, Address, Nest, Term, cost_of
from autolayout.layers.fused.sums import in_two_stages
from autolayout.program.builder import Builder
from autolayout.targets.cuda.launches import launch_of
from autolayout.targets.cuda.source import Axis, Source, Stage, load, power_above, store, type_of

FULL_BLOCKS = 512  # So many keep a large GPU busy.

_WARPS = 4
_THREADS = 32 * _WARPS
_REGISTERS = 96  # Of a thread, for the elements that it has in flight.
_MOST_LOADED_BYTES = 600  # For one element.
_RUN, _MOST_RUNS = 128, 1024  # A lane adds so many terms in a row, and then so many such sums.
_FEWEST_TURNS = 8  # Of a part of a sum.
_FORMULAS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "{} == 0",
    "where": "tl.where({}, {}, {})",
    "neg": "{} * -1.0",  # Triton's minus subtracts from 0, and so loses the sign of a zero.
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt({})",
    "round": "libdevice.rint({})",
    "fma": "tl.fma({}, {}, {})",
    **{x: f"libdevice.{x}({', '.join(['{}'] * count)})" for x, count in FUNCTIONS.items()},
}
# In float32, Triton's usual ones are approximate.
_EXACT = _FORMULAS | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
# The neutral value, the step, and the reduction of a tile's rows. `tl.max` would pass over a NaN.
_NANS = " + tl.sum(tl.where({0} == {0}, 0.0, {0}), 1)"
_REDUCTIONS = {
    "sum": (0.0, "{0} + {1}", "tl.sum({0}, 1)"),
    "amax": (-math.inf, "tl.where(({0} < {1}) | ({1} != {1}), {1}, {0})", "tl.max({0}, 1)" + _NANS),
    "amin": (math.inf, "tl.where(({0} > {1}) | ({1} != {1}), {1}, {0})", "tl.min({0}, 1)" + _NANS),
}


def emit(builder: Builder, nest: Nest) -> bool:
    """If its loads would not fit the registers, several launches make its results."""
    loads, half = nest.loads(), len(nest.results) // 2
    is_in_place = not {x.slot for x in loads}.isdisjoint(x.slot for x in nest.stores())
    if len(loads) * nest.dtype.itemsize <= _MOST_LOADED_BYTES or is_in_place or not half:
        launch(builder, nest, nest.sizes)
    else:
        for results in (nest.results[:half], nest.results[half:]):
            emit(builder, nest._replace(results=results).simplified())
    return True


def launch(builder: Builder, nest: Nest, usual: Sequence[int]) -> None:
    """Tiles are chosen for the `usual` sizes of the loops, so that they serve a whole bucket."""
    work = math.prod(nest.sizes) * (cost_of(nest.terms) + 2)
    builder.emit(launch_of(builder, nest, stages_of(builder, nest, usual), work))


def stages_of(builder: Builder, nest: Nest, usual: Sequence[int]) -> list[Stage]:
    if not nest.summed:
        return [_elementwise(builder, nest, usual)]
    count, widest = len(usual) - nest.summed, _by_volume(nest.loads() or nest.stores(), usual)[0]
    kept, summed = (_ordered(x, widest) for x in (range(count), range(count, len(usual))))
    results, terms = (math.prod([usual[loop] for loop in x]) for x in (kept, summed))
    if _ordered(range(len(usual)), widest)[-1] < count:
        across, down = _tile(terms, results, 64, _elements(nest))
    else:
        down, across = _tile(results, terms, 128, _elements(nest))
    turns = -(-terms // across)
    parts = min(FULL_BLOCKS // -(-results // down), turns // _FEWEST_TURNS)
    parts = max(parts, -(-turns // (_RUN * _MOST_RUNS)))
    first, last = in_two_stages(builder, nest, parts) if parts > 1 else (nest, None)
    source = Source(nest.sizes)
    rows, columns = Axis(source, kept, down), Axis(source, summed, across)
    stage = _sum(builder, source, first, rows, columns, parts)
    return [stage, *(stages_of(builder, last, (*usual[:count], parts)) if last else ())]


def _by_volume(addresses: Sequence[Address], sizes: Sequence[int]) -> list[Address]:
    def volume(x: Address) -> int:
        return math.prod([size for size, step in zip(sizes, x.at.steps, strict=True) if step])

    return sorted(addresses, key=volume, reverse=True)


def _ordered(loops: Sequence[int], address: Address) -> list[int]:
    """As they lie in memory, the outermost first."""
    return sorted(loops, key=lambda loop: -(abs(address.at.steps[loop]) or math.inf))


def _elements(nest: Nest) -> int:
    """Of a tile. An access takes two registers for its address, and a sum one for each level."""
    words = nest.dtype.itemsize // 4
    each = (len(nest.loads()) + len(nest.results)) * (2 + words) + cost_of(nest.terms) * words // 8
    return _THREADS * min(power_above(_REGISTERS // each + 1) // 2 or 1, 8)


def _tile(slow: int, fast: int, run: int, elements: int) -> tuple[int, int]:
    """Its sides, for loops of these sizes. The fast one gets `run`, or more if the other is short.

    >>> _tile(1000, 1000, 32, 1024), _tile(3, 1000, 32, 1024), _tile(1000, 3, 32, 1024)
    ((32, 32), (4, 256), (256, 4))
    """
    down = min(power_above(slow), elements // min(power_above(fast), run))
    return down, min(power_above(fast), elements // down)


def _elementwise(builder: Builder, nest: Nest, usual: Sequence[int]) -> Stage:
    """One side runs along the result's memory. The other runs along that of a transposed input."""
    outer, inner = _ordered(range(len(usual)), nest.stores()[0]), list[int]()
    loads = _by_volume(nest.loads(), usual)
    turned = [
        x for x in loads if outer and x.at.steps[outer[-1]] and _ordered(outer, x)[-1] != outer[-1]
    ]
    run, stop = (32, _ordered(outer, turned[0])[-1]) if turned else (128, None)
    while outer and outer[-1] != stop and math.prod([usual[x] for x in inner]) < 4 * run:
        inner.insert(0, outer.pop())
    outer = _ordered(outer, turned[0]) if turned else outer
    counts = [math.prod([usual[loop] for loop in x]) for x in (outer, inner)]
    source, sides = Source(nest.sizes), _tile(counts[0], counts[1], run, _elements(nest))
    down, across = Axis(source, outer, sides[0]), Axis(source, inner, sides[1])
    across.enter_block()
    down.enter_block()
    values: dict[int, str] = {}
    _compute(builder, source, nest, range(len(nest.terms)), values, down, across)
    for term, address in nest.results:
        store(source, address, values[term], down, across)
    return source.stage("nest", down.blocks * across.blocks, _WARPS)


def _sum(
    builder: Builder, source: Source, nest: Nest, down: Axis, across: Axis, parts: int
) -> Stage:
    neutral, combined, reduced = _REDUCTIONS[nest.reduction]
    down.enter_block()
    part = source.take(parts)
    first, end = across.share(part, parts)
    varying: list[int] = []
    for at, (name, operands, address) in enumerate(nest.terms):
        moves = name == "load" and across.nearest(address.at) < math.inf
        varying += [at] * (moves or any(x in varying for x in operands))
    values: dict[int, str] = {}
    steady = [at for at in range(len(nest.terms)) if at not in varying]
    _compute(builder, source, nest, steady, values, down, across)
    nothing = source.let(source.number(neutral, nest.dtype))
    blank = f"tl.broadcast_to({nothing}, {[down.width, across.width]})"
    totals = [source.let(blank) for _ in nest.results]
    with source.loop("outer", first, end, _RUN * across.width):
        runs = [source.let(blank) for _ in nest.results]
        stop = f"tl.minimum(outer + {_RUN * across.width}, {end})"
        with source.loop("inner", "outer", stop, across.width):
            across.enter("inner")
            _compute(builder, source, nest, varying, values, down, across)
            for run, (term, _) in zip(runs, nest.results, strict=True):
                value = source.let(f"tl.where({across.inside}[None, :], {values[term]}, {nothing})")
                source.line(f"{run} = {combined.format(run, value)}")
        for total, run in zip(totals, runs, strict=True):
            source.line(f"{total} = {combined.format(total, run)}")
    for total, (_, address) in zip(totals, nest.results, strict=True):
        shift = f"{part} * {source.integer(address.at.steps[-1])}" if parts > 1 else ""
        store(source, address, source.let(reduced.format(total)), down, shift=shift)
    return source.stage("nest_sum", down.blocks * parts, _WARPS)


def _compute(
    builder: Builder,
    source: Source,
    nest: Nest,
    places: Sequence[int],
    values: dict[int, str],
    *axes: Axis,
) -> None:
    """Add the names of some terms to `values`."""
    formulas = _EXACT if nest.dtype == torch.float32 else _FORMULAS

    def formula(term: Term) -> str:
        if term.name == "number":
            return source.number(term.source, nest.dtype)
        if term.name != "load":
            return formulas[term.name].format(*[values[x] for x in term.operands])
        if term.source.slot in builder.scalars:
            return source.scalar(term.source.slot, nest.dtype)
        return f"{load(source, term.source, axes[0], axes[1])}.to({type_of(nest.dtype)})"

    for at in places:
        values[at] = source.let(formula(nest.terms[at]))
