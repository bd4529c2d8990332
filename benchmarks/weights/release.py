"""The models in float32, in turn with the last release. Each version has a process of its own."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

import torch

import autolayout
from benchmarks import harness
from benchmarks.cases import models

RELEASE = "25a9319"
_ROOT = Path(__file__).parents[2]


def serve():
    """Answers a model's name by tuning it, and an empty line by the time of a call."""
    with torch.no_grad(), harness.empty_cache():
        for line in sys.stdin:
            if line.strip():
                torch.compiler.reset()
                model, x = models.load(line.strip())
                call = functools.partial(autolayout.dispatch(model), x)
                call()
            repeats = min(20, max(2, round(0.1 / harness.once(call))))
            print(median(harness.once(call) for _ in range(repeats)), flush=True)


@contextlib.contextmanager
def worker(package):
    """Yields a function that sends a line to `serve`, with the autolayout in that folder."""
    code = "from benchmarks.weights.release import serve; serve()"
    env = os.environ | {"PYTHONPATH": str(_ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=package, env=env, **pipes) as process:

        def ask(line=""):
            time.sleep(0.03)  # The other's threads go on spinning.
            print(line, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield ask


def run(options):
    gains = {}
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "autolayout"], cwd=_ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        with worker(folder) as theirs, worker(_ROOT) as ours:
            for name in options.names:
                theirs(name), ours(name)
                pairs = [(theirs(), ours()) for _ in range(options.rounds)]
                gains[name] = median(old / new for old, new in pairs)
                seconds = median(new for _, new in pairs)
                print(f"{name:19}{1e3 * seconds:7.1f} ms {gains[name]:5.2f}x", flush=True)
    harness.target("over the release", geometric_mean(gains.values()), at_least=1.0, unit="x")
    harness.target("the worst, over the release", min(gains.values()), at_least=0.9, unit="x")
