"""What the geometric mean of the workload loses without each lowering.

A case is tuned again without a lowering only if its plan uses it, and the two plans are timed
side by side. `gemm`, `multiply` and `reduce` stay for the steps that nothing else can make.
"""

import dataclasses
import functools
from statistics import geometric_mean
from unittest import mock

from autolayout.cli.workload.running import make_operands
from autolayout.contraction.arguments import Options
from autolayout.contraction.lowerings.lower import try_variant
from autolayout.contraction.prepare import Unplanned, prepare
from autolayout.layers.steps.builder import Step
from autolayout.targets.lookup import HOST
from benchmarks.einsum import chosen_cases
from benchmarks.harness import empty_cache, interleaved

LOWERINGS = HOST.lowerings[Step]


def without(name):
    lowering = LOWERINGS[name]

    def variants(builder, step):
        others = [x for x in LOWERINGS.values() if x.emit is not lowering.emit and not x.compiled]
        needed = not lowering.compiled and not any(
            try_variant(builder, step, variant)
            for other in others
            for variant in other.variants(builder, step)
        )
        return lowering.variants(builder, step) if needed else ()

    return mock.patch.dict(LOWERINGS, {name: dataclasses.replace(lowering, variants=variants)})


def tuned(case, operands, effort):
    with empty_cache(effort=effort):
        found = prepare(case.equation, operands, Options())
    if isinstance(found, Unplanned):
        return functools.partial(found.run, operands), set()
    lowerings = {step.lowering for step in found.bound.recipe.steps}
    return functools.partial(found.bound.entry(), operands), lowerings


def main(options):
    if not (cases := chosen_cases(options)):
        return
    losses = {name: [] for name in LOWERINGS}
    for case in cases:
        operands = make_operands(case)
        run, used = tuned(case, operands, options.effort)
        calls = {"all": run}
        for name in used:
            with without(name):
                calls[name], _ = tuned(case, operands, options.effort)
        seconds = interleaved(calls, options.seconds / 2)
        for name in used:
            losses[name].append(seconds[name] / seconds["all"])
    print(f"{'lowering':10} {'plans':>5} {'worst case':>11} {'geometric mean':>15}")
    for name, ratios in losses.items():
        mean = geometric_mean(ratios + [1.0] * (len(cases) - len(ratios)))
        print(f"{name:10} {len(ratios):5} {max(ratios, default=1):10.2f}x {mean:14.2f}x")
