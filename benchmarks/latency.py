"""einsum's targets beside the workload: tiny calls, decoding, planning, and two big gains."""

import statistics
import sys

import opt_einsum.testing
import torch

import autolayout
from benchmarks.harness import empty_cache, exit_code, interleaved, once, target


def gain(equation, *operands):
    seconds = interleaved(
        {
            "torch": lambda: torch.einsum(equation, *operands),
            "autolayout": lambda: autolayout.einsum(equation, *operands),
        }
    )
    return seconds["torch"] / seconds["autolayout"]


def decoding(equation, first_shape):
    """A new length's first call less its second is the time that it took to bind."""
    cache = torch.randn(1, 8, 2000, 64)
    before, binds, compiled = autolayout.stats().tuned, [], 0
    for length in range(1, 2001):
        operands = (torch.randn(first_shape(length)), cache[:, :, :length])
        earlier = autolayout.stats()
        first, second = (once(lambda x=operands: autolayout.einsum(equation, *x)) for _ in "12")
        if (later := autolayout.stats()).tuned == earlier.tuned:
            binds.append(first - second)
            compiled += later.compiling_seconds > earlier.compiling_seconds
    target(f"decoding {equation}: tunings", autolayout.stats().tuned - before, at_most=13)
    target("  median bind", 1e3 * statistics.median(binds), at_most=0.1, unit=" ms")
    target("  binds that compiled a kernel", compiled, at_most=0)


def planning():
    equation, shapes = opt_einsum.testing.rand_equation(50, 2, n_out=2, d_max=4, seed=0)
    operands = [torch.empty(shape, device="meta") for shape in shapes]
    seconds = once(lambda: autolayout.explain(equation, *operands))
    target("planning 50 operands", seconds, at_most=1, unit=" s")


def main():
    small = torch.randn(3, 8, 8)
    with empty_cache():
        target("8x8 ij,jk->ik", gain("ij,jk->ik", *small[:2]), at_least=1.5, unit="x")
        target("8x8 ij,jk,kl->il", gain("ij,jk,kl->il", *small), at_least=5, unit="x")
        decoding("bhd,bhsd->bhs", lambda length: (1, 8, 64))
        decoding("bhs,bhsd->bhd", lambda length: (1, 8, length))
        planning()
        rank4 = [torch.randn(shape, dtype=torch.float64) for shape in ([72] * 2, [72] * 4)]
        target("jk,ijkl->il", gain("jk,ijkl->il", *rank4), at_least=5, unit="x")
        big = (500, 100, 3, 1024)
        shapes = [big[1:], big[:3], big, big, (500, 1024, 9, 9)]
        equation = "jrl,ijr,ijrk,ijrl,ikmn->imn"
        target(equation, gain(equation, *map(torch.randn, shapes)), at_least=3, unit="x")
    return exit_code()


if __name__ == "__main__":
    sys.exit(main())
