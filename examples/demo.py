"""Serves a text encoder on requests of varying size, steps a wave and contracts two tensors.

A first process tunes them. A second finds their plans, graphs and kernels on disk.
"""

import random
import subprocess
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn

import autolayout


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x):
        q, k, v = self.heads(x).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.norms[0](x + self.merge(attended))
        return self.norms[1](x + self.mlp(x))


def wave(u, previous, dt):
    around = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u
    return 2 * u - previous + dt**2 * around


def workloads(n, sizes):
    """Each has a title, the plain function, autolayout's, and the arguments of some calls."""
    layers = [Block(6 * n) for _ in range(n // 16)]
    model = nn.Sequential(nn.Embedding(1000, 6 * n), *layers).eval()
    shapes = [(sizes.choice((1, 1, 2, 4)), sizes.randint(5, 100)) for _ in range(2 * n)]
    requests = [(torch.randint(1000, shape),) for shape in shapes]
    yield f"{len(set(shapes))} shapes of request", model, autolayout.dispatch(model), requests

    fields = torch.rand(2, 16 * n, 16 * n, dtype=torch.float64).unbind()
    steps = [(*fields, sizes.random() / 2) for _ in range(n)]
    yield "a wave, with a new dt each step", wave, autolayout.dispatch(wave), steps

    operands = "jk,ijkl->il", torch.rand(n, n), torch.rand(n, n, n, n)
    yield 'einsum("jk,ijkl->il")', torch.einsum, autolayout.einsum, [operands] * 20


def seconds(function, calls):
    start = time.perf_counter()
    for arguments in calls:
        function(*arguments)
    return time.perf_counter() - start


@torch.no_grad()
def run(folder, is_small, seed):
    autolayout.configure(cache_dir=folder, kernels=f"{folder}/kernels")
    autolayout.configure(effort="quick" if is_small else "normal")
    torch.manual_seed(0)
    for title, plain, fast, calls in workloads(16 if is_small else 64, random.Random(seed)):
        first = seconds(fast, calls)
        ours, theirs = seconds(fast, calls), seconds(plain, calls)
        torch.testing.assert_close(fast(*calls[-1]), plain(*calls[-1]), rtol=1e-4, atol=1e-4)
        print(
            f"  {title:32} first pass {first:5.2f} s, then {ours:5.2f} s; "
            f"plain PyTorch {theirs:5.2f} s: {theirs / ours:4.1f}x",
            flush=True,
        )
    stats = autolayout.stats()
    print(f"  {stats.loaded} plans loaded, {stats.compiling_seconds:.1f} s of compiling")


if __name__ == "__main__":
    is_small = "--small" in sys.argv
    if "--warm" in sys.argv:
        run(sys.argv[-1], is_small, seed=1)
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(
                "First process, with an empty cache. It tunes for about half a minute.", flush=True
            )
            run(folder, is_small, seed=0)
            print("Second process, with the same cache and other requests.", flush=True)
            subprocess.run([sys.executable, *sys.argv, "--warm", folder], check=True)
