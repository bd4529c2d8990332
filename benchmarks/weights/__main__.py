"""Weights that are read in place, against their targets: python -m benchmarks.weights"""

import argparse
import sys

import torch

from benchmarks import harness
from benchmarks.cases import models
from benchmarks.weights import dtypes, layers, memory, release

PARTS = {
    "release": release.run,
    "dtypes": dtypes.run,
    "rows": layers.rows,
    "convolutions": layers.convolutions,
    "memory": memory.run,
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*models.SERVED, *models.OTHER_FAMILIES])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--dtypes", nargs="+", choices=dtypes.WAYS, default=list(dtypes.WAYS))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for part in options.parts:
        print(f"\n{part}", flush=True)
        with harness.empty_cache():
            PARTS[part](options)
    return harness.exit_code()


if __name__ == "__main__":
    sys.exit(main())
