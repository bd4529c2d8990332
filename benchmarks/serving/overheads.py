"""What a call costs beside its work, and what a server's memory does over many shapes."""

import gc
import random
import statistics
import tempfile
import threading
import time
import timeit
from unittest import mock

import psutil
import torch
from torch import nn

import autolayout
from autolayout.hardware.allocation import trim_heap
from autolayout.targets.runner import Runner
from benchmarks import harness, jobs
from benchmarks.cases.streams import STREAMS


def checks_and_binding():
    """The median time of a MiniLM request outside the operations of its program."""
    stream, working, bind = STREAMS["embedding_requests"], [0.0], Runner._actions

    def timed(action):
        def run(slots):
            start = time.perf_counter()
            action(slots)
            working[0] += time.perf_counter() - start

        return run

    fast, seen, times = autolayout.dispatch(stream.model()), set(), {"new": [], "known": []}
    with mock.patch.object(Runner, "_actions", lambda self: list(map(timed, bind(self)))):
        for at, request in enumerate(stream.requests(0, 400)):
            working[0], shape = 0.0, request[0].shape
            seconds = harness.once(lambda: fast(*request)) - working[0]  # noqa: B023
            times["known" if shape in seen else "new"] += [seconds] * (at >= 100)
            seen.add(shape)
    return {key: statistics.median(each) for key, each in times.items()}


def without_gain():
    """The most that a call costs beyond the plain one, for modules whose plan is that."""
    modules = nn.Linear(8, 8), nn.LayerNorm(8), nn.Sequential(*(nn.Identity() for _ in range(20)))
    x, costs = torch.randn(4, 8), []
    for module in modules:
        fast = autolayout.dispatch(module.eval(), strategies=["native"])
        rounds = [
            [timeit.timeit(lambda: each(x), number=2000) / 2000 for each in (fast, module)]  # noqa: B023
            for _ in range(9)
        ]
        costs.append(statistics.median(ours - plain for ours, plain in rounds))
    return max(costs)


def growth():
    """Of the resident memory, from 2,000 shapes to 10,000, as eight threads serve them."""
    layers = nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8)
    fast, x = autolayout.dispatch(nn.Sequential(*layers).eval()), torch.randn(100, 100, 16)
    shapes = random.Random(0).sample([(a, b) for a in range(1, 101) for b in range(1, 101)], 10_000)

    @torch.no_grad()
    def serve(some):
        for rows, columns in some:
            fast(x[:rows, :columns].contiguous())

    sizes = []
    for some in (shapes[:2000], shapes[2000:]):
        threads = [threading.Thread(target=serve, args=(some[at::8],)) for at in range(8)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        gc.collect(), trim_heap()  # Each thread's heap keeps much that is free, in eager too.
        sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] - sizes[0]


def run(names):
    rows = {}
    for job in (checks_and_binding, without_gain, growth):
        with tempfile.TemporaryDirectory() as folder:
            rows[job.__name__] = jobs.run(job, folder=folder)
    for key, seconds in rows["checks_and_binding"].items():
        harness.target(f"checks and binding, {key} shape", 1e3 * seconds, at_most=0.3, unit=" ms")
    harness.target("where nothing gains", 1e6 * rows["without_gain"], at_most=5, unit=" µs")
    harness.target("growth over 8,000 shapes", rows["growth"] / 2**20, at_most=32, unit=" MiB")
    return rows
