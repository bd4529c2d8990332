"""Single-threaded workers that start together on an empty store, beside one that is alone."""

import tempfile

import autolayout
from benchmarks import harness, jobs
from benchmarks.cases.streams import STREAMS
from benchmarks.serving.streams import seconds_of


def gain(name, seed):
    """After 80 requests, the speed over eager on 60 more, by total time."""
    stream = STREAMS[name]
    fast = autolayout.dispatch(model := stream.model())
    seconds_of(fast, stream.requests(seed, 80))
    requests = stream.requests(seed + 2, 60)
    pairs = [seconds_of(model, [x]) + seconds_of(fast, [x]) for x in requests]
    return sum(plain for plain, _ in pairs) / sum(ours for _, ours in pairs)


def run(names):
    rows = {}
    for name in names or ("embedding_requests", "light_photos"):
        for count in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                options = {"folder": folder, "OMP_NUM_THREADS": "1"}
                started = [jobs.start(gain, name, seed, **options) for seed in range(count)]
                rows[f"{name}, {count}"] = min(map(jobs.result_of, started))
        alone, together = rows[f"{name}, 1"], rows[f"{name}, 2"]
        print(f"{name}: {alone:.2f}x alone, {together:.2f}x for the slower of two")
        harness.target(
            f"{name}, of one worker's gain", 100 * together / alone, at_least=80, unit="%"
        )
    return rows
