"""`dispatch(model)` in turn with eager, ONNX Runtime, OpenVINO and Inductor with freezing."""

import argparse
import copy
import functools
import sys
import time
from statistics import geometric_mean, median

import torch

import autolayout
from benchmarks import harness, runtimes
from benchmarks.cases import models

_PAUSE_SECONDS = 0.06  # A runtime's threads go on spinning after a call.


def in_turn(calls, rounds):
    """After a pause and an untimed call, each runs for a tenth of a second."""
    samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_PAUSE_SECONDS)
            repeats = min(20, max(1, round(0.1 / harness.once(call))))
            samples[name].append(median(harness.once(call) for _ in range(repeats)))
    return {name: median(times) for name, times in samples.items()}


def error_over_eagers(model, x, result):
    exact = copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)
    return float((result - exact).norm() / (model(x) - exact).norm())


def measure(name, options):
    model, x = models.load(name)
    if options.photographs and x.dim() == 4:
        x = models.photographs(x)
    calls = {"eager": functools.partial(copy.deepcopy(model), x)}
    onnx = runtimes.exported(model, x) if set(options.peers) - {"inductor"} else None
    calls |= {peer: runtimes.PEERS[peer](copy.deepcopy(model), x, onnx) for peer in options.peers}
    calls["autolayout"] = functools.partial(autolayout.dispatch(model), x)
    first = sum(harness.once(calls["autolayout"]) for _ in range(2))  # One may be a set-up.
    times = in_turn(calls, options.rounds)
    error = error_over_eagers(model, x, calls["autolayout"]())
    gains = "".join(f"  {key} {times['eager'] / t:5.2f}x" for key, t in list(times.items())[1:])
    print(
        f"{name:19}{1e3 * times['eager']:7.1f} ms{gains}  error {error:.1f}x  first {first:.0f} s",
        flush=True,
    )
    return {"seconds": times, "error": error, "first_call_seconds": first}


def judge(rows, options):
    times = [row["seconds"] for row in rows.values()]
    over_eager = [each["eager"] / each["autolayout"] for each in times]
    if options.peers:
        over_peer = [min(map(each.get, options.peers)) / each["autolayout"] for each in times]
        mean, worst = (1.2, 0.9) if options.others else (1.1, 0.8)
        harness.target("over the best peer", geometric_mean(over_peer), at_least=mean, unit="x")
        harness.target("the worst, over its best peer", min(over_peer), at_least=worst, unit="x")
    harness.target("over eager", geometric_mean(over_eager), at_least=1.6, unit="x")
    harness.target("the worst, over eager", min(over_eager), at_least=1.05, unit="x")
    error = max(row["error"] for row in rows.values())
    harness.target("error against float64, over eager's", error, at_most=10, unit="x")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these models")
    parser.add_argument("--others", action="store_true", help="the other families")
    parser.add_argument("--photographs", action="store_true", help="images are not noise")
    parser.add_argument("--peers", nargs="*", choices=runtimes.PEERS, default=list(runtimes.PEERS))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    names = options.names or (models.OTHER_FAMILIES if options.others else models.SERVED)
    with harness.empty_cache():
        rows = {name: measure(name, options) for name in names}
    judge(rows, options)
    if not (options.names or options.photographs) and options.peers:
        print(f"saved {harness.save('other_models' if options.others else 'models', rows)}")
    return harness.exit_code()


if __name__ == "__main__":
    sys.exit(main())
