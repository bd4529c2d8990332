"""Tunes a ResNet-18 and three calls, then shows that a second process tunes nothing."""

import subprocess
import sys
import tempfile

import torch
from torch import nn

import autolayout


@autolayout.dispatch
def similarity(x, y):
    return (x[:, :, None] - y[:, None, :]).abs().lt(1).sum(0)


def convolution(before, after, kernel, stride=1):
    layer = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.first, self.second = (
            convolution(before, after, 3, stride),
            convolution(after, after, 3),
        )
        self.skip = nn.Identity() if stride == 1 else convolution(before, after, 1, stride)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


def resnet18(width):
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 1000)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).eval()


def calls(n):
    rand = torch.randn
    yield autolayout.dispatch(resnet18(n)), (rand(4, 3, 224, 224),)
    yield "jk,ijkl->il", (rand(n, n), rand(n, n, n, n))
    shapes = [(n, 3, 256), (100, n, 3), (100, n, 3, 256), (100, n, 3, 256), (100, 256, 9, 9)]
    yield "jrl,ijr,ijrk,ijrl,ikmn->imn", [rand(shape) for shape in shapes]
    yield similarity, (rand(256, 8 * n), rand(256, 8 * n))


@torch.no_grad()
def run(cache_dir, small, show_candidates):
    autolayout.configure(cache_dir=cache_dir, effort="quick" if small else "normal")
    for target, arguments in calls(8 if small else 64):
        report = autolayout.explain(target, *arguments)
        print(f"{report}\n" if show_candidates else str(report).splitlines()[0], flush=True)
    stats = autolayout.stats()
    print(f"tuned {stats.tuned}, loaded {stats.loaded}, {stats.tuning_seconds:.1f} s of tuning")


if __name__ == "__main__":
    small = "--small" in sys.argv
    if "--warm" in sys.argv:
        run(sys.argv[-1], small, show_candidates=False)
    else:
        with tempfile.TemporaryDirectory() as folder:
            print("First process, with an empty cache\n", flush=True)
            run(folder, small, show_candidates=True)
            print("\nSecond process, with the same cache\n", flush=True)
            subprocess.run([sys.executable, *sys.argv, "--warm", folder], check=True)
