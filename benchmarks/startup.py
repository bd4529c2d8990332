"""What a warm start costs, also with a large store, and what a hint saves.

python -m benchmarks.startup [--repeats N] [--plans N]
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import autolayout
from autolayout import settings
from autolayout.cli.workload.case import read_workload
from autolayout.cli.workload.running import make_operands
from autolayout.engine.store.access import open_store
from autolayout.engine.store.bundles.format import bundle_bytes
from autolayout.engine.store.records import entry_of
from benchmarks import harness
from benchmarks.cases import functions

# Prints the seconds that autolayout adds to the import, to the first call and to each further spec.
PROCESS = """
import json, sys, time, torch
start = time.perf_counter()
import autolayout
added = [time.perf_counter() - start]
torch.set_num_threads(1)  # Waking a thread pool varies by more than what is measured.

def product(a, b):
    return torch.einsum("bij,bjk->bik", a, b)

def timed(call, *operands):
    start = time.perf_counter()
    call(*operands)
    return time.perf_counter() - start

made = []
def ours(a, b):
    if sys.argv[1] == "einsum":
        return autolayout.einsum("bij,bjk->bik", a, b)
    if not made:
        made.append(autolayout.dispatch(product))
    return made[0](a, b)

for batch in (8, 16, 32):
    for rows in (32, 64, 128):
        a, b = torch.rand(rows, 64, batch).permute(2, 0, 1), torch.rand(batch, 64, 16)
        plain = min(timed(product, a, b) for _ in range(2))
        added.append(timed(ours, a, b) - plain)
print(json.dumps([added, autolayout.stats().loaded]))
"""
IMPORT = """
import sys, time, torch, autolayout
start = time.perf_counter()
added = autolayout.import_plans(sys.argv[1]).added
print([time.perf_counter() - start, added])
"""
FRONT_ENDS = ("einsum", "dispatch")
HINTED_EQUATIONS = (
    "rank4_contract_middle_axes",
    "sam_window_relative_height",
    "triangle_multiplication_incoming",
    "ccsd_singles_dressing",
    "ao_to_mo_four_index_transform",
    "multilinear_core_projection",
)
HINTED_FUNCTIONS = ("bmm_batch_innermost", "linear_on_transposed", "max_pool", "conv_relu_pool")


def run(source, argument, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AUTOLAYOUT_")}
    environment |= {f"AUTOLAYOUT_{name.upper()}": str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", source, str(argument)]
    return json.loads(subprocess.check_output(command, env=environment))


def stored_plans():
    return [entry.plan() for entry in open_store(settings.current()).entries()]


def write_large_bundle(path, plans, count):
    """The real plans, and copies under other specs: 100 for each of their own and other targets."""
    entries = [entry_of(plan) for plan in plans]
    for number in range(count - len(plans)):
        plan = plans[number % len(plans)]
        target = plan.spec.target + (f".{number // 100}" if number >= 200 else "")
        spec = replace(plan.spec, target=target, fields=(*plan.spec.fields, ("copy", str(number))))
        entries.append(entry_of(replace(plan, spec=spec)))
    path.write_bytes(bundle_bytes(entries))


def warm_start(front_end, repeats, **variables):
    samples = []
    for _ in range(repeats):
        (imported, first, *further), loaded = run(PROCESS, front_end, effort="quick", **variables)
        if loaded != 1 + len(further):
            raise SystemExit(f"only {loaded} of the stored plans were used")
        samples.append((imported, first, statistics.fmean(further)))
    medians = map(statistics.median, zip(*samples, strict=True))
    return dict(zip(("import", "first", "further"), medians, strict=True))


def measure_startup(folder, options, results):
    # An installed package has its bytecode; a checkout may not.
    compileall.compile_dir(Path(autolayout.__file__).parent, quiet=1)
    small, large, bundle = folder / "small", folder / "large", folder / "plans.json"
    for front_end in FRONT_ENDS:
        run(PROCESS, front_end, cache_dir=small, effort="quick")
    with autolayout.configure(cache_dir=small):
        write_large_bundle(bundle, stored_plans(), options.plans)
    seconds, added = run(IMPORT, bundle, cache_dir=large)
    results["import_plans"] = {"seconds": seconds, "plans": added, "bytes": bundle.stat().st_size}
    met = [harness.target(f"importing {added:,} plans", seconds, at_most=10, unit=" s")]
    for store, cache_dir in (("a small store", small), (f"{added:,} plans", large)):
        for front_end in FRONT_ENDS:
            name = f"{front_end}, {store}"
            times = results[name] = warm_start(front_end, options.repeats, cache_dir=cache_dir)
            met += [
                harness.target(f"{name}: import", times["import"], at_most=0.1, unit=" s"),
                harness.target(f"{name}: first call", times["first"], at_most=0.3, unit=" s"),
                harness.target(f"{name}: next spec", times["further"] * 1e3, at_most=5, unit=" ms"),
            ]
    name = f"einsum, {added:,} plans in AUTOLAYOUT_PLANS"
    variables = {"cache_dir": folder / "none", "plans": bundle, "mode": "frozen"}
    times = results[name] = warm_start("einsum", options.repeats, **variables)
    met.append(harness.target(f"{name}: first call", times["first"], at_most=0.3, unit=" s"))
    met.append(harness.target(f"{name}: next spec", times["further"] * 1e3, at_most=5, unit=" ms"))
    return met


def tuning_seconds(call):
    before = autolayout.stats().tuning_seconds
    call()
    return autolayout.stats().tuning_seconds - before


def hinted_calls():
    """Nothing is compiled: a compiled hint is compiled again, which no hint can shorten."""
    cases = {case.name: case for case in read_workload(Path(__file__).parent / "cases/einsum.json")}
    for name in HINTED_EQUATIONS:
        equation, operands = cases[name].equation, make_operands(cases[name])
        yield (
            name,
            lambda e=equation, o=operands: autolayout.einsum(
                e, *o, strategies=["native", "lowered", "chunked"]
            ),
        )
    for name in HINTED_FUNCTIONS:
        function, arguments = getattr(functions, name)()
        strategies = ["native", "contiguous", "channels_last", "reordered"]
        fast = autolayout.dispatch(function, strategies=strategies)
        yield name, lambda f=fast, a=arguments: f(*a)


def measure_hints(folder, results):
    gains, bundle = {}, folder / "hints.json"
    for name, call in hinted_calls():
        with harness.empty_cache(effort="quick"):
            call()  # Imports and first-use costs belong to neither side.
        with harness.empty_cache():
            unaided = tuning_seconds(call)
            plans = stored_plans()
        moved = (replace(p.spec, machine=replace(p.spec.machine, cpu="another")) for p in plans)
        hints = (entry_of(replace(p, spec=spec)) for p, spec in zip(plans, moved, strict=True))
        bundle.write_bytes(bundle_bytes(hints))
        with harness.empty_cache():
            autolayout.import_plans(bundle)
            hinted = tuning_seconds(call)
        gains[name] = unaided / hinted
        print(f"       {name}: {unaided:.3g} s, with a hint {hinted:.3g} s: {gains[name]:.1f}x")
    results["hints"] = gains
    # A hint that names the plain call needs no race at all, and would carry a mean by itself.
    median = statistics.median(gains.values())
    return [harness.target("a hint shortens tuning, median", median, at_least=3, unit="x")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="processes per figure")
    parser.add_argument("--plans", type=int, default=10_000, help="the size of the large store")
    parser.add_argument("--only", choices=["startup", "hints"])
    options, results, met = parser.parse_args(), {}, []
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "hints":
            met += measure_startup(Path(folder), options, results)
        if options.only != "startup":
            met += measure_hints(Path(folder), results)
    harness.save("startup", results)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
