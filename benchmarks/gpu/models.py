"""`dispatch(model)` with default options beside the plain model, in float32 on the GPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean

import torch

import autolayout
from autolayout.units import format_seconds
from benchmarks import harness
from benchmarks.cases import models
from benchmarks.cases.models import images, tokens
from benchmarks.gpu.bench import require_close

_TF32_TOLERANCE = 0.02  # Convolutions round their inputs to 11 bits by default, layer by layer.


@dataclass(frozen=True)
class Case:
    model: Callable
    argument: Callable
    training: bool = False


# Those that may be compiled, which takes long, come last.
CASES = {
    "minilm_query": Case(models.minilm, lambda: tokens(1, 24)),
    "minilm_batch": Case(models.minilm, lambda: tokens(64, 128)),
    "distilbert_batch": Case(models.distilbert, lambda: tokens(32, 128)),
    "unet_training": Case(models.UNet, lambda: images(16, 192), training=True),
    "resnet50_training": Case(models.resnet50, lambda: images(32), training=True),
    "unet": Case(models.UNet, lambda: images(16, 192)),
    "vit_base": Case(models.vit_base, lambda: images(16)),
    "resnet50_batch": Case(models.resnet50, lambda: images(64)),
    "mobilenet_v2": Case(models.mobilenet_v2, lambda: images(64)),
}
SMALL_CASES = {"softmax": Case(lambda: torch.nn.Softmax(1), lambda: images(2, 8))}


def measure(bench, case):
    torch.manual_seed(0)
    model = case.model().to(bench.device).train(case.training)
    x, fast = case.argument().to(bench.device), autolayout.dispatch(model)

    def step(module):
        result = module(x)
        result = result if isinstance(result, torch.Tensor) else result[0]
        if case.training:
            model.zero_grad()
            result.square().mean().backward()
        return result.detach()

    calls = {"autolayout": lambda: step(fast), "plain": lambda: step(model)}
    with torch.set_grad_enabled(case.training):
        expected = step(model)
        first = harness.once(calls["autolayout"], bench.wait)
        require_close(step(fast), expected, _TF32_TOLERANCE)
        report = autolayout.explain(fast, x)
        seconds = bench.seconds(calls, 1.0)
    gain = seconds["plain"] / seconds["autolayout"]
    return {
        "seconds": seconds,
        "gain": gain,
        "first_call": first,
        "reason": report.reason,
        "candidates": report.rows(),
        "line": f"{format_seconds(seconds['plain']):>8} {gain:6.2f}x {first:5.1f} s "
        f"{report.winner}",
    }


def run(bench):
    print(f"{'case':40} {'plain':>8} {'gain':>7} first call, winner")
    rows = bench.measure(SMALL_CASES if bench.small else CASES, functools.partial(measure, bench))
    if not rows:
        return []
    gains = [row["gain"] for row in rows]
    print(f"geometric mean of {len(gains)} models: {geometric_mean(gains):.2f}x")
    return [harness.target("worst model", min(gains), at_least=0.97, unit="x")]
