"""Streams of requests in a second process, in turn with eager and with ONNX Runtime.

A first process serves 80 requests. A second serves 40 others, and is then timed on 160 more. Speeds
are by total time, so that stalls count.
"""

import functools
import tempfile
import time
from statistics import geometric_mean

import torch

import autolayout
from benchmarks import harness, jobs, runtimes
from benchmarks.cases.streams import HELD_OUT, STREAMS

_BLOCKS = 8
_PAUSE_SECONDS = 0.06  # A runtime's threads go on spinning after a call.


def seconds_of(serve, requests):
    return [harness.once(functools.partial(serve, *request)) for request in requests]


def first_process(name):
    stream = (STREAMS | HELD_OUT)[name]
    return sum(seconds_of(autolayout.dispatch(stream.model()), stream.requests(0, 80)))


def _onnx_runtime(stream, model, example):
    names = [f"x{at}" for at in range(len(example))]
    axes = {name: {dim: f"size{dim}" for dim in stream.open_dims} for name in names}
    session = runtimes.onnx_session(runtimes.exported(model, *example, dynamic_axes=axes))

    def serve(*request):
        feed = {name: x.numpy() for name, x in zip(names, request, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return serve


def second_process(name):
    stream = (STREAMS | HELD_OUT)[name]
    model, (first, *early) = stream.model(), stream.requests(1, 40)
    eager_first = min(seconds_of(model, [first] * 2))
    start = time.perf_counter()
    (fast := autolayout.dispatch(model))(*first)
    first_answer = time.perf_counter() - start - eager_first
    waits = seconds_of(fast, early)
    requests = stream.requests(2, 160 * stream.repeats)
    largest = max(requests, key=lambda request: len(request[0]))
    servers = {"eager": model, "onnxruntime": _onnx_runtime(stream, model, largest), "ours": fast}
    times = {key: [] for key in servers}
    for block in range(_BLOCKS):
        for key, serve in servers.items():
            time.sleep(_PAUSE_SECONDS)
            serve(*first)
            times[key] += seconds_of(serve, requests[block::_BLOCKS])
    for request in requests[:10]:
        want = model(*request)
        assert (fast(*request) - want).norm() <= 1e-4 * want.norm()
    totals = {key: sum(each) for key, each in times.items()}
    return {
        "eager_seconds": totals["eager"] / len(requests),
        "over_eager": totals["eager"] / totals["ours"],
        "over_onnxruntime": totals["onnxruntime"] / totals["ours"],
        "first_answer": first_answer,
        "longest_wait": max(waits + times["ours"]),
    }


def measure(name, **variables):
    with tempfile.TemporaryDirectory() as folder:
        cold = jobs.run(first_process, name, folder=folder, **variables)
        row = jobs.run(second_process, name, folder=folder, **variables) | {"first_process": cold}
    print(
        f"{name:19}{1e3 * row['eager_seconds']:8.3f} ms  over eager {row['over_eager']:5.2f}x"
        f"  over ONNX Runtime {row['over_onnxruntime']:5.2f}x  first answer"
        f" {row['first_answer']:4.2f} s  longest wait {row['longest_wait']:4.2f} s"
        f"  first process {cold:3.0f} s",
        flush=True,
    )
    return row


def run(names):
    rows = {name: measure(name) for name in names or STREAMS}
    column = {key: [row[key] for row in rows.values()] for key in next(iter(rows.values()))}
    over_peer = column["over_onnxruntime"]
    harness.target("over ONNX Runtime", geometric_mean(over_peer), at_least=1.1, unit="x")
    harness.target("the worst, over ONNX Runtime", min(over_peer), at_least=0.8, unit="x")
    harness.target("the worst, over eager", min(column["over_eager"]), at_least=1.15, unit="x")
    harness.target("the first answer", max(column["first_answer"]), at_most=1, unit=" s")
    harness.target("the longest wait", max(column["longest_wait"]), at_most=0.5, unit=" s")
    return rows


def run_held_out(names):
    return run(names or HELD_OUT)


def run_without_compiler(names):
    rows = {name: measure(name, CXX="no-such-compiler") for name in names or STREAMS}
    worst = min(row["over_eager"] for row in rows.values())
    harness.target("the worst, over eager, without a compiler", worst, at_least=1, unit="x")
    return rows
