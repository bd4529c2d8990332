"""Runs a function of a benchmark in a process of its own."""

import json
import os
import pkgutil
import subprocess
import sys

import torch


def start(job, *args, folder=None, **variables):
    """`folder` is for the store and the kernels."""
    if folder:
        variables["AUTOLAYOUT_CACHE_DIR"] = f"{folder}/store"
        variables["AUTOLAYOUT_KERNELS"] = f"{folder}/kernels"
    command = [sys.executable, "-m", __name__, f"{job.__module__}:{job.__name__}", json.dumps(args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)


def result_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


def run(job, *args, **options):
    return result_of(start(job, *args, **options))


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))))
