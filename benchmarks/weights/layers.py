"""Single layers in 16 bits."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.kernels.checksum import ChecksumKernel, Checksums
from benchmarks import harness

_HALVES = torch.bfloat16, torch.float16


def rows(options):
    """One row times 250 MiB of weights, beside the fastest of three ways to read those."""
    toolchain.load([ChecksumKernel()])
    products = {"Linear": ((32000, 4096), F.linear), "Conv1D": ((4096, 32000), torch.mm)}
    for dtype in _HALVES:
        for name, (shape, product) in products.items():
            weight, x = nn.Parameter(torch.randn(shape).to(dtype)), torch.randn(1, 4096).to(dtype)
            fast, words = autolayout.dispatch(product), weight.detach().view(torch.float32)
            reads = [
                words.sum,
                words.view(torch.int32).max,
                Checksums([(words.data_ptr(), words.nbytes)]),
            ]
            calls = {"ours": functools.partial(fast, x, weight), **dict(enumerate(reads))}
            calls["ours"]()
            times = harness.interleaved(calls)
            reading = min(times[at] for at in range(len(reads)))
            label = f"{name} in {dtype}, of {weight.nbytes / reading / 1e9:.0f} GB/s"
            harness.target(label, 100 * reading / times["ours"], at_least=80, unit="%")


def _through_float32(model, x):
    for layer in model:
        if isinstance(layer, nn.Conv2d):
            wide = x.float(), layer.weight.float(), layer.bias.float()
            x = F.conv2d(*wide, padding=layer.padding).to(x.dtype)
        else:
            x = layer(x)
    return x


def convolutions(options):
    """Beside casting each convolution by hand, which is the usual advice for a slow CPU."""
    for dtype in _HALVES:
        model = nn.Sequential(nn.Conv2d(24, 48, 3, padding=1), nn.ReLU(), nn.Conv2d(48, 24, 1))
        model, x = model.to(dtype).eval(), torch.randn(1, 24, 64, 80, dtype=dtype)
        ways = model, functools.partial(_through_float32, model), autolayout.dispatch(model)
        calls = {at: functools.partial(way, x) for at, way in enumerate(ways)}
        plain, by_hand, ours = harness.interleaved(calls).values()
        name = f"{dtype}, over the better of the plain call and casting by hand"
        harness.target(name, min(plain, by_hand) / ours, at_least=0.7, unit="x")
