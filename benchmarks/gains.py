"""Are stored gains real? Each call is tuned five times, quietly and beside two busy processes.

Every plan that is not the plain call is then timed as a `frozen` server would run it, on the quiet
machine. A call counts as a real gain if its best plan reaches 1.5x.
"""

import argparse
import contextlib
import functools
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from torch import randn

import autolayout
from benchmarks import harness

LAYOUTS = ["native", "contiguous", "channels_last", "reordered"]
_FOUND_FROM = 1.25  # A plan that reaches this has found the gain, though perhaps not all of it.


@dataclass(frozen=True)
class Call:
    target: object  # An equation or a function.
    arguments: tuple

    def plain(self):
        is_equation = isinstance(self.target, str)
        function = functools.partial(torch.einsum, self.target) if is_equation else self.target
        return functools.partial(function, *self.arguments)

    def tuned(self):
        """A new callable, and the function that explains it."""
        if isinstance(self.target, str):
            run, target = functools.partial(autolayout.einsum, self.target), self.target
        else:
            run = target = autolayout.dispatch(self.target, strategies=LAYOUTS)
        given = self.arguments
        return functools.partial(run, *given), lambda: autolayout.explain(target, *given)


def call(target, *arguments):
    return Call(target, arguments)


def nothing_to_gain():
    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).eval()
    table, mask = randn(1000, 128), torch.ones(64, 8, dtype=torch.int64).T

    def encode(tokens, mask):
        return layer(table[tokens]) * mask[..., None]

    return {
        "small transposed mask": call(encode, torch.randint(1000, (8, 64)), mask),
        "mm": call(torch.mm, randn(384, 384), randn(384, 384)),
        "mm, transposed": call(torch.mm, randn(384, 384).T, randn(384, 384)),
        "long mm": call(torch.mm, randn(1536, 1536), randn(1536, 1536).T),
        "linear, transposed": call(F.linear, randn(512, 256).T, randn(512, 512)),
        "bmm": call(torch.bmm, randn(16, 128, 64), randn(16, 128, 64).mT),
        "tanh": call(torch.tanh, randn(1024, 512).T),
        "small bias": call(lambda x, b: (x + b).exp(), randn(512, 32, 32), randn(32, 32).T),
        "softmax": call(lambda x: x.softmax(-1), randn(1024, 512)),
        "layer norm": call(lambda x: F.layer_norm(x, (768,)), randn(1024, 768)),
        "sort rows": call(lambda x: x.sort(-1).values, randn(128, 256)),
        "sum": call(torch.sum, randn(2048, 1024).T),
        "small weights": call(lambda x, w: (x @ w).sin(), randn(4096, 32), randn(32, 32).T),
        "attention": call(F.scaled_dot_product_attention, *randn(3, 2, 4, 256, 64)),
        "einsum product": call("ij,jk->ik", randn(512, 512), randn(512, 512)),
        "einsum float64": call("ij,kj->ik", *randn(2, 384, 384, dtype=torch.float64)),
        "einsum batch": call("bij,bjk->bik", *randn(2, 8, 192, 192)),
        "einsum sum": call("ij->i", randn(2048, 1024)),
        "einsum dot": call("i,i->", *randn(2, 1 << 21)),
        "einsum elementwise": call("ij,ij->ij", *randn(2, 1200, 1200)),
    }


def gains():
    def pools(x):
        for _ in range(4):
            x = F.avg_pool2d(x, 3, 1, 1)
        return x

    return {
        "max pool": call(lambda x: F.max_pool2d(x, 3, 2), randn(8, 64, 56, 56)),
        "average pools": call(pools, randn(4, 64, 32, 32)),
        "channel pools": call(
            lambda x: F.max_pool2d(F.avg_pool2d(x, 2), 3, 1), randn(4, 128, 48, 48)
        ),
        "many products": call(
            lambda x, y: sum(x * y for _ in range(8)), randn(1024, 1024), randn(1024, 1024).T
        ),
        "middle axes": call("jk,ijkl->il", randn(40, 40), randn(40, 40, 40, 40)),
        "small matrices": call("bij,bjk->bik", *randn(2, 20000, 4, 4)),
        "head dots": call("ehd,ehd->eh", *randn(2, 10000, 8, 32)),
        "rotations": call("bij,bj->bi", randn(100000, 3, 3), randn(100000, 3)),
        "three operands": call("q,cqi,cqj->cij", randn(15), *randn(2, 5000, 15, 6)),
        "heads": call("ijbs,ibns->bnij", randn(256, 256, 4, 2), randn(256, 4, 12, 2)),
    }


@contextlib.contextmanager
def beside_busy_processes():
    spin = [sys.executable, "-c", "while True: pass"]
    with subprocess.Popen(spin) as first, subprocess.Popen(spin) as second:
        try:
            yield
        finally:
            first.kill(), second.kill()


def tune(case, folder):
    with autolayout.configure(cache_dir=folder):
        return case.tuned()[1]()


def speed(case, folder, report):
    """The plan's speed over the plain call's. One that looks bad is timed again, for longer."""
    if report.winner == "native":
        return 1.0
    with autolayout.configure(cache_dir=folder, mode="frozen"):
        calls = {"plain": case.plain(), "plan": case.tuned()[0]}
        for seconds, rounds in ((0.1, 25), (2.0, 200)):
            times = harness.interleaved(calls, seconds, max_rounds=rounds)
            if times["plain"] >= times["plan"]:
                break
    return times["plain"] / times["plan"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--filter", default="", help="parts of the calls' names, with commas between"
    )
    parser.add_argument("--times", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    gaining, rows = gains(), []
    for name, case in (nothing_to_gain() | gaining).items():
        if not any(part in name for part in options.filter.split(",")):
            continue
        row = {"name": name}
        for load, context in (("quiet", contextlib.nullcontext), ("busy", beside_busy_processes)):
            with tempfile.TemporaryDirectory() as root:
                folders = [f"{root}/{number}" for number in range(options.times)]
                with context():
                    reports = [tune(case, folder) for folder in folders]
                row[load] = [speed(case, *pair) for pair in zip(folders, reports, strict=True)]
            row[f"{load} provisional"] = sum("provisional" in r.details for r in reports)
        cells = (
            f"{load}: {' '.join(f'{gain:5.2f}' for gain in row[load])} "
            f"({row[f'{load} provisional']} provisional)"
            for load in ("quiet", "busy")
        )
        print(f"{name:22}", *cells, flush=True)
        rows.append(row)
    met = [
        harness.target(
            f"slowest plan, tuned {load}", min(min(r[load]) for r in rows), at_least=0.95, unit="x"
        )
        for load in ("quiet", "busy")
    ]
    real = [row for row in rows if row["name"] in gaining and max(row["quiet"]) >= 1.5]
    if found := [gain >= _FOUND_FROM for row in real for gain in row["quiet"]]:
        share = 100 * sum(found) / len(found)
        met.append(harness.target(f"gains found, {len(real)} calls", share, at_least=95, unit="%"))
        kept = [geometric_mean(row["busy"]) / geometric_mean(row["quiet"]) for row in real]
        name = "of the quiet gain, plans tuned busy keep"
        met.append(harness.target(name, 100 * geometric_mean(kept), at_least=80, unit="%"))
    if not options.filter:
        print(f"saved {harness.save('gains', rows)}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
