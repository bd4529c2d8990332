"""`autolayout.einsum` beside its peers, on every case of a workload."""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

import torch

import autolayout
from autolayout.cli.workload.case import read_workload
from autolayout.cli.workload.running import make_operands
from autolayout.engine.statistics import ledger
from autolayout.engine.tuning.budget import Budget
from autolayout.units import format_seconds
from benchmarks.harness import CASES, empty_cache, exit_code, interleaved, once, save, target
from benchmarks.peers import numpy_peer, torch_peers
from benchmarks.roofline import Limits, least_work

ALLOWANCE = 3e-6
PEERS = ("torch", "opt_einsum", "cotengra")


@contextlib.contextmanager
def counting_compile_time(spent):
    """The tuner pauses its budget while it writes and compiles kernels. Their twins come after."""
    paused = Budget.paused

    @contextlib.contextmanager
    def timed(budget):
        start = time.perf_counter() - ledger.compiling_seconds
        with paused(budget):
            yield
        spent.append(time.perf_counter() - ledger.compiling_seconds - start)

    before = ledger.compiling_seconds
    with mock.patch.object(Budget, "paused", timed):
        yield
    spent.append(ledger.compiling_seconds - before)


def with_backward(call, operands, seed):
    return lambda: torch.autograd.grad(call(), operands, seed)


def check(name, ours, theirs):
    """In norm: a few roundings in half precision, and a long sum's worth otherwise."""
    roundings = 2 if theirs.dtype.itemsize == 2 else 500
    wide = torch.promote_types(theirs.dtype, torch.float32)
    error = (ours.to(wide) - theirs.to(wide)).norm() / theirs.to(wide).norm()
    assert error <= roundings * torch.finfo(theirs.dtype).eps, f"{name} is off by {error}"


def measure(case, options):
    equation, operands = case.equation, make_operands(case)
    expected = torch.einsum(equation, *operands)
    calls = {"autolayout": lambda: autolayout.einsum(equation, *operands)}
    if options.backward:
        operands = [x.requires_grad_() for x in operands]
        calls["torch"] = lambda: torch.einsum(equation, *operands)
        seed = torch.randn_like(expected)
        calls = {name: with_backward(call, operands, seed) for name, call in calls.items()}
    elif options.torch_only:
        calls["torch"] = lambda: torch.einsum(equation, *operands)
    else:
        calls |= torch_peers(equation, operands)
    compiling = []
    with counting_compile_time(compiling):
        first = once(calls["autolayout"])
    report = autolayout.explain(equation, *operands)
    row = {
        "name": case.name,
        "winner": report.winner,
        "steps": report.details.get("steps", []),
        "first_call": first,
        "compiling": sum(compiling),
        "seconds": interleaved(calls, options.seconds, warm=True),
    }
    check(case.name, autolayout.einsum(equation, *operands), expected)
    if options.backward:
        for ours, theirs in zip(calls["autolayout"](), calls["torch"](), strict=True):
            check(f"a gradient of {case.name}", ours, theirs)
    if not options.backward:
        row["work"] = least_work(equation, operands, expected)
    if "cotengra" in calls and (peer := numpy_peer(equation, operands)):
        # Apart from the others, since its threads go on spinning and would slow them down.
        row["seconds"] |= interleaved({"numpy": peer}, options.seconds / 4)
        time.sleep(0.15)
    if options.verbose:
        print(report)
    return row


def gain(row, peers, allowance=0.0):
    seconds = row["seconds"]
    best = min(seconds[name] for name in peers if name in seconds)
    return (best + allowance) / seconds["autolayout"]


def first_call_share(row):
    """The first call without its compiling, as a share of what it may take."""
    plain = row["seconds"]["torch"]
    return (row["first_call"] - row["compiling"]) / (3 * plain if plain > 1 else 20 * plain + 0.25)


def show(row):
    ours, roofline = row["seconds"]["autolayout"], row.get("roofline")
    print(
        f"{row['name'][:36]:36} {format_seconds(ours):>8} {gain(row, ['torch']):7.2f}x "
        f"{gain(row, PEERS):6.2f}x {gain(row, [*PEERS, 'numpy']):6.2f}x "
        f"{f'{roofline / ours:.0%}' if roofline else '-':>6} {first_call_share(row):5.0%} "
        f"{row['compiling']:5.1f} s  {row['winner']} {' '.join(dict.fromkeys(row['steps']))[:60]}",
        flush=True,
    )


def summarise(rows, options):
    over_torch = geometric_mean(gain(row, ["torch"]) for row in rows)
    if options.backward:
        worst = min(gain(row, ["torch"]) for row in rows)
        target("its worst case", worst, at_least=0.9, unit="x")
        target("forward plus backward over torch", over_torch, at_least=2, unit="x")
        return
    print(f"over torch: {over_torch:.2f}x")
    wanted = 3.3 if options.cases == CASES else 2.2
    for label, peers in (("best peer", PEERS), ("best peer or NumPy", [*PEERS, "numpy"])):
        if not options.torch_only:
            mean = geometric_mean(gain(row, peers) for row in rows)
            target(f"over the {label}", mean, at_least=wanted, unit="x")
            worst = min(gain(row, peers, ALLOWANCE) for row in rows)
            target(f"worst case against the {label}", worst, at_least=0.9, unit="x")
    worst = min(gain(row, ["torch"], ALLOWANCE) for row in rows)
    target("worst case against torch", worst, at_least=0.9, unit="x")
    if long := [row for row in rows if row["roofline"] and row["seconds"]["torch"] > 5e-4]:
        ours, plain = (
            100 * geometric_mean(row["roofline"] / row["seconds"][name] for row in long)
            for name in ("autolayout", "torch")
        )
        target(f"share of the roofline (torch: {plain:.0f}%)", ours, at_least=48, unit="%")
    target("slowest first call, of its limit", max(map(first_call_share, rows)), at_most=1)
    paybacks = sorted(
        row["first_call"] / max(row["seconds"]["torch"] - row["seconds"]["autolayout"], 1e-12)
        for row in rows
    )
    quartiles = ", ".join(f"{paybacks[len(rows) * q // 4]:.0f}" for q in (1, 2, 3))
    print(f"calls until tuning and compiling are paid back, quartiles: {quartiles}")


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cases", type=Path, default=CASES, help="a workload file")
    parser.add_argument("--filter", default="", help="parts of case names, with commas between")
    parser.add_argument("--skip", action="append", default=[], help="a case to leave out")
    parser.add_argument("--seconds", type=float, default=0.6, help="timing per case")
    return parser


def chosen_cases(options):
    parts = options.filter.split(",")
    cases = [case for case in read_workload(options.cases) if case.name not in options.skip]
    return [case for case in cases if any(part in case.name for part in parts)]


def main():
    parser = arguments(__doc__)
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--backward", action="store_true", help="time forward plus backward")
    parser.add_argument("--torch-only", action="store_true", help="leave out the other peers")
    parser.add_argument("--verbose", action="store_true", help="print each report")
    parser.add_argument("--output", default="einsum", help="the name of the JSON file")
    options = parser.parse_args()
    with empty_cache(effort=options.effort):
        autolayout.einsum("ab,bc,cd,de", *torch.rand(4, 3, 3))  # Once-per-process imports.
        print(
            f"{'case':36} {'time':>8} {'torch':>8} {'peers':>7} {'+numpy':>7} {'roof':>6} ", end=""
        )
        print("first compile  winner")
        rows, limits = [], Limits()
        for index, case in enumerate(chosen_cases(options)):
            if index % 12 == 0 and not options.backward:
                limits.sample()
            rows.append(measure(case, options))
            for row in rows:
                row["roofline"] = row.get("work") and limits.seconds(row["work"])
            show(rows[-1])
        summarise(rows, options)
        if not options.backward:
            print(f"machine: {limits}")
    print(save(options.output, rows))
    return exit_code()


if __name__ == "__main__":
    sys.exit(main())
