"""The best gain of each strategy of each operator over the best other candidate.

All candidates of a call are timed side by side. Those that need no compiler are then timed again,
since without one the checksum of a kept weight and the plans of nested operators are slower.
A star marks a strategy whose best gain is within the race's margin on both kinds of machine.
"""

import contextlib
import functools
import itertools
import sys
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch

from autolayout import settings
from autolayout.engine.tuning.peaks import result_bytes
from autolayout.engine.tuning.race import MARGIN
from autolayout.errors import UnsuitedError
from autolayout.hardware.allocation import trim_heap
from autolayout.operators import entry
from autolayout.operators.call import OperatorCall
from autolayout.operators.interception import covered
from autolayout.operators.search.inputs import orders_of
from autolayout.operators.table import TABLE
from autolayout.support.observing import observed
from autolayout.targets.weights import Policy, is_steady
from autolayout.torch_api import libraries
from autolayout.torch_api.cover import cover_of, pausing
from benchmarks.ablation.setups import SETUPS, is_chosen, with_compiler
from benchmarks.cases.operators import CASES
from benchmarks.harness import empty_cache, interleaved

PLAIN = "plain"
COVER = cover_of(is_inner=True)

# Rows list these strategies, but no call on the CPU is offered them.
NEVER_PROPOSED = {
    ("convolution", "mkl"),
    *((x, "relayout") for x in ("mm", "bmm", "addmm", "_addmm_activation")),
    *itertools.product(
        ("mm", "addmm", "_addmm_activation"), ("winograd", "depthwise", "long_filter")
    ),
}

# As in the race, a large weight comes from memory, and a large result gets fresh pages.
_SWEEP_BYTES, _FRESH_FROM_BYTES = 48 << 20, 8 << 20


class Gain(NamedTuple):
    over_rival: float
    over_plain: float
    rival: str
    case: str


@torch.no_grad()
def calls_of(row, work):
    """The long calls of one row of the table that `work()` makes, if they have candidates."""
    found, current = [], settings.current()

    def observe(_, call, tensors, binding):
        if call.operator.name == row:
            weights = [call.args[at] for at in call.operator.weight_positions]
            steady = [is_steady(x, Policy.of(current, None)) for x in weights]
            with contextlib.suppress(UnsuitedError):
                arguments = call.operator, call.args, call.kwargs, steady, COVER, current
                found.append(pausing(OperatorCall, *arguments))
        return call.plain()

    observed(entry.observers, observe, covered(work, COVER.noting))
    return found


def proposed(call):
    site = call.site
    return [strategy for strategy in site.operator.strategies if list(strategy.propose(site))]


def uncovered():
    """The rows and strategies that no case is offered, of those that this machine can run."""
    lacking = {"mkl": not libraries.has_mkl(), "onednn": not libraries.has_onednn()}
    missing = set()
    for row, operator in TABLE.items():
        names = {x.name for x in operator.strategies if not lacking.get(x.name)}
        names -= {name for each, name in NEVER_PROPOSED if each == row}
        for work in CASES.get(row, {}).values():
            if names:
                names -= {x.name for call in calls_of(row, work) for x in proposed(call)}
        missing |= {(row, name) for name in names}
    return sorted(missing)


def choices_of(call, orders):
    """Each choice with the name of its variant. A search may offer none, if the plain call wins."""
    for strategy in proposed(call):
        recipes = strategy.propose(call.site)
        if strategy.search:
            recipes = strategy.search(call.site, call.tensors, "normal")
        for recipe in recipes:
            size = f" {recipe.size}" * bool(recipe.compiled and recipe.size)
            variant = strategy.name + size + ", compiled" * recipe.compiled
            yield variant, replace(recipe, results=orders).choice(strategy.name)


def cooling(call, result):
    site = call.site
    steady = sum(site[name].nbytes for name in site.steady)
    if 2 * steady > sum(x.nbytes for x in site.tensors.values()):
        return torch.zeros(_SWEEP_BYTES // 4).sum
    return trim_heap if result_bytes(result) >= _FRESH_FROM_BYTES else None


def times_of(call, seconds):
    """By setup, the time of each variant. One with several candidates has that of its best."""
    plain = functools.partial(call.site.caller(), *call.tensors)
    result, found = plain(), {}
    choices, cool = list(choices_of(call, orders_of(result))), cooling(call, result)
    del result
    for name, setup in SETUPS.items():
        runs = {(PLAIN, 0): plain}
        with setup():
            for at, (variant, choice) in enumerate(choices):
                is_usable = setup is with_compiler or not call.compiles(choice)
                if is_usable and (made := call.bind(choice)):
                    runs[variant, at] = functools.partial(made.run, *call.tensors)
            times = interleaved(runs, seconds, cool=cool)
        found[name] = {x: times[x, at] for x, at in sorted(times, key=times.get, reverse=True)}
    return found


def gains_of(times, case):
    """The gain of each variant over the fastest of the others."""
    for variant in times.keys() - {PLAIN}:
        rival = min(times.keys() - {variant}, key=times.get)
        own = times[variant]
        yield variant, Gain(times[rival] / own, times[PLAIN] / own, rival, case)


def report(row, gains):
    """A line for each variant, with its best case in each setup."""
    name = row.removeprefix("_scaled_dot_product_")
    for variant in sorted(gains):
        best = [max(found) for found in gains[variant].values()]
        cells = [
            f"{x.over_rival:6.2f}x {x.over_plain:6.2f}x  {x.rival:22.22} {x.case:24.24}"
            for x in best
        ]
        mark = "*" if max(best).over_rival < MARGIN else ""
        print(f"{name:33}{mark:2}{variant:22}{' '.join(cells)}".rstrip(), flush=True)
    for strategy in TABLE[row].strategies:
        if not any(variant.startswith(strategy.name) for variant in gains):
            is_never = (row, strategy.name) in NEVER_PROPOSED
            why = "it is never proposed on the CPU" if is_never else "it had no candidate"
            print(f"{name:33}* {strategy.name:24}{why}")


@torch.no_grad()
def main(options):
    if missing := uncovered():
        sys.exit(f"benchmarks/cases/operators.py has no case for {missing}")
    if not (rows := [row for row in TABLE if is_chosen(options, row)]):
        return
    print(f"\n{'':60}{''.join(f'{name:65}' for name in SETUPS)}".rstrip())
    heads = f"{'gain':>7} {'plain':>7}  {'best other':22} {'best case':25}"
    print(f"{'operator':35}{'strategy':22}{heads * len(SETUPS)}".rstrip())
    with empty_cache():
        for row in rows:
            gains = defaultdict(lambda: defaultdict(list))
            for case, work in CASES[row].items():
                for call in calls_of(row, work):
                    # Only the operators that a candidate nests are tuned, as in a real call.
                    timing = covered(functools.partial(pausing, times_of), COVER)
                    for setup, times in timing(call, options.seconds / 3).items():
                        if options.verbose:
                            print(f"  {case}, {setup}:", {x: f"{t:.2e}" for x, t in times.items()})
                        for variant, gain in gains_of(times, case):
                            gains[variant][setup].append(gain)
            report(row, gains)
