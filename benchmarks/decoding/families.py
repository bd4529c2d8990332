"""Other families, small and with random weights. Each must give the plain model's tokens."""

import functools
import gc
import tempfile

import torch

import autolayout
from benchmarks import harness, jobs
from benchmarks.cases.decoding import FAMILIES, family, prompt


def gain(name):
    fast = autolayout.dispatch(model := family(name, width=256, layers=4))
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    prompts = [3 + prompt(1, 8, seed) % 1000 for seed in range(12)]
    for ids in prompts[:4]:
        assert torch.equal(fast.generate(ids, **options), model.generate(ids, **options))
    gc.collect()  # What the captures have left would take as long as all the timed calls.
    pairs = [
        [harness.once(functools.partial(x.generate, ids, **options)) for x in (model, fast)]
        for ids in prompts[4:]
    ]
    plain, ours = map(sum, zip(*pairs, strict=True))
    return plain / ours


def run(names):
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in names or FAMILIES:
            rows[name] = jobs.run(gain, name, folder=folder)
            print(f"{name:12} {rows[name]:4.2f}x", flush=True)
    harness.target("the worst, over the plain model", min(rows.values()), at_least=1, unit="x")
    return rows
