"""The models in 16 bits and under autocast, in turn with the plain call and with plain float32."""

import copy
import functools
from statistics import geometric_mean

import torch

import autolayout
from benchmarks import harness
from benchmarks.cases import models
from benchmarks.models import in_turn

WAYS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "autocast": torch.float32}
_FAR_BEHIND = 3  # A plain call that takes so many times as long as in float32 is timed only once.


def _cast(x, dtype):
    return x.to(dtype) if x.is_floating_point() else x


def _call(model, x, way):
    with torch.autocast("cpu", enabled=way == "autocast"):
        return model(x)


def measure(model, x, way, rounds):
    """The speed over the faster plain call, and the error against float32 over the plain call's."""
    torch.compiler.reset()
    narrow, x = copy.deepcopy(model).to(WAYS[way]), _cast(x, WAYS[way])
    wide = functools.partial(copy.deepcopy(narrow).float(), _cast(x, torch.float32))
    plain, ours = (
        functools.partial(_call, each, x, way) for each in (narrow, autolayout.dispatch(narrow))
    )
    exact, results = wide(), []
    once = harness.once(lambda: results.append(plain()))
    first = harness.once(ours) + harness.once(ours)
    is_close = once < _FAR_BEHIND * harness.once(wide)
    times = in_turn(
        {"float32": wide, "ours": ours} | ({"plain": plain} if is_close else {}), rounds
    )
    times.setdefault("plain", once)
    gain = min(times["plain"], times["float32"]) / times["ours"]
    error = float((ours().float() - exact).norm() / (results[0].float() - exact).norm())
    over_plain = times["plain"] / times["ours"]
    print(f"{gain:5.2f}x, over its own {over_plain:5.1f}x, error {error:.2f}x, first {first:.0f} s")
    return gain, error


def run(options):
    rows = {way: [] for way in options.dtypes}
    for name in options.names:
        model, x = models.load(name)
        for way, found in rows.items():
            print(f"{name:19}{way:9}", end="", flush=True)
            found.append(measure(model, x, way, options.rounds))
    for way, found in rows.items():
        gains, errors = zip(*found, strict=True)
        harness.target(f"{way}, on average", geometric_mean(gains), at_least=1.9, unit="x")
        harness.target(f"{way}, the worst", min(gains), at_least=1.1, unit="x")
        harness.target(f"{way}, error over the plain call's", max(errors), at_most=1, unit="x")
