"""`einsum` beside `torch.einsum` with the operands on the GPU, at sizes that fill it."""

import functools
import itertools
import math
from statistics import geometric_mean

import opt_einsum
import torch
from opt_einsum.parser import parse_einsum_input

import autolayout
from autolayout.cli.workload.case import read_workload
from autolayout.cli.workload.running import make_operands
from autolayout.units import format_seconds
from benchmarks import harness
from benchmarks.gpu.bench import require_close

_GROWN_FROM = 10  # Smaller sizes, such as the 3 of coordinates, mean something as they are.
_FULL_ELEMENTS = 1 << 26  # Several times a GPU's cache.
_FULL_FLOPS = 5e10


def grown(case):
    """The case with its large labels doubled in turn, until its data or its work fills a GPU."""
    inputs, output, _ = parse_einsum_input([case.equation, *case.shapes], shapes=True)
    terms = inputs.split(",")
    pairs = [
        list(zip(term, shape, strict=True)) for term, shape in zip(terms, case.shapes, strict=True)
    ]
    large = sorted({pair for each in pairs for pair in each if pair[1] >= _GROWN_FROM})
    large.sort(key=lambda pair: -pair[1])
    factors = dict.fromkeys(large, 1)
    for pair in itertools.cycle(large):
        shapes = [[size * factors.get((x, size), 1) for x, size in each] for each in pairs]
        _, info = opt_einsum.contract_path(f"{inputs}->{output}", *shapes, shapes=True)
        elements = sum(map(math.prod, shapes)) + info.largest_intermediate
        if elements >= _FULL_ELEMENTS or info.opt_cost >= _FULL_FLOPS:
            break
        factors[pair] *= 2
    else:
        return case
    layouts = zip(case.shapes, case.strides or (), shapes, strict=False)
    strides = [old and _same_layout(shape, old, new) for shape, old, new in layouts]
    return case.model_copy(update={"shapes": shapes, "strides": strides or None})


def _same_layout(shape, strides, new_shape):
    """Strides for the new shape with the same order, gaps, overlaps and expansions."""
    new, factor = list(strides), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] > 1)):
        new[dim] *= factor
        factor *= new_shape[dim] // shape[dim] if strides[dim] else 1
    return new


def measure(bench, case):
    case = case if bench.small else grown(case)
    operands = make_operands(case.model_copy(update={"device": str(bench.device)}))
    calls = {
        "autolayout": lambda: autolayout.einsum(case.equation, *operands),
        "torch": lambda: torch.einsum(case.equation, *operands),
    }
    expected = calls["torch"]()
    first = harness.once(calls["autolayout"], bench.wait)
    require_close(calls["autolayout"](), expected)
    report = autolayout.explain(case.equation, *operands)
    seconds = bench.seconds(calls, 0.1)
    gain = seconds["torch"] / seconds["autolayout"]
    steps = " ".join(dict.fromkeys(report.details.get("steps", [])))[:50]
    return {
        "shapes": case.shapes,
        "seconds": seconds,
        "gain": gain,
        "first_call": first,
        "candidates": report.rows(),
        "line": f"{format_seconds(seconds['torch']):>8} {gain:6.2f}x {first:5.2f} s {steps}",
    }


def run(bench):
    cases = {case.name: case for case in read_workload(harness.CASES)}
    if bench.small:
        cases = {name: case for name, case in cases.items() if name.startswith("tiny")}
    print(f"{'case':40} {'torch':>8} {'gain':>7} first call, steps")
    rows = bench.measure(cases, functools.partial(measure, bench))
    if not rows:
        return []
    mean = geometric_mean(row["gain"] for row in rows)
    worst = min((row["gain"] for row in rows if row["seconds"]["torch"] > 1e-4), default=math.inf)
    return [
        harness.target(f"over torch, {len(rows)} cases", mean, at_least=1.5, unit="x"),
        harness.target("worst case over 100 µs", worst, at_least=0.95, unit="x"),
    ]
