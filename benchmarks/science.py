"""Steps of scientific programs in a second process, beside the plain step and the best other way.

That way is the step by hand, or `torch.compile` where that is faster. Each call has other floats.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import geometric_mean, median

import torch

import autolayout
from benchmarks import harness
from benchmarks.cases import contracting_steps, simulations

SEVEN = [*contracting_steps.STEPS, *(x.__name__ for x in simulations.TUNED_TO)]
FURTHER = [x.__name__ for x in simulations.FURTHER]
HELD_OUT = [x.__name__ for x in simulations.HELD_OUT]
ROUNDS, CALLS = 15, 6
PAUSE_SECONDS = 0.15  # The threads of the last contestant go to sleep.


def _calling(step, arguments):
    counts = itertools.count()

    def call():
        factor = 1 + 1e-3 * (next(counts) % 50)
        return step(*[x * factor if type(x) is float else x for x in arguments])

    return call


def _steady(contestants):
    """The median seconds of a call. A contestant has a context, and makes a few calls in a row."""
    samples = {name: [] for name in contestants}
    for _ in range(ROUNDS):
        for name, (context, call) in contestants.items():
            time.sleep(PAUSE_SECONDS)
            with context():
                samples[name] += [harness.once(call) for _ in range(CALLS)][2:]
    return {name: median(times) for name, times in samples.items()}


def in_this_process(name, is_second):
    torch.manual_seed(0)
    builder, options = contracting_steps.STEPS.get(name) or (simulations.STEPS[name], None)
    (step, arguments, by_hand), plain = builder(), contextlib.nullcontext
    context = (lambda: autolayout.patch(**options)) if options else plain
    if options:  # Torch's own first call is slow too.
        step(*arguments)
    start = time.perf_counter()
    ours = _calling(step if options else autolayout.dispatch(step), arguments)
    with context():
        ours()
        row = {"first": time.perf_counter() - start}
        row["early"] = row["first"] + sum(harness.once(ours) for _ in range(4))
    if not is_second:
        return row
    contestants = {"plain": (plain, _calling(step, arguments)), "ours": (context, ours)}
    others = {"by hand": by_hand, "compiled": None if options else torch.compile(step)}
    for label, other in others.items():
        if other:
            contestants[label] = plain, _calling(other, arguments)
            for _ in range(3):
                contestants[label][1]()
    return row | _steady(contestants)


def _measured(name):
    with tempfile.TemporaryDirectory() as folder:
        places = {
            "AUTOLAYOUT_CACHE_DIR": f"{folder}/store",
            "AUTOLAYOUT_KERNELS": f"{folder}/kernels",
        }
        rows = []
        for run in ("cold", "second"):
            command = [sys.executable, "-m", "benchmarks.science", "--process", name, run]
            done = subprocess.run(command, env=os.environ | places, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            rows.append(json.loads(done.stdout.splitlines()[-1]))
    cold, row = rows
    row |= {"cold": cold["early"], "other": min(row.get(x, 1e9) for x in ("by hand", "compiled"))}
    print(
        f"{name:18} plain {1e3 * row['plain']:7.2f} ms, ours {1e3 * row['ours']:6.2f}, otherwise "
        f"{1e3 * row['other']:6.2f}; first call {row['first']:.2f} s, cold {row['cold']:.1f} s",
        flush=True,
    )
    return row


def _part(cases):
    def run(names):
        rows = {name: _measured(name) for name in cases if name in names or not names}
        if rows:
            gains, leads = ([x[y] / x["ours"] for x in rows.values()] for y in ("plain", "other"))
            harness.target(
                "over plain, geometric mean", geometric_mean(gains), at_least=3, unit="x"
            )
            harness.target("over plain, at worst", min(gains), at_least=1, unit="x")
            harness.target("over the best other way", geometric_mean(leads), at_least=0.8, unit="x")
            wait = max(x["first"] - x["ours"] for x in rows.values())
            harness.target("first call of a second process", wait, at_most=0.5, unit=" s")
        return rows

    return run


if __name__ == "__main__":
    if sys.argv[1:2] == ["--process"]:
        print(json.dumps(in_this_process(sys.argv[2], sys.argv[3] == "second")))
    else:
        parts = {"seven": _part(SEVEN), "further": _part(FURTHER), "held_out": _part(HELD_OUT)}
        sys.exit(harness.run_parts("science", __doc__, parts))
