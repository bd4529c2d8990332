"""SmolLM2 at a batch of 1, beside llama.cpp and beside the time that memory takes."""

import itertools
import tempfile
import time
from statistics import median

import torch

import autolayout
from benchmarks import harness, jobs
from benchmarks.cases.decoding import CASES, HELD_OUT, prompt
from benchmarks.decoding import llama_cpp_peer

_ROUNDS = 9
_PAUSE_SECONDS = 0.06  # A runtime's threads go on spinning after a call.
_CONTEXTS = 24, 2000


class _Clock:
    """A streamer that notes when each token comes."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def _token_seconds(case, model, **options):
    case.run(model, 0, streamer=(clock := _Clock()), **options)
    return median(after - before for before, after in itertools.pairwise(clock.times[1:]))


def _reader(nbytes):
    """What gives the seconds for reading so many bytes from memory, on all threads."""
    block = torch.ones(max(nbytes, 1 << 28) // 4)
    return lambda: median(harness.once(block.sum) for _ in range(5)) * nbytes / block.nbytes


def over_reading(name):
    fast = autolayout.dispatch(model := (case := (CASES | HELD_OUT)[name]).model())
    read = _reader(sum(weight.nbytes for weight in model.parameters()))
    case.run(fast, 0)
    return median(_token_seconds(case, fast) / read() for _ in range(_ROUNDS))


def over_llama_cpp(name):
    """By total time. Its own holds no sampling and no stopping rules."""
    fast = autolayout.dispatch(model := (case := (CASES | HELD_OUT)[name]).model())
    peer = llama_cpp_peer.generator(model)
    calls = (
        lambda seed: peer(case.request(seed)[0][0].tolist(), case.tokens),
        lambda seed: case.run(fast, seed),
    )
    totals = [0.0, 0.0]
    for seed, (at, call) in itertools.product(range(2 + _ROUNDS), enumerate(calls)):
        time.sleep(_PAUSE_SECONDS)
        totals[at] += harness.once(lambda: call(seed)) * (seed >= 2)  # noqa: B023
    return totals[0] / totals[1]


def growth():
    """How much longer a token takes in a long context, over the time of reading its cache."""
    fast = autolayout.dispatch(model := (case := CASES["chat_as_loaded"]).model())
    config, (short, long) = model.config, _CONTEXTS
    row = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    read = _reader(row * (long - short) * model.dtype.itemsize)
    cases = [case._replace(request=lambda _, n=n: (prompt(1, n, 0), {})) for n in _CONTEXTS]
    rounds = [[*(_token_seconds(x, fast) for x in cases), read()] for _ in range(1 + _ROUNDS)]
    return median((long - short) / reading for short, long, reading in rounds[1:])


def run(names):
    rows = {}
    with tempfile.TemporaryDirectory() as folder:

        def judge(label, job, *args, **goal):
            rows[label] = jobs.run(job, *args, folder=folder)
            harness.target(label, rows[label], unit="x", **goal)

        for name in ("chat_as_loaded", "chat_in_float32"):
            judge(f"{name}: a token, over reading the weights", over_reading, name, at_most=1.6)
        for name in ("chat_as_loaded", "chat_about_a_long_text"):
            judge(f"{name}: the speed over llama.cpp", over_llama_cpp, name, at_least=1)
        judge("a token's growth at 2,000, over reading the cache", growth, at_most=2)
    return rows
