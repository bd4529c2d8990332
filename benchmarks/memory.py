"""Contractions under a memory limit: from files, and over two ranks.

Each target runs in a new process with an empty cache, after one small warm-up call.
"""

import argparse
import math
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import opt_einsum
import torch
import torch.distributed as dist

import autolayout
from autolayout.cli.workload.case import read_workload
from autolayout.cli.workload.running import make_operands
from autolayout.units import format_bytes, format_seconds
from benchmarks.harness import empty_cache, interleaved, once, save, target
from benchmarks.resident import Growth

CASES = Path(__file__).parent / "cases" / "einsum.json"
CLIQUE = "ab,ac,ad,bc,bd,cd->a"
FILES = "jrl,ijr,ijrk,ijrl,ikmn->imn"
MIB = 1 << 20
SLACK_MIB = 64


def warm_up():
    x = torch.randn(64, 64, requires_grad=True)
    autolayout.einsum("ij,jk,kl->il", x, x, x, memory_limit="1MiB").sum().backward()


def assert_close(actual, expected):
    error = (actual - expected).abs().max() / expected.abs().max()
    assert error < torch.finfo(expected.dtype).eps ** 0.5, f"the result is off by {error}"


def clique_call(options):
    """The operands and the limit."""
    torch.manual_seed(0)
    size, limit = (192, 8 * MIB) if options.small else (512, 128 * MIB)
    return [torch.randn(size, size) for _ in range(6)], limit


def clique(options):
    operands, limit = clique_call(options)
    tracked = [x.clone().requires_grad_() for x in operands]
    growth = Growth()
    result = autolayout.einsum(CLIQUE, *operands, memory_limit=limit)
    forward = growth.mebibytes()
    autolayout.einsum(CLIQUE, *tracked, memory_limit=limit).sum().backward()
    both = growth.mebibytes()
    shapes = [x.shape for x in operands]
    unchunked = opt_einsum.contract_expression(CLIQUE, *shapes, optimize="dp")
    assert_close(result, unchunked(*operands))
    expected = torch.autograd.grad(unchunked(*tracked).sum(), tracked)
    for operand, gradient in zip(tracked, expected, strict=True):
        assert_close(operand.grad, gradient)
    whole = ["native", "lowered", "compiled"]
    calls = {
        "limited": lambda: autolayout.einsum(CLIQUE, *operands, memory_limit=limit),
        "unchunked": lambda: autolayout.einsum(CLIQUE, *operands, strategies=whole),
        "opt_einsum dp": lambda: unchunked(*operands),
    }
    seconds = interleaved(calls, options.seconds * 8)
    print(", ".join(f"{name} {format_seconds(t)}" for name, t in seconds.items()))
    ratio = seconds.pop("limited") / min(seconds.values())
    room = (limit + result.nbytes) / MIB + SLACK_MIB
    gradients = sum(x.nbytes for x in tracked) / MIB
    return [
        ("growth in forward", forward, {"at_most": room, "unit": " MiB"}),
        ("growth with backward", both, {"at_most": room + gradients, "unit": " MiB"}),
        ("forward time over the best unchunked path's", ratio, {"at_most": 1, "unit": "x"}),
    ]


def file_shapes(j, batch):
    big = (batch, j, 3, 1024)
    return [(j, 3, 1024), (batch, j, 3), big, big, (batch, 1024, 9, 9)]


def write_noise(path, shape, seed):
    noise = np.random.default_rng(seed).standard_normal(4_194_301, dtype=np.float32)
    with open(path, "wb") as file:
        for start in range(0, math.prod(shape), len(noise)):
            noise[: math.prod(shape) - start].tofile(file)
        os.fsync(file.fileno())
    return np.memmap(path, np.float32, "r", shape=shape)


def read_once(paths):
    buffer = bytearray(8 * MIB)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def from_files(options, j, batch, limit):
    """The seconds of a call and of reading its files, and the growth beyond the result."""
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        paths = [Path(folder, f"{i}.bin") for i in range(5)]
        arrays = list(map(write_noise, paths, file_shapes(j, batch), range(5)))

        def call():
            return autolayout.einsum(FILES, *arrays, memory_limit=limit)

        growth = Growth()
        first, result = once(call), call()
        grown = growth.mebibytes() - result.nbytes / MIB
        last = [torch.tensor(x[-1:] if i else x).double() for i, x in enumerate(arrays)]
        assert_close(result[-1:], opt_einsum.contract(FILES, *last).float())
        rounds = [(once(call), once(lambda: read_once(paths))) for _ in range(3)]
    ours, reading = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"J={j}: first call {format_seconds(first)}, later {format_seconds(ours)}, "
        f"reading once {format_seconds(reading)}"
    )
    return ours, reading, grown


def files(options):
    j, batch, limit = (200, 50, 32 * MIB) if options.small else (1000, 500, 1024 * MIB)
    needed = 4 * sum(map(math.prod, file_shapes(j, batch)))
    free = shutil.disk_usage(options.folder).free
    if free < 1.1 * needed:
        raise SystemExit(
            f"the files take {format_bytes(needed)}, and {options.folder} has "
            f"{format_bytes(free)} free; pass another --folder"
        )
    tenth, _, _ = from_files(options, j // 10, batch, limit)
    ours, reading, grown = from_files(options, j, batch, limit)
    return [
        ("growth beyond the result", grown, {"at_most": limit / MIB + SLACK_MIB, "unit": " MiB"}),
        ("time over reading the files once", ours / reading, {"at_most": 3, "unit": "x"}),
        ("time of a tenth of the size, as a share", tenth / ours, {"at_most": 0.15}),
    ]


def unchunked_peak(equation, operands):
    """What `torch.einsum` holds at most, apart from its result, by torch's profiler."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = torch.einsum(equation, *operands)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return int(np.cumsum([0, *sizes]).max()) - result.nbytes, result


def eighth_speed(case, options):
    """The speed under an eighth of the peak over that without a limit, if the peak is large."""
    equation, operands = case.equation, make_operands(case)
    peak, expected = unchunked_peak(equation, operands)
    if peak <= 64 * MIB:
        return None
    calls = {
        "limited": lambda: autolayout.einsum(equation, *operands, memory_limit=peak // 8),
        "unlimited": lambda: autolayout.einsum(equation, *operands, memory_limit="none"),
    }
    assert_close(calls["limited"](), expected)
    seconds = interleaved(calls, options.seconds)
    speed = seconds["unlimited"] / seconds["limited"]
    print(f"{case.name}: peak {format_bytes(peak)}, {speed:.2f}x", flush=True)
    return speed


def eighth(options):
    speeds = []
    for case in read_workload(CASES):
        if speed := eighth_speed(case, options):
            speeds.append(speed)
        if options.small and len(speeds) == 2:
            break
    name = f"speed under an eighth of torch's peak ({len(speeds)} cases)"
    return [(name, statistics.geometric_mean(speeds), {"at_least": 0.8, "unit": "x"})]


def cpu_seconds(call):
    call()  # Tunes.
    times = []
    for _ in range(3):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def as_rank(rank, folder, options):
    """This rank's CPU seconds in the group and, on the first, alone; by limit."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    autolayout.configure(cache_dir=folder, effort=options.effort)
    rendezvous = Path(folder, "rendezvous").as_uri()
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    operands, nbytes = clique_call(options)
    seconds = {}
    for limit in (nbytes, None):

        def call(group=None, limit=limit):
            return autolayout.einsum(CLIQUE, *operands, memory_limit=limit, group=group)

        alone = cpu_seconds(call) if rank == 0 else None
        seconds[limit] = (cpu_seconds(lambda call=call: call(dist.group.WORLD)), alone)
        result = call(dist.group.WORLD)
        if rank == 0:
            assert_close(result, call())
    dist.destroy_process_group()
    return seconds


def ranks(options):
    with tempfile.TemporaryDirectory() as folder, new_processes(2) as pool:
        first, second = pool.map(as_rank, (0, 1), [folder] * 2, [options] * 2)
    return [
        (
            f"the busier rank's share of the CPU time, {'a' if limit else 'no'} limit",
            max(shared, second[limit][0]) / alone,
            {"at_most": 0.6},
        )
        for limit, (shared, alone) in first.items()
    ]


def planned(options):
    x = torch.empty(65536, 65536, device="meta")
    report = autolayout.explain("ij,jk->ik", x, x, device="cuda", memory_limit="8GiB")
    print(report)
    peak = report.details["predicted_peak_bytes"] / 2**30
    return [("planned peak of a 65536² product", peak, {"at_most": 8, "unit": " GiB"})]


TARGETS = {function.__name__: function for function in (clique, files, eighth, ranks, planned)}


def new_processes(count):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def measure(name, options):
    with empty_cache(effort=options.effort):
        warm_up()
        return TARGETS[name](options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", choices=TARGETS, action="append", help="only this target")
    parser.add_argument("--small", action="store_true", help="only to see that it works")
    parser.add_argument("--effort", default="normal", choices=("quick", "normal", "full"))
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing, per case")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="for the 12.3 GB of files")
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler reports each start and stop.
    met, figures = [], {}
    for name in options.filter or TARGETS:
        print(f"\n{name}", flush=True)
        with new_processes(1) as pool:
            for what, value, goal in pool.submit(measure, name, options).result():
                met.append(target(what, value, **goal))
                figures[f"{name}: {what}"] = value
    if not (options.small or options.filter):
        save("memory", figures)
    return 0 if all(met) or options.small else 1


if __name__ == "__main__":
    sys.exit(main())
