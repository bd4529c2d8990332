"""The calls that this folder's plans were made for, and the candidates that were made to win.

A plan's key holds a function's module, name and bytecode. So never edit, rename or reformat this
file; import it as `model_calls`.
"""

# fmt: off
from pathlib import Path

import torch
from torch import nn, randn
from torch.nn import functional

import autolayout

HERE = Path(__file__).parent


class Call:
    def __init__(self, function, *args, favoured, **options):
        self.function, self.args, self.favoured = function, args, favoured
        self.fast = autolayout.dispatch(function, **options)


class Saved(Call):
    def __init__(self, name):
        self.function, self.args, self.favoured = Cnn().eval(), (images(),), CNN_METHODS
        self.fast = torch.load(HERE / name, weights_only=False)
        self.function.load_state_dict(self.fast.state_dict())


def operators(function, *args, favoured):
    return Call(function, *args, favoured=["operators", *favoured], strategies=["operators"])


def graph(function, *args, favoured):
    return Call(function.eval(), *args, favoured=["graph", *favoured], strategies=["graph"])


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.stem_norm = nn.Conv2d(3, 32, 5, 2, 2, bias=False), batch_norm(32)
        self.first, self.first_norm = nn.Conv2d(32, 32, 3, padding=1, bias=False), batch_norm(32)
        self.second, self.second_norm = nn.Conv2d(32, 32, 3, padding=1), batch_norm(32)
        self.spread = nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False)
        self.spread_norm = batch_norm(32)
        self.mix, self.head = nn.Conv2d(32, 48, 1, bias=False), nn.Linear(48, 10)

    def forward(self, x):
        x = functional.max_pool2d(self.stem_norm(self.stem(x)).relu(), 3, 2, 1)
        y = self.first_norm(self.first(x)).relu()
        x = (self.second_norm(self.second(y)) + x).relu()
        x = self.mix(functional.relu6(self.spread_norm(self.spread(x))))
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(64, 64) for _ in range(4))
        self.before, self.between = nn.LayerNorm(64), nn.LayerNorm(64)
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64, bias=False)

    def forward(self, x):
        batch, length, width = x.shape
        y = self.before(x)
        heads = [
            layer(y).view(batch, length, 4, 16).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        ]
        y = functional.scaled_dot_product_attention(*heads).transpose(1, 2)
        x = x + self.out(y.reshape(batch, length, width))
        return x + self.down(functional.gelu(self.up(self.between(x))))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.ConvTranspose2d(32, 16, 2, 2), batch_norm(16)
        self.last, self.groups = nn.Conv2d(48, 16, 3, padding=1), nn.GroupNorm(4, 16)

    def forward(self, x):
        wide = functional.interpolate(x, scale_factor=2, mode="bilinear")
        y = torch.cat([functional.silu(self.norm(self.up(x))), wide], 1)
        return self.groups(self.last(y))


def images():
    return randn(2, 3, 64, 64)


def maps(side=24):
    return randn(2, 32, side, side)


def convolution(channels, **options):
    return nn.Conv2d(32, channels, 3, padding=1, bias=False, **options)


def convolved(x, weight):
    return functional.conv2d(x, weight, padding=1)


def pooled(x):
    return functional.max_pool3d(x, 2, return_indices=True)


def averaged(x):
    return functional.avg_pool2d(x, 3)


def ordered(x):
    return x.sort(dim=0, stable=True)


def largest(x):
    return x.argmax(0)


def running_sum(x):
    return x.cumsum(0)


def batched(x, y):
    return torch.bmm(x, y)


def near_zero(x):
    return torch.erf(x), torch.expm1(x * 2)


CNN_METHODS = ["graph", "winograd(4)", "depthwise", "packed"]
SAVED = "cnn.pt"

CALLS = {
    "packed convolution": lambda: operators(convolution(40), maps(), favoured=["packed"]),
    "packed product": lambda: operators(nn.Linear(96, 200), randn(130, 96), favoured=["packed"]),
    "packed transposed": lambda: operators(
        nn.ConvTranspose2d(32, 24, 3, 2), maps(12), favoured=["packed"]
    ),
    "winograd 2": lambda: operators(convolution(48), maps(), favoured=["winograd(2)"]),
    "winograd 4": lambda: operators(convolution(64), maps(), favoured=["winograd(4)"]),
    "depthwise": lambda: operators(convolution(32, groups=32), maps(48), favoured=["depthwise"]),
    "onednn convolution": lambda: operators(convolution(24), maps(), favoured=["onednn"]),
    "onednn product": lambda: operators(nn.Linear(96, 208), randn(130, 96), favoured=["onednn"]),
    "mkl": lambda: operators(nn.Linear(96, 216, bias=False), randn(130, 96), favoured=["mkl"]),
    "backward": lambda: operators(
        convolved,
        maps().requires_grad_(),
        (randn(56, 32, 3, 3) / 16).requires_grad_(),
        favoured=["apart", "winograd", "packed"],
    ),
    "relayout": lambda: operators(averaged, maps(), favoured=["relayout(0,2,3,1; compiled)"]),
    "relayout with indices": lambda: operators(
        pooled, randn(2, 20, 8, 12, 12), favoured=["relayout(0,2,3,4,1)"]
    ),
    "moved_axis": lambda: operators(ordered, randn(200, 300), favoured=["moved_axis(last)"]),
    "across": lambda: operators(largest, randn(200, 300), favoured=["across"]),
    "across, a scan": lambda: operators(running_sum, randn(200, 300), favoured=["across"]),
    "einsum": lambda: operators(
        batched, randn(9000, 4, 4), randn(9000, 4, 4), favoured=["einsum(compiled)", "compiled"]
    ),
    "cnn": lambda: graph(Cnn(), images(), favoured=CNN_METHODS),
    "saved cnn": lambda: Saved(SAVED),
    "transformer": lambda: graph(Transformer(), randn(2, 72, 64), favoured=["packed"]),
    "decoder": lambda: graph(Decoder(), maps(12), favoured=["winograd(2)", "onednn"]),
    "compiled": lambda: Call(
        near_zero, randn(40, 30), favoured=["compiled"], strategies=["compiled"]
    ),
}
