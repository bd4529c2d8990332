"""On a GPU, within 10 minutes: the CUDA tests, the kernels, resident einsum, streaming, and models.

Each part runs in a process of its own, so a crash or a hang costs only that part. Every result is
appended to gpu.jsonl as it comes. It fails if a test fails, a result is wrong or a part does not
end; with --targets, also if a target is missed.
"""

import argparse
import importlib
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks import harness
from benchmarks.gpu.bench import Bench

# What a part does not use of its seconds goes to the next.
SECONDS = {"tests": 60, "kernels": 120, "resident": 200, "streamed": 70, "models": 130}
_GRACE_SECONDS = 20  # A part starts no further case this long before its end.
_SIMULATED_FACTOR = 4  # The simulator is as slow as the host, which may be busy.
_TESTS = {
    "tests": ["tests/devices", "--ignore-glob=*/test_simulated.py", "--ignore-glob=*/kernels"],
    "kernels": ["tests/devices/kernels"],
}
_ROOT = Path(__file__).parents[2]


def run_part(name, options):
    """Measure one part in this process. Returns whether it passed."""
    if options.simulate:
        from tests.devices import simulator

        simulator.install()
    device = torch.device("sim:0" if options.simulate else "cuda:0")
    deadline = time.monotonic() + options.seconds - _GRACE_SECONDS
    bench = Bench(name, device, options.output, deadline, options.filter, options.simulate)
    with harness.empty_cache():
        met = importlib.import_module(f"benchmarks.gpu.{name}").run(bench)
    return not bench.failed and (all(met) or not options.targets)


def start_part(name, seconds, options):
    """Run a part in a process of its own. Returns whether it passed."""
    command = ["-m", "benchmarks.gpu", *sys.argv[1:], f"--child={name}", f"--seconds={seconds}"]
    if name in _TESTS:
        command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", *_TESTS[name]]
    variables = {**os.environ, "SIMULATED_DEVICE": str(int(options.simulate))}
    print(f"\n== {name}", flush=True)
    start = time.monotonic()
    try:
        done = subprocess.run([sys.executable, *command], cwd=_ROOT, env=variables, timeout=seconds)
        outcome = "passed" if done.returncode == 0 else "failed"
    except subprocess.TimeoutExpired:
        outcome = "stopped at its time limit"
    row = {"part": name, "outcome": outcome, "seconds": round(time.monotonic() - start)}
    harness.append(options.output, row)
    print(f"== {name} {outcome} after {row['seconds']} s", flush=True)
    return outcome == "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=SECONDS, default=list(SECONDS))
    parser.add_argument("--filter", default="", help="parts of case names, with commas between")
    parser.add_argument("--simulate", action="store_true", help="small cases, without a GPU")
    parser.add_argument("--targets", action="store_true", help="fail if a target is missed")
    parser.add_argument("--output", type=os.path.abspath, default=harness.RESULTS / "gpu.jsonl")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--seconds", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return 0 if run_part(options.child, options) else 1
    if not (options.simulate or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no CUDA GPU; --simulate runs without one")
    machine = {
        "card": "simulated" if options.simulate else torch.cuda.get_device_name(0),
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
    }
    print(*machine.values(), sep=", ")
    Path(options.output).unlink(missing_ok=True)
    harness.append(options.output, machine)
    passed, end = [], time.monotonic()
    for name in options.parts:
        end += SECONDS[name] * (_SIMULATED_FACTOR if options.simulate else 1)
        passed.append(start_part(name, end - time.monotonic(), options))
    print(f"saved {options.output}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
