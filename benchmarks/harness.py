"""What the benchmarks share: interleaved timing, an empty cache, and reporting."""

import argparse
import compileall
import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path

import autolayout

CASES = Path(__file__).parent / "cases" / "einsum.json"
RESULTS = Path(__file__).parent / "results"

_verdicts = []


def once(call, wait=lambda: None):
    """The seconds of one call. `wait` returns when a device has done what is queued."""
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def interleaved(
    calls, seconds=1.0, min_rounds=5, max_rounds=25, warm=False, wait=lambda: None, cool=None
):
    """The median seconds per call of each entry of `calls`, timed in turn.

    A sample repeats a short call for 5 ms. A call that alone exceeds `seconds` runs twice, and
    one of over 3 s once if all are `warm`: their compiling and tuning are done. With `cool`, which
    empties caches, a sample is one call after that.
    """
    first = {name: once(call, wait) for name, call in calls.items()}
    first = {n: t if warm and t > 3 else min(t, once(calls[n], wait)) for n, t in first.items()}
    samples = {name: [t] if t > seconds else [] for name, t in first.items()}
    names = [name for name in calls if first[name] <= seconds]
    deadline = time.perf_counter() + seconds
    for done in range(max_rounds):
        if done >= min_rounds and time.perf_counter() > deadline:
            break
        for name in names[:: -1 if done % 2 else 1]:
            call, repeats = calls[name], 1 if cool else max(1, int(5e-3 / first[name]))
            if cool:
                cool()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            wait()
            samples[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(times) for name, times in samples.items()}


@contextlib.contextmanager
def empty_cache(**settings):
    with (
        tempfile.TemporaryDirectory() as folder,
        autolayout.configure(cache_dir=folder, kernels=f"{folder}/kernels", **settings),
    ):
        yield folder


def target(name, value, *, at_least=None, at_most=None, unit=""):
    """Print a figure beside its target, and return whether it is met."""
    met = value >= at_least if at_most is None else value <= at_most
    goal = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    _verdicts.append(met)
    print(f"{'met   ' if met else 'MISSED'} {name}: {value:.3g}{unit} ({goal}{unit})", flush=True)
    return met


def exit_code():
    """1 if any target was missed."""
    return 0 if all(_verdicts) else 1


def run_parts(benchmark, description, parts):
    """A command line for parts that take the names of some cases, and return their results."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help="only these cases")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    compileall.compile_dir(Path(autolayout.__file__).parent, quiet=1)
    for part in options.parts:
        print(f"== {part}", flush=True)
        rows = parts[part](options.names)
        if not options.names:
            save(f"{benchmark}_{part}", rows)
    return exit_code()


def append(path, row):
    """Add a line to a JSON Lines file, so that it outlives a crash."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as file:
        print(json.dumps(row), file=file)


def save(name, data):
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{name}.json"
    path.write_text(json.dumps(data, indent=1) + "\n")
    return path
