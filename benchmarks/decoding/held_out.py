"""A model that did not influence the design, beside the plain one and llama.cpp."""

import tempfile

from benchmarks import harness, jobs
from benchmarks.cases.decoding import HELD_OUT
from benchmarks.decoding import cases, limits


def run(names):
    rows = {}
    for name in names or HELD_OUT:
        with tempfile.TemporaryDirectory() as folder:
            cold = jobs.run(cases.first_process, name, folder=folder)
            row = rows[name] = jobs.run(cases.second_process, name, folder=folder) | {"cold": cold}
            row["over_llama_cpp"] = jobs.run(limits.over_llama_cpp, name, folder=folder)
        harness.target(f"{name}: over the plain model", row["gain"], at_least=1.5, unit="x")
        harness.target(f"{name}: over llama.cpp", row["over_llama_cpp"], at_least=1, unit="x")
    return rows
