"""The six cases. A first process generates twice, and a second is timed on further lengths."""

import functools
import tempfile
from statistics import geometric_mean, median

import autolayout
from benchmarks import harness, jobs
from benchmarks.cases.decoding import CASES, HELD_OUT

_SEEDS = range(3, 10)


def first_process(name):
    case = (CASES | HELD_OUT)[name]
    fast = autolayout.dispatch(case.model())
    seconds = harness.once(lambda: case.run(fast, 0))
    case.run(fast, 1)
    return seconds


def second_process(name):
    """The plain model goes first, so that it pays for reading the weights from their file."""
    case = (CASES | HELD_OUT)[name]
    fast = autolayout.dispatch(model := case.model())
    case.run(model, 0)
    first, *later = (harness.once(lambda: case.run(fast, 2)) for _ in range(4))
    pairs = [
        [harness.once(functools.partial(case.run, each, seed)) for each in (model, fast)]
        for seed in _SEEDS
    ]
    plain, ours = map(sum, zip(*pairs, strict=True))
    return {"plain": plain / len(pairs), "gain": plain / ours, "start": first - median(later)}


def run(names):
    rows = {}
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            cold = jobs.run(first_process, name, folder=folder)
            row = rows[name] = jobs.run(second_process, name, folder=folder) | {"cold": cold}
        print(
            f"{name:24} plain {row['plain']:4.2f} s  gain {row['gain']:4.2f}x  the first ever"
            f" {cold:2.0f} s  the first in a later process +{row['start']:.2f} s",
            flush=True,
        )
    gains, colds, starts = (
        [row[key] for row in rows.values()] for key in ("gain", "cold", "start")
    )
    harness.target("over the plain model", geometric_mean(gains), at_least=2.7, unit="x")
    harness.target("the worst", min(gains), at_least=1.5, unit="x")
    harness.target("the first call ever", max(colds), at_most=60, unit=" s")
    harness.target("the first call of a later process, beyond", max(starts), at_most=2, unit=" s")
    return rows
