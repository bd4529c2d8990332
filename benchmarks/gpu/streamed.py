"""`einsum(device="cuda")` on operands of the host, beside the bus and a one-label split."""

import functools
from dataclasses import dataclass
from statistics import geometric_mean

import torch

import autolayout
from autolayout.engine.tuning.noise import noise_like
from autolayout.units import format_seconds
from benchmarks import harness
from benchmarks.gpu.bench import require_close

_PARTS = 8


@dataclass(frozen=True)
class Case:
    equation: str
    shapes: list
    label: str  # The output label that a person would split.
    bound_by_bus: bool = True
    memory_limit: str | None = None
    pinned: bool = False


def cases(n):
    """With n = 16384, the operands of a case take 1 to 4 GiB."""
    big = (n // 16, n // 64, 3, n // 16)
    unpinned = {
        "matrix_vector": Case("nd,d->n", [(16 * n, n // 4), (n // 4,)], "n"),
        "row_dots": Case("nd,nd->n", [(32 * n, n // 16)] * 2, "n", memory_limit="1GiB"),
        "projection": Case("nd,dk->nk", [(16 * n, n // 4), (n // 4, n // 128)], "n"),
        "small_products": Case("bij,bjk->bik", [(16 * n, 32, 32)] * 2, "b"),
        "five_operands": Case(
            "jrl,ijr,ijrk,ijrl,ikmn->imn",
            [big[1:], big[:3], big, big, (big[0], big[3], 3, 3)],
            "i",
            memory_limit="1GiB",
        ),
        "matrix_product": Case("ij,jk->ik", [(2 * n, n // 2), (n // 2, n // 2)], "i", False),
    }
    return {
        f"{name}{', pinned' * pinned}": Case(**{**vars(case), "pinned": pinned})
        for name, case in unpinned.items()
        for pinned in (False, True)
    }


def one_label_split(case, operands, device, out):
    """Upload a slice, contract it, download the result into its place, and so on."""
    inputs, output = case.equation.split("->")
    slices = [
        x.tensor_split(_PARTS, term.index(case.label))
        if case.label in term
        else [x.to(device)] * _PARTS
        for term, x in zip(inputs.split(","), operands, strict=True)
    ]
    places = out.tensor_split(_PARTS, output.index(case.label))
    for place, *blocks in zip(places, *slices, strict=True):
        place.copy_(torch.einsum(case.equation, *[x.to(device) for x in blocks]))
    return out


def host_tensor(bench, shape, pinned, seed=None):
    tensor = torch.empty(shape, pin_memory=pinned and not bench.small)
    return tensor.zero_() if seed is None else tensor.copy_(noise_like(tensor, seed))


def pinned_bandwidth(bench):
    """Bytes per second of one large upload from pinned memory."""
    host = host_tensor(bench, 1 << (10 if bench.small else 27), True)
    there = host.to(bench.device)
    upload = {"upload": lambda: there.copy_(host, non_blocking=True)}
    return host.nbytes / bench.seconds(upload, 0.2)["upload"]


def measure(bench, bandwidth, case):
    equation, device = case.equation, bench.device
    operands = [host_tensor(bench, x, case.pinned, i) for i, x in enumerate(case.shapes)]
    shape = torch.einsum(equation, *[x.to("meta") for x in operands]).shape
    ours, theirs = [host_tensor(bench, shape, case.pinned) for _ in range(2)]
    options = {"out": ours, "device": device, "memory_limit": case.memory_limit}
    calls = {
        "autolayout": lambda: autolayout.einsum(equation, *operands, **options),
        "split": lambda: one_label_split(case, operands, device, theirs),
    }
    first = harness.once(calls["autolayout"], bench.wait)
    report = autolayout.explain(equation, *operands, **options)
    seconds = bench.seconds(calls, 0.3)
    require_close(ours, theirs)
    gain = seconds["split"] / seconds["autolayout"]
    share = sum(x.nbytes for x in operands) / seconds["autolayout"] / bandwidth
    return {
        "seconds": seconds,
        "gain": gain,
        "share_of_bandwidth": share if case.bound_by_bus else None,
        "pinned": case.pinned,
        "first_call": first,
        "candidates": report.rows(),
        "line": f"{format_seconds(seconds['autolayout']):>8} {gain:6.2f}x {share:5.0%} "
        f"{first:5.2f} s {report.details['chunks']:4} chunks of {report.details['split']}",
    }


def run(bench):
    bandwidth = pinned_bandwidth(bench)
    harness.append(bench.output, {"part": bench.part, "pinned_bytes_per_second": bandwidth})
    print(f"pinned uploads: {bandwidth / 1e9:.1f} GB/s")
    print(f"{'case':40} {'time':>8} {'gain':>7} {'bus':>5} first call")
    chosen = cases(128 if bench.small else 16384)
    if bench.small:
        chosen = {name: case for name, case in chosen.items() if name.startswith("row")}
    rows = bench.measure(chosen, functools.partial(measure, bench, bandwidth))
    met = []
    for memory, pinned in (("ordinary", False), ("pinned", True)):
        group = [row for row in rows if row["pinned"] == pinned]
        if shares := [100 * share for row in group if (share := row["share_of_bandwidth"])]:
            name = f"{memory} memory: share of the pinned bandwidth"
            met.append(harness.target(name, geometric_mean(shares), at_least=80, unit="%"))
    if rows:
        gain = geometric_mean(row["gain"] for row in rows)
        met.append(harness.target("over a one-label split", gain, at_least=1.3, unit="x"))
    return met
