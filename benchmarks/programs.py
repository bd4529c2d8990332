"""Whole programs: each one's time over its time with torch alone, in new processes.

A time runs from after the program's own imports to its end, so it has all that autolayout loads.
The machine's speed drifts, so each run is compared with the plain runs just before and after it.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, geometric_mean, median

import autolayout
from benchmarks import harness
from benchmarks.cases.programs import PROGRAMS

LAZY_RUNS = 10


class Runs:
    """Runs of one program, with a store and a kernel folder of their own."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.plain = self._run("torch")

    def _run(self, library, **variables):
        places = {"AUTOLAYOUT_CACHE_DIR": "store", "AUTOLAYOUT_KERNELS": "kernels"}
        variables |= {name: f"{self.folder}/{place}" for name, place in places.items()}
        command = [sys.executable, "-m", "benchmarks.cases.programs", self.name, library]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    def ratio(self, label, empty=False, **variables):
        if empty:
            shutil.rmtree(self.folder, ignore_errors=True)
        before, row = self.plain, self._run("autolayout", **variables)
        self.plain = self._run("torch")
        assert abs(row["value"] / before["value"] - 1) < 1e-4, (row, before)
        plain = fmean((before["seconds"], self.plain["seconds"]))
        print(
            f"{self.name:7}{label:20}{row['seconds'] / plain:5.2f}x of {plain:.2f} s; "
            f"{row['tuned']} tuned in {row['tuning_seconds']:.2f} s, "
            f"{row['compiling_seconds']:.2f} s of compiling",
            flush=True,
        )
        self.compiled = row["compiling_seconds"] > 0
        return row["seconds"] / plain


def default_mode(runs, repeats):
    cold, second = [], []
    for _ in range(repeats):
        cold.append(runs.ratio("cold", empty=True))
        second.append(runs.ratio("second"))
        assert not runs.compiled, "the second process started a compiler"
        second.append(runs.ratio("second, no compiler", CXX="none"))
    return {"cold": median(cold), "second": median(second)}


def lazy_mode(runs, repeats):
    first = [runs.ratio("lazy, run 1", True, AUTOLAYOUT_MODE="lazy") for _ in range(repeats)]
    later = [runs.ratio(f"lazy, run {n + 1}", AUTOLAYOUT_MODE="lazy") for n in range(1, LAZY_RUNS)]
    return {
        "lazy": median(first),
        "lazy, tenth": later[-1],
        "lazy, all": fmean([median(first), *later]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--modes", nargs="+", default=["tune", "lazy"], choices=["tune", "lazy"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    compileall.compile_dir(Path(autolayout.__file__).parent, quiet=1)
    rows = {}
    with tempfile.TemporaryDirectory() as root:
        for name in options.programs:
            runs, rows[name] = Runs(name, f"{root}/{name}"), {}
            if "tune" in options.modes:
                rows[name] |= default_mode(runs, options.repeats)
            if "lazy" in options.modes:
                rows[name] |= lazy_mode(runs, options.repeats)
    for name, row in rows.items():
        limits = {"cold": 2, "second": 0.85, "lazy": 1.1}
        for what in filter(row.__contains__, limits):
            harness.target(f"{name}, {what}", row[what], at_most=limits[what], unit="x")
    for what, limit in (("second", 0.6), ("lazy, tenth", 0.8)):
        if ratios := [row[what] for row in rows.values() if row.get(what)]:
            harness.target(
                f"geometric mean, {what}", geometric_mean(ratios), at_most=limit, unit="x"
            )
    print(f"saved {harness.save('programs', rows)}")
    return harness.exit_code()


if __name__ == "__main__":
    sys.exit(main())
