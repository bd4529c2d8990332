"""`dispatch` against its targets: python -m benchmarks.dispatch [--filter NAME] [SECTION ...]

Sections: cases, overhead, reported, shapes, warm, similarity. All run by default.
"""

import argparse
import functools
import random
import statistics
import subprocess
import sys
import textwrap
import timeit

import torch

import autolayout
from autolayout.engine.spec.containers import map_tensors
from benchmarks import harness
from benchmarks.cases.functions import CASES, REPORTED


def _column_major(tensor):
    dims = list(range(tensor.dim()))[::-1]
    return tensor.permute(dims).contiguous().permute(dims)


def _channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def _copying(change):
    return lambda fn: lambda *args: fn(*map_tensors(args, change))


# A fixed policy pays for its copies in. Unlike `dispatch`, it leaves the result's strides be.
POLICIES = {
    "native": lambda fn: fn,
    "contiguous": _copying(torch.Tensor.contiguous),
    "channels_last": _copying(_channels_last),
    "column_major": _copying(_column_major),
    "compiled": torch.compile,
}


def _load_what_tuning_imports():
    with harness.empty_cache():
        autolayout.dispatch(torch.exp)(torch.randn(64, 64).T)


def measure(build, policies, seconds):
    """Time one case under `dispatch` and each policy, and the cost of its first call."""
    fn, args = build()
    torch.compiler.reset()
    calls = {name: functools.partial(POLICIES[name](fn), *args) for name in policies}
    uncompiled = ["native", "contiguous", "channels_last", "reordered"]
    with harness.empty_cache():
        first = harness.once(lambda: autolayout.dispatch(fn, strategies=uncompiled)(*args))
    with harness.empty_cache():
        fast = autolayout.dispatch(fn)
        report = autolayout.explain(fast, *args)
        expected = fn(*args)
        tolerance = 0.1 if args[0].dtype == torch.bfloat16 else 1e-3
        torch.testing.assert_close(
            fast(*args), expected, check_stride=True, rtol=tolerance, atol=tolerance
        )
        times = harness.interleaved({**calls, "dispatch": lambda: fast(*args)}, seconds)
        # Among the policies, a call inherits the caches and the heap of a different neighbour.
        pair = harness.interleaved({"plain": calls["native"], "fast": lambda: fast(*args)}, seconds)
    gain = pair["plain"] / pair["fast"]
    row = {
        "name": build.__name__,
        "gain": gain,
        "winner": report.winner,
        "first_call": first,
        "seconds": times,
    }
    columns = "  ".join(f"{name} {1e3 * time:.3g}" for name, time in times.items())
    print(f"{row['name']:28}{report.winner:14}{gain:6.2f}x  ms: {columns}", flush=True)
    return row


def _common_targets(rows):
    slow = [row for row in rows if row["seconds"]["native"] > 1e-4]
    gains = {row["name"]: row["gain"] for row in slow}
    shares = {r["name"]: r["first_call"] / (20 * r["seconds"]["native"] + 0.25) for r in rows}
    dearest = max(shares, key=shares.get)
    name = f"first call over 20 plain calls + 0.25 s ({dearest})"
    met = [harness.target(name, shares[dearest], at_most=1)]
    if gains:
        worst = min(gains, key=gains.get)
        met.append(harness.target(f"least gain ({worst})", gains[worst], at_least=0.95, unit="x"))
    return met, gains


def cases(options):
    rows = [measure(b, POLICIES, options.seconds) for b in CASES if options.filter in b.__name__]
    if not rows:
        return [], rows

    def gain_over(policy):
        return statistics.geometric_mean(
            policy(row["seconds"]) / row["seconds"]["dispatch"] for row in rows
        )

    for name in POLICIES:
        print(f"gain over always {name}: {gain_over(lambda times, n=name: times[n]):.2f}x")
    behind = 1 / gain_over(lambda times: min(times[name] for name in POLICIES))
    met, gains = _common_targets(rows)
    met.append(harness.target("time over the best policy per case", behind, at_most=1.1, unit="x"))
    # "No slower" is judged with the noise that the least gain allows.
    for name, least in {"similarity": 10, "sum_of_slice": 0.95, "matmul_on_expanded": 0.95}.items():
        if name in gains:
            met.append(harness.target(name, gains[name], at_least=least, unit="x"))
    return met, rows


def reported(options):
    policies = ["native", "contiguous"]
    rows = [measure(b, policies, options.seconds) for b in REPORTED if options.filter in b.__name__]
    return (_common_targets(rows)[0] if rows else []), rows


def _added_microseconds(fn, *args):
    with harness.empty_cache():
        calls = {"plain": fn, "dispatch": autolayout.dispatch(fn), "compile": torch.compile(fn)}
        best = dict.fromkeys(calls, float("inf"))
        for _ in range(30):
            for name, call in calls.items():
                seconds = timeit.timeit(lambda call=call: call(*args), number=2000) / 2000
                best[name] = min(best[name], seconds)
    return {name: 1e6 * (best[name] - best["plain"]) for name in ("dispatch", "compile")}


def overhead(options):
    a, b, c = (torch.randn(4, 4) for _ in range(3))
    added = {
        "two tensors": _added_microseconds(lambda a, b: a + b, a, b),
        "a list and a dict": _added_microseconds(lambda x, y: x[0] + y["b"], [a, 2], {"b": b}),
        "three tensors, two levels deep": _added_microseconds(
            lambda x: x["pair"][0] + x["pair"][1] + x["c"], {"pair": (a, b), "c": c}
        ),
    }
    met = []
    for name, us in added.items():
        text = f"{name}: {us['dispatch']:.2f} µs added, over torch.compile's {us['compile']:.1f} µs"
        met.append(harness.target(text, us["dispatch"] / us["compile"], at_most=0.15))
    return met, added


def shapes(options):
    """Random image sizes, which make an autotuner without buckets tune on every call."""
    layer, sizes = torch.nn.Conv2d(3, 16, 3), random.Random(0)
    images = [torch.randn(1, 3, *(sizes.randint(400, 600) for _ in "hw")) for _ in range(100)]
    with harness.empty_cache(), torch.no_grad():
        fast, before = autolayout.dispatch(layer), autolayout.stats().tuned
        plain, first, again = (
            harness.once(lambda f=f: all(f(image) is not None for image in images))
            for f in (layer, fast, fast)
        )
        tuned = autolayout.stats().tuned - before
    print(f"100 random sizes: plain {plain:.2f} s, with tuning {first:.2f} s, after {again:.2f} s")
    met = [
        harness.target("tunings", tuned, at_most=4),
        harness.target("tuning time", first - again, at_most=4 * (plain / 5 + 0.25), unit=" s"),
    ]
    return met, {"plain": plain, "first": first, "again": again, "tuned": tuned}


def _in_new_process(script, cache):
    command = [sys.executable, "-c", textwrap.dedent(script), cache]
    return [float(word) for word in subprocess.check_output(command, text=True).split()]


_WARM = """
    import sys, time, torch
    x = torch.randn(512, 512)
    fn = lambda x: x.sort(0).values
    fn(x)
    start = time.perf_counter()
    fn(x)
    plain = time.perf_counter() - start
    start = time.perf_counter()
    import autolayout
    autolayout.configure(cache_dir=sys.argv[1], effort="quick")
    autolayout.dispatch(fn)(x)
    print(time.perf_counter() - start - plain, autolayout.stats().loaded)
"""


def warm(options):
    with harness.empty_cache() as cache:
        _in_new_process(_WARM, cache)
        added, loaded = _in_new_process(_WARM, cache)
    assert loaded == 1
    name = "a new process's first call from a stored plan adds"
    return [harness.target(name, added, at_most=0.3, unit=" s")], added


_SIMILARITY = """
    import resource, sys, time, torch, autolayout
    autolayout.configure(cache_dir=sys.argv[1])

    @autolayout.dispatch(memory_limit="2GiB")
    def similarity(x, y):
        return (x[:, :, None] - y[:, None, :]).abs().lt(1).sum(0)

    x, y = torch.randn(256, 2000), torch.randn(256, 2000)
    for _ in range(2):
        start = time.perf_counter()
        result = similarity(x, y)
        print(time.perf_counter() - start)
    assert torch.equal(result[:8], similarity.__wrapped__(x[:, :8], y))
    unit = 1 if sys.platform == "darwin" else 1024
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30)
"""


def similarity(options):
    with harness.empty_cache() as cache:
        first, later, peak = _in_new_process(_SIMILARITY, cache)
    print(f"full-size similarity under 2 GiB: first call {first:.1f} s, later {later:.3f} s")
    met = harness.target("peak of the whole process", peak, at_most=2, unit=" GiB")
    return [met], {"first": first, "later": later, "peak_gib": peak}


# `similarity` goes first, since a child process inherits this one's peak memory on Linux.
SECTIONS = {f.__name__: f for f in (similarity, warm, overhead, cases, reported, shapes)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION")
    parser.add_argument("--filter", default="", help="only the cases whose name has this")
    parser.add_argument("--seconds", type=float, default=1.5, help="timing per case")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}; valid: {', '.join(SECTIONS)}")
    chosen = options.sections or (["cases", "reported"] if options.filter else SECTIONS)
    torch.manual_seed(0)
    _load_what_tuning_imports()
    met, results = [], {}
    for name in chosen:
        print(f"\n{name}")
        verdicts, results[name] = SECTIONS[name](options)
        met += verdicts
    if not options.filter and not options.sections:
        print(f"\nsaved {harness.save('dispatch', results)}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
