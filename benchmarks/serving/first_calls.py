"""What `dispatch(model)` costs a new process: its first calls and its memory.

Each figure is from a process of its own, which runs one of the functions in `JOBS`.
"""

import compileall
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import autolayout
from benchmarks import harness, resident
from benchmarks.cases import models


def first_call(wrap):
    model, x = models.load("resnet50_one_image")
    return {"seconds": harness.once(lambda: wrap(model)(x))}


def memory(wrap):
    model, x = models.load("resnet50_batch")
    served = wrap(model)
    for _ in range(3):
        served(x)
    kept = 0 if served is model else autolayout.explain(served, x).details["kept_bytes"]
    return {"peak": resident.peak_bytes(), "kept": kept}


def _requests(seed):
    sizes = random.Random(seed)
    return [models.tokens(sizes.randint(1, 12), sizes.randint(4, 150)) for _ in range(120)]


def _serve(model, ids):
    return harness.once(lambda: model(input_ids=ids, attention_mask=torch.ones_like(ids)))


def cold_stream(wrap):
    served = wrap(models.load("minilm_query")[0].inner)
    return {"seconds": sum(_serve(served, ids) for ids in _requests(0))}


def warm_stream(wrap):
    """After those requests, 120 of other shapes, each in turn with eager."""
    model = models.load("minilm_query")[0].inner
    served, seen = wrap(model), _requests(0)
    for ids in seen:
        _serve(served, ids)
    unseen = [ids for ids in _requests(1) if all(ids.shape != x.shape for x in seen)]
    eager, ours = zip(*[(_serve(model, ids), _serve(served, ids)) for ids in unseen], strict=True)
    return {"gain": sum(eager) / sum(ours)}


JOBS = {job.__name__: job for job in (first_call, memory, cold_stream, warm_stream)}


def run(job, folder=None, **variables):
    """Without a folder for the store and the kernels, the model is the plain one."""
    places = {"AUTOLAYOUT_CACHE_DIR": f"{folder}/store", "AUTOLAYOUT_KERNELS": f"{folder}/kernels"}
    command = [sys.executable, "-m", __spec__.name, job.__name__, "ours" if folder else "eager"]
    done = subprocess.run(command, env=os.environ | places | variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    print(job.__name__, command[-1], variables or "", row := json.loads(done.stdout), flush=True)
    return row


def main():
    compileall.compile_dir(Path(autolayout.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as root:
        for name, limit in (("cold", 45), ("from stored plans and kernels", 6)):
            seconds = run(first_call, f"{root}/a")["seconds"]
            harness.target(f"ResNet-50's first call, {name}", seconds, at_most=limit, unit=" s")
        eager = run(memory)["peak"]
        for name in ("tuning", "from stored plans"):
            ours = run(memory, f"{root}/a")
            ratio = ours["peak"] / (eager + ours["kept"])
            harness.target(f"peak memory, {name}", ratio, at_most=1.2, unit="x")
        before = run(cold_stream)["seconds"]
        cold = run(cold_stream, f"{root}/b")["seconds"]
        lazy = run(cold_stream, f"{root}/c", AUTOLAYOUT_MODE="lazy")["seconds"]
        eager = (before + run(cold_stream)["seconds"]) / 2
        harness.target("120 cold requests, beyond eager", cold - eager, at_most=25, unit=" s")
        harness.target("120 cold requests, lazy", lazy / eager, at_most=1.1, unit="x")
        gain = run(warm_stream, f"{root}/b")["gain"]
        harness.target("a warm stream of unseen shapes", gain, at_least=1.4, unit="x")
    return harness.exit_code()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(main())
    with torch.no_grad():
        wrap = autolayout.dispatch if sys.argv[2] == "ours" else lambda model: model
        print(json.dumps(JOBS[sys.argv[1]](wrap)))
