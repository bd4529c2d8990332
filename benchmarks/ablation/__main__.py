"""Whether each lowering, each candidate of an operator and each fusion earns its place."""

import torch

from benchmarks.ablation import graphs, lowerings, operators
from benchmarks.einsum import arguments

PARTS = {"lowerings": lowerings, "operators": operators, "graphs": graphs}


def main():
    parser = arguments(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--effort", default="normal", help="at which lowerings are tuned")
    parser.add_argument("--verbose", action="store_true", help="print the times of each case")
    options = parser.parse_args()
    for name in options.parts:
        torch.manual_seed(0)
        PARTS[name].main(options)


if __name__ == "__main__":
    main()
