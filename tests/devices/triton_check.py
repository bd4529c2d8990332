"""Checks the Triton kernels without a GPU.

The tests run each kernel in Triton's interpreter, on the simulated device. Then each of those, and
those of the benchmark's contractions at sizes that fill a GPU, is compiled for two architectures.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch

from autolayout.cli.workload.case import read_workload
from autolayout.cli.workload.running import meta_operands
from autolayout.contraction.lowerings.lower import cheapest, lower, ranked_variants
from autolayout.targets.cuda import toolchain
from autolayout.targets.cuda.source import threads_dimension
from benchmarks import harness
from benchmarks.gpu.resident import grown
from tests.contraction.random_calls import binder_of

ARCHITECTURES = 80, 90
_SHARED_BYTES = 99 << 10  # Of a block, on the smallest cards of these generations.
_QUICK_FUNCTIONS = 24


def interpreted(folder, is_quick):
    """The functions that the tests have run."""
    path = Path(folder, "functions")
    variables = {"TRITON_INTERPRET": "1", "SIMULATED_DEVICE": "1", "RECORDED_FUNCTIONS": str(path)}
    variables |= {"OMP_NUM_THREADS": "1", "KERNEL_CASES": "2" if is_quick else "12"}
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", "tests/devices/kernels"]
    subprocess.run(command, env=os.environ | variables, check=True)
    with path.open("rb") as file:
        while file.peek():
            yield pickle.load(file)


def of_benchmark():
    """The functions of each variant of each step."""
    found = []

    def choose(index, builder, step):
        drafts = ranked_variants(builder, step, compiled=True)[:3]
        found.extend(
            x for draft in drafts for each in draft.program.kernels for x in each.functions
        )
        return cheapest(index, builder, step)

    for case in map(grown, read_workload(harness.CASES)):
        operands = meta_operands(case)
        binder = binder_of(case.equation, operands, device=torch.device("cuda:0"))
        lower(binder.problem, binder.torch_path, False, choose)
    return found


def aim_at(architecture):
    """Triton asks its driver what to compile for."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)


def fault_of(function, architecture):
    import triton

    aim_at(architecture)
    built = toolchain.build(function)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    stack, ptx = int(re.search(r"STACK:(\d+)", usage)[1]), built.asm["ptx"]
    # For huge arguments, libdevice's sine and its like keep an array on the stack.
    own = 48 * len(re.findall(r"libdevice\.(?:sin|cos|tan)\(", function.text))
    faults = {
        f"it spills {stack} bytes": stack > own,
        f"it needs {built.metadata.shared} bytes of shared memory": built.metadata.shared
        > _SHARED_BYTES,
        "its threads lie across the memory": _is_uncoalesced(built.asm["ttgir"]),
        "it uses atomics": re.search(r"\b(atom|red)\.", ptx),
        "it uses TF32 unasked": "tf32" in ptx and "'tf32'" not in function.text,
        "it flushes subnormal numbers": ".ftz" in ptx and "libdevice" not in function.text,
    }
    return ", ".join(text for text, is_so in faults.items() if is_so)


def _is_uncoalesced(text):
    """Whether Triton has laid out the accesses of a whole tile otherwise than we expect."""
    orders = dict(re.findall(r"^(#blocked\d*) = .*order = \[(\d)", text, re.MULTILINE))
    accesses = (
        r"(?:tt.load|tt.store|async_copy\w+) .*: tensor<(\d+)x(\d+)x!tt.ptr<\w+>, (#blocked\d*)"
    )
    tiles = [layout for *sides, layout in re.findall(accesses, text) if _is_large(sides)]
    return any(int(orders[layout]) != threads_dimension() for layout in tiles)


def _is_large(sides):
    """A smaller tile takes the layout of its neighbours."""
    rows, columns = map(int, sides)
    return min(rows, columns) > 1 and rows * columns >= 128


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few cases, and compile only some")
    is_quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        functions = sorted({*interpreted(folder, is_quick), *of_benchmark()}, key=str)
        functions = functions[:: len(functions) // _QUICK_FUNCTIONS] if is_quick else functions
        jobs = [(x, architecture) for x in functions for architecture in ARCHITECTURES]
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
            faults = list(pool.map(fault_of, *zip(*jobs, strict=True)))
    for (function, architecture), fault in zip(jobs, faults, strict=True):
        if fault:
            print(f"for sm_{architecture}, {fault}:\n{function.text}")
    print(f"{len(functions)} functions for {ARCHITECTURES}: {sum(map(bool, faults))} faults")
    return any(faults)


if __name__ == "__main__":
    sys.exit(main())
