"""`autolayout.einsum` on public tensor networks, beside cotengra with a good path."""

import sys
from statistics import geometric_mean

import cotengra
import torch

import autolayout
from autolayout.cli.workload.running import make_operands
from autolayout.units import format_seconds
from benchmarks import harness
from benchmarks.einsum import arguments, chosen_cases

_TRIALS = 256


def prepared(equation, operands):
    """The better of two searches of 256 greedy trials: one of them suits hyperedges badly."""
    shapes = [tuple(x.shape) for x in operands]
    searches = (
        cotengra.RandomGreedyOptimizer(_TRIALS, seed=0, parallel=False),
        cotengra.HyperOptimizer(["greedy"], max_repeats=_TRIALS, parallel=False, optlib="random"),
    )
    trees = [cotengra.einsum_tree(equation, *shapes, optimize=search) for search in searches]
    best = min(trees, key=lambda tree: tree.combo_cost())
    expression = cotengra.einsum_expression(equation, *shapes, optimize=best.get_path())
    return lambda: expression(*operands)


def measure(case, options):
    # Near 1 and of one sign, so that hundreds of factors neither overflow nor cancel.
    operands = [x.abs() / x.shape[-1] ** 0.8 for x in make_operands(case)]
    calls = {"autolayout": lambda: autolayout.einsum(case.equation, *operands)}
    first = harness.once(calls["autolayout"])
    if options.verbose:
        print(autolayout.explain(case.equation, *operands))
    calls["cotengra"] = prepared(case.equation, operands)
    ours, theirs = harness.interleaved(calls, options.seconds, warm=True).values()
    found, expected = (call() for call in calls.values())
    assert (found - expected).abs().max() < 1e3 * torch.finfo(found.dtype).eps * expected.max()
    times = "".join(f"{format_seconds(seconds):>10}" for seconds in (ours, theirs, first))
    print(f"{case.name:40}{times}{theirs / ours:8.2f}x", flush=True)
    return theirs / ours, first / (20 * theirs + 5)


def main():
    parser = arguments(__doc__)
    parser.set_defaults(cases=harness.CASES.with_name("networks.json"), seconds=2.0)
    parser.add_argument("--verbose", action="store_true", help="print each report")
    options = parser.parse_args()
    print(f"{'case':40}{'ours':>10}{'cotengra':>10}{'first':>10}")
    with harness.empty_cache():
        gains, firsts = zip(*[measure(x, options) for x in chosen_cases(options)], strict=True)
    harness.target("over cotengra", geometric_mean(gains), at_least=3, unit="x")
    harness.target("the worst", min(gains), at_least=1, unit="x")
    harness.target("slowest first call, of its limit", max(firsts), at_most=1)
    return harness.exit_code()


if __name__ == "__main__":
    sys.exit(main())
