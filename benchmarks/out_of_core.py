"""The four-index transform of a tensor in a file, beside a hand-written one."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import autolayout
from benchmarks import harness

EQUATION = "pqrs,pi,qa,rj,sb->iajb"


def by_hand(integrals, c, out, folder, block=4):
    """Two half transforms through a scratch file, as quantum chemistry codes do it."""
    n, m = c.shape
    half = np.memmap(folder / "half", np.float64, "w+", shape=(n, n, m, m))
    for p in range(0, n, block):
        half[p : p + block] = (c.T @ (torch.from_numpy(integrals[p : p + block]) @ c)).numpy()
    for j in range(0, m, block):
        part = torch.from_numpy(np.ascontiguousarray(half[:, :, j : j + block]))
        part = (c.T @ part.view(n, -1)).view(m, n, -1)
        out[:, :, j : j + block] = (c.T @ part).view(m, m, -1, m).numpy()
    (folder / "half").unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=120)
    parser.add_argument("--limit", default="256MiB")
    options = parser.parse_args()
    n, m = options.size, options.size * 5 // 6
    c = torch.randn(n, m, dtype=torch.float64)
    with tempfile.TemporaryDirectory() as name, harness.empty_cache():
        folder = Path(name)
        integrals, ours, theirs = (
            np.memmap(folder / x, np.float64, "w+", shape=(size,) * 4)
            for x, size in (("integrals", n), ("ours", m), ("theirs", m))
        )
        for row in integrals:
            torch.from_numpy(row).normal_()
        arguments = EQUATION, integrals, c, c, c, c
        calls = {
            "ours": lambda: autolayout.einsum(*arguments, out=ours, memory_limit=options.limit),
            "by hand": lambda: by_hand(integrals, c, theirs, folder),
        }
        rounds = [{name: harness.once(call) for name, call in calls.items()} for _ in range(3)]
        print(*(f"{x['ours']:.1f} s, by hand {x['by hand']:.1f} s" for x in rounds), sep="\n")
        assert np.allclose(ours[::9], theirs[::9], rtol=0, atol=1e-12 * n**2)
    ours, theirs = (min(each[name] for each in rounds[1:]) for name in calls)
    harness.target("time over the hand-written one's", ours / theirs, at_most=1.2, unit="x")
    return harness.exit_code()


if __name__ == "__main__":
    sys.exit(main())
