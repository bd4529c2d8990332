"""Blocks of well-known models at their usual sizes, which between them meet every fusion.

`BLOCKS[name]()` gives a module and its input.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn, randn

BLOCKS = {}


class Block(nn.Module):
    """A function of its own parts and of one input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def block(make):
    BLOCKS[make.__name__] = make
    return make


def unit(channels, columns, taps, *after, **options):
    """A convolution, its BatchNorm and what follows. It keeps the size unless told otherwise."""
    layer = nn.Conv2d(channels, columns, taps, bias=False, **({"padding": taps // 2} | options))
    return nn.Sequential(layer, nn.BatchNorm2d(columns), *after)


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).flatten(2)


@block
def resnet():
    """The stem, a bottleneck and the head."""

    def forward(m, x):
        x = F.max_pool2d(m.stem(x), 3, 2, 1)
        x = (m.branch(x) + m.shortcut(x)).relu()
        return F.adaptive_avg_pool2d(x, 1)

    branch = nn.Sequential(unit(64, 64, 1, nn.ReLU()), unit(64, 64, 3, nn.ReLU()), unit(64, 256, 1))
    stem = unit(3, 64, 7, nn.ReLU(), stride=2)
    return Block(forward, stem=stem, branch=branch, shortcut=unit(64, 256, 1)), randn(
        2, 3, 224, 224
    )


@block
def mobilenet():
    """The first blocks of version 2, padded as TensorFlow pads."""
    layers = [
        *(nn.ZeroPad2d((0, 1, 0, 1)), unit(3, 32, 3, nn.ReLU6(), stride=2, padding=0)),
        *(nn.ZeroPad2d(1), unit(32, 32, 3, nn.ReLU6(), groups=32, padding=0)),
        *(unit(32, 16, 1), unit(16, 96, 1, nn.ReLU6()), nn.ZeroPad2d((0, 1, 0, 1))),
        *(unit(96, 96, 3, nn.ReLU6(), stride=2, groups=96, padding=0), unit(96, 24, 1)),
    ]
    return nn.Sequential(*layers), randn(8, 3, 224, 224)


@block
def efficientnet():
    """An inverted bottleneck that is gated by the mean of its image."""

    def forward(m, x):
        y = m.expand(x)
        return x + m.project(y * m.gate(y.mean((2, 3), keepdim=True)))

    expand = nn.Sequential(unit(40, 240, 1, nn.SiLU()), unit(240, 240, 5, nn.SiLU(), groups=240))
    gate = nn.Sequential(nn.Conv2d(240, 10, 1), nn.SiLU(), nn.Conv2d(10, 240, 1), nn.Sigmoid())
    return Block(forward, expand=expand, gate=gate, project=unit(240, 40, 1)), randn(8, 40, 28, 28)


@block
def densenet():
    def forward(m, x):
        x = m.stem(x)
        for layer in m.layers:
            x = torch.cat([x, layer(x)], 1)
        return F.avg_pool2d(m.transition(x), 2)

    def layer(channels):
        narrow = unit(channels, 128, 1, nn.ReLU(), nn.Conv2d(128, 32, 3, padding=1))
        return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), narrow)

    parts = {"stem": nn.Conv2d(3, 64, 4, 4), "layers": nn.ModuleList(map(layer, (64, 96)))}
    return Block(forward, transition=nn.Conv2d(128, 64, 1), **parts), randn(2, 3, 224, 224)


def _decoder(mode, activation):
    def forward(m, x):
        skip = m.first(x)
        low = m.low(F.max_pool2d(skip, 2))
        return m.last(torch.cat([skip, F.interpolate(low, scale_factor=2, mode=mode)], 1))

    parts = {"first": unit(3, 32, 3, activation), "low": unit(32, 64, 3, activation)}
    return Block(forward, last=unit(96, 16, 1, activation), **parts), randn(2, 3, 128, 128)


@block
def unet():
    return _decoder("bilinear", nn.ReLU())


@block
def yolo():
    """A neck that repeats pixels. Mish has no kernel, so torch computes it between the layers."""
    return _decoder("nearest", nn.Mish())


def _encoder(width, count, attend, activation, shape, **parts):
    def forward(m, x):
        mixed = attend(m, *(heads(each(x), count) for each in (m.q, m.k, m.v)))
        x = m.first_norm(x + m.out(joined(mixed)))
        return m.second_norm(x + m.down(activation(m.up(x))))

    parts |= {name: nn.Linear(width, width) for name in (*"qkv", "out")}
    parts |= {name: nn.LayerNorm(width) for name in ("first_norm", "second_norm")}
    parts |= {"up": nn.Linear(width, 4 * width), "down": nn.Linear(4 * width, width)}
    return Block(forward, **parts), randn(*shape, width)


def _fused_attention(m, q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


@block
def minilm():
    return _encoder(384, 12, _fused_attention, F.gelu, (8, 128))


@block
def minilm_query():
    return _encoder(384, 12, _fused_attention, F.gelu, (1, 16))


@block
def gpt():
    """Attention, its causal mask and GELU are all written out."""

    def attend(m, q, k, v):
        is_later = torch.ones(q.size(2), q.size(2), dtype=torch.bool).triu(1)
        scores = (q @ k.transpose(2, 3) / 8).masked_fill(is_later, -math.inf)
        return scores.softmax(-1) @ v

    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    return _encoder(384, 6, attend, gelu, (2, 256))


@block
def swin():
    """Attention in padded windows of 7 by 7, with a bias that is read from a table."""

    def attend(m, q, k, v):
        bias = m.table[m.index].view(49, 49, 3).permute(2, 0, 1).contiguous()
        return (q @ k.transpose(2, 3) / 32**0.5 + bias).softmax(-1) @ v

    def forward(m, x):
        x = F.pad(m.embed(x).permute(0, 2, 3, 1), (0, 0, 0, 2, 0, 2))
        return m.encoder(x.view(8, 7, 8, 7, 96).transpose(1, 2).reshape(64, 49, 96))

    encoder, _ = _encoder(96, 3, attend, F.gelu, (), table=nn.Parameter(randn(169, 3)))
    encoder.register_buffer("index", torch.randint(169, (49 * 49,)))
    return Block(forward, embed=nn.Conv2d(3, 96, 4, 4), encoder=encoder), randn(1, 3, 216, 216)


@block
def llama():
    """Rotary positions, a norm without a mean, and a gated feed-forward layer."""

    def rotated(x):
        angles = torch.outer(torch.arange(64.0), 1e4 ** (torch.arange(32.0) / -32))
        angles = torch.cat([angles, angles], -1)
        return x * angles.cos() + torch.cat([-x[..., 32:], x[..., :32]], -1) * angles.sin()

    def forward(m, x):
        y = m.norm(x)
        q, k, v = (heads(each(y), 8) for each in (m.q, m.k, m.v))
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        y = m.norm(x := x + m.out(joined(mixed)))
        return x + m.down(F.silu(m.gate(y)) * m.up(y))

    shapes = dict.fromkeys((*"qkv", "out"), (512, 512))
    shapes |= {"gate": (512, 1408), "up": (512, 1408), "down": (1408, 512)}
    layers = {name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
    return Block(forward, norm=nn.RMSNorm(512), **layers), randn(1, 64, 512)


@block
def decoder_step():
    """One token and two layers, whose heads share a cache. Norms and masks are written out."""

    def normed(m, x):
        return m.scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))

    def forward(m, x):
        is_seen, (k, v) = x[0, 0, :256] < 2, m.cache.unbind()
        for _ in range(2):
            q = heads(m.q(normed(m, x)), 8)
            q = q * m.cos + torch.cat([-q[..., 32:], q[..., :32]], -1) * m.sin
            pair = (each.repeat_interleave(4, 1) for each in (k, v))
            mixed = F.scaled_dot_product_attention(q, *pair, torch.where(is_seen, m.bias, -1e30))
            y = normed(m, x := x + m.out(joined(mixed)))
            x = x + m.down(F.silu(m.gate(y)) * m.up(y))
        return x

    parts = {name: nn.Linear(512, 512, bias=False) for name in ("q", "out", "gate", "up", "down")}
    parts |= {"cache": randn(2, 1, 2, 256, 64), "bias": randn(1, 8, 1, 256)}
    parts |= {"cos": randn(64), "sin": randn(64), "scale": nn.Parameter(torch.rand(512))}
    return Block(forward, **parts), randn(1, 1, 512)


@block
def diffusion():
    """A residual block of a denoising U-Net."""

    def half():
        return nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1)

    layers = nn.Conv2d(3, 64, 3, padding=1), *half(), *half(), nn.Conv2d(64, 3, 1)
    return nn.Sequential(*layers), randn(2, 3, 64, 64)


@block
def tagger():
    """Known tokens, each with its neighbour, and the probabilities of their tags."""

    def forward(m, ids):
        x = m.table(ids) * ((ids != 0) & (ids < 4990)).float()[..., None]
        return m.head(torch.cat([x, x.roll(1, 1)], 2)).softmax(-1)

    parts = {"table": nn.Embedding(5000, 64), "head": nn.Linear(128, 17)}
    return Block(forward, **parts), torch.randint(5000, (4, 40))


@block
def vocoder():
    """A residual block of HiFi-GAN, whose weights are normalised in each plain call."""

    def forward(m, x):
        return x + m.second(F.leaky_relu(m.first(F.leaky_relu(x, 0.1)), 0.1))

    def layer(dilation):
        convolution = nn.Conv1d(256, 256, 7, dilation=dilation, padding=3 * dilation)
        return nn.utils.parametrizations.weight_norm(convolution)

    return Block(forward, first=layer(3), second=layer(1)), randn(1, 256, 400)
