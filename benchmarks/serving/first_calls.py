"""What `dispatch(model)` costs a process with an empty store: its first calls and its memory."""

import tempfile

import autolayout
from benchmarks import harness, jobs, resident
from benchmarks.cases import models
from benchmarks.cases.streams import STREAMS
from benchmarks.serving.streams import seconds_of


def first_call():
    model, x = models.load("resnet50_one_image")
    return harness.once(lambda: autolayout.dispatch(model)(x))


def memory(is_dispatched):
    """The peak of the process, and the copies of weights."""
    model, x = models.load("resnet50_batch")
    served = autolayout.dispatch(model) if is_dispatched else model
    for _ in range(3):
        served(x)
    kept = autolayout.explain(served, x).details["kept_bytes"] if is_dispatched else 0
    return resident.peak_bytes(), kept


def cold_stream():
    """The total seconds of eager and of ours, which take turns."""
    stream = STREAMS["embedding_requests"]
    fast = autolayout.dispatch(model := stream.model())
    pairs = [seconds_of(model, [x]) + seconds_of(fast, [x]) for x in stream.requests(0, 120)]
    return list(map(sum, zip(*pairs, strict=True)))


def run(names):
    rows = {}

    def judge(name, value, limit, unit):
        harness.target(name, rows.setdefault(name, value), at_most=limit, unit=unit)

    with tempfile.TemporaryDirectory() as root:
        for name, limit in (("cold", 45), ("in a second process", 1)):
            judge(f"ResNet-50's first call, {name}", jobs.run(first_call, folder=root), limit, " s")
        eager, _ = jobs.run(memory, False)
        for name in ("tuning", "from stored plans"):
            peak, kept = jobs.run(memory, True, folder=root)
            judge(f"peak memory, {name}", peak / (eager + kept), 1.2, "x")
        eager, cold = jobs.run(cold_stream, folder=f"{root}/cold")
        judge("120 cold requests, beyond eager", cold - eager, 25, " s")
        eager, lazy = jobs.run(cold_stream, folder=f"{root}/lazy", AUTOLAYOUT_MODE="lazy")
        judge("120 cold requests, lazy", lazy / eager, 1.1, "x")
    return rows
