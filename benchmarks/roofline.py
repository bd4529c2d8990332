"""The least time that a contraction could take on this machine.

That is the products of the cheapest known path at the best rate of a matrix product, or the
operands and the result at memory speed, whichever takes longer.
"""

import time

import cotengra
import opt_einsum
import torch

import autolayout
from autolayout.contraction.planning.equation import parse
from benchmarks.harness import once


def fastest(call, times=3):
    return min(once(call) for _ in range(times))


class Limits:
    """The best rates seen so far. The machine's speed varies, so they are sampled repeatedly."""

    def __init__(self):
        self.flops_per_second = {"float32": 0.0, "float64": 0.0}
        self.bytes_per_second = 0.0

    def sample(self):
        for name, best in self.flops_per_second.items():
            self.flops_per_second[name] = max(best, _matrix_rate(getattr(torch, name)))
        # The better of reading and of copying, on tensors far larger than the caches.
        source, target = torch.ones(2, 1 << 26)
        seconds = min(fastest(source.sum), fastest(lambda: target.copy_(source)) / 2)
        self.bytes_per_second = max(self.bytes_per_second, source.nbytes / seconds)

    def seconds(self, work):
        computing = work["flops"] / self.flops_per_second[work["precision"]]
        return max(computing, work["bytes"] / self.bytes_per_second)

    def __str__(self):
        rates = [f"{rate / 1e9:.0f} GFLOP/s in {x}" for x, rate in self.flops_per_second.items()]
        return ", ".join([*rates, f"{self.bytes_per_second / 1e9:.0f} GB/s"])


def _matrix_rate(dtype):
    """The best of torch's, autolayout's and NumPy's matrix products."""
    a, b = torch.randn(2, 1536, 1536, dtype=dtype)
    calls = (lambda: a @ b, lambda: autolayout.einsum("ij,jk", a, b), lambda: a.numpy() @ b.numpy())
    rate = 2 * 1536**3 / min(map(fastest, calls))
    time.sleep(0.2)  # NumPy's threads spin for a while.
    return rate


def least_work(equation, operands, result):
    """Expanded dimensions cost nothing. A result that is a view has no roofline."""
    if result.untyped_storage().data_ptr() == operands[0].untyped_storage().data_ptr():
        return None
    parsed = parse(equation, tuple(x.dim() for x in operands))
    sizes = parsed.sizes([x.shape for x in operands])
    terms = [
        [label for label, n, step in zip(term, x.shape, x.stride(), strict=True) if n > 1 and step]
        for term, x in zip(parsed.terms, operands, strict=True)
    ]
    terms = ["".join(dict.fromkeys(term)) for term in terms]
    output = "".join(label for label in parsed.output if label in "".join(terms))
    shapes = [[sizes[label] for label in term] for term in terms]
    flops = 0.0
    if len(terms) > 1:
        searches = ["greedy", "dp"] if len(terms) <= 12 else ["greedy"]
        text = f"{','.join(terms)}->{output}"
        paths = [opt_einsum.contract_path(text, *shapes, shapes=True, optimize=s) for s in searches]
        tree = cotengra.array_contract_tree(terms, output, sizes, optimize="auto")
        flops = min(2 * tree.contraction_cost(), *(float(info.opt_cost) for _, info in paths))
    dtype = result.dtype
    elements = result.numel() + sum(torch.Size(shape).numel() for shape in shapes)
    return {
        "flops": float(flops) * (4 if dtype.is_complex else 1),
        "precision": "float64" if dtype.to_real() == torch.float64 else "float32",
        "bytes": elements * dtype.itemsize,
    }
