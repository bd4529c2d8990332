"""`dispatch` against the plain call, over torch's operators and modules, each strategy forced.

It exits with 1 if anything differs. With `--results`, a stopped run goes on where it was.
"""

import argparse
import json
import random
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch

from autolayout.engine.tuning.race import Race
from autolayout.functions.strategies import inductor as inductor_strategy
from tests.sweep.cases import entries
from tests.sweep.checking import Tally, check, check_operators


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tests.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="operators and modules, such as fft.ifft nn.GRU")
    parser.add_argument("--slice", type=int, metavar="N", help="add N names, drawn by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=2, help="inputs for each name")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--inductor", action="store_true", help="compile with Inductor")
    parser.add_argument("--operators", action="store_true", help="only operators' candidates")
    parser.add_argument("--results", type=Path, help="a file to record in, and to resume from")
    return parser.parse_args()


def make_tuning_cheap(inductor: bool) -> None:
    """Which candidate is faster does not matter here."""
    torch.set_num_threads(1)
    run = Race.run
    Race.run = lambda self, seconds=1e9, rounds=1: run(self, seconds, 1)
    if not inductor:
        inductor_strategy.backend = lambda graph, inputs: graph


def record(path: Path | None, tally: Tally) -> None:
    if path is not None:
        with path.open("a") as file:
            print(json.dumps(vars(tally)), file=file)


def recorded(path: Path | None) -> dict[str, Tally]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {tally.name: tally for tally in (Tally(**json.loads(line)) for line in lines)}


def report(tallies: list[Tally], seconds: float) -> None:
    for tally in tallies:
        if tally.differences:
            print(f"{tally.name} ({len(tally.differences)}): {tally.differences[0]}")
    ran = [tally for tally in tallies if tally.calls or tally.differences]
    winners = sum((Counter(tally.winners) for tally in ran), Counter())
    excused = [tally.name for tally in ran if tally.torchs_own]
    print(f"{len(ran)} operators and modules, {sum(t.calls for t in ran)} calls, {seconds:.0f} s")
    print("winners:", ", ".join(f"{name} {count}" for name, count in sorted(winners.items())))
    print(f"{len(excused)} differ as torch itself does: {' '.join(excused)}")
    print(f"{sum(bool(tally.differences) for tally in ran)} differ otherwise")


def main() -> int:
    options, start = parse(), time.monotonic()
    warnings.simplefilter("ignore")
    make_tuning_cheap(options.inductor)
    table = entries(getattr(torch, options.dtype), options.samples)
    if unknown := set(options.names) - table.keys():
        sys.exit(f"unknown names: {', '.join(sorted(unknown))}")
    drawn = random.Random(options.seed).sample(sorted(table), options.slice or 0)
    names = list(dict.fromkeys([*options.names, *drawn])) or list(table)
    tallies = recorded(options.results)
    for name in names:
        if name in tallies:
            continue
        # If the process dies, this line stays, and the next run goes on after it.
        record(options.results, Tally(name, differences=["the process ended during it"]))
        tally = tallies[name] = Tally(name)
        torch.manual_seed(options.seed)
        torch.compiler.reset()
        for case in table[name]():
            if not options.operators:
                check(case.function, case.call, tally)
            check_operators(case.function, case.call, tally)
        record(options.results, tally)
    report([tallies[name] for name in names], time.monotonic() - start)
    return int(any(tallies[name].differences for name in names))


if __name__ == "__main__":
    sys.exit(main())
