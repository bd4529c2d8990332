"""Small tensor networks with labels beyond torch's, and their results by opt_einsum."""

import random

import opt_einsum
import torch
from opt_einsum import get_symbol


def network(seed, count=40, dtype=torch.float64, sizes=(1, 2, 2, 3), open_labels=3):
    """A ring with chords, a label that many operands share, a diagonal and a lone sum."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    symbols = map(get_symbol, range(30, 10 * count + 100))
    terms = [""] * count
    edges = [(i, (i + 1) % count) for i in range(count)]
    edges += [(i, (i + rng.randint(2, 4)) % count) for i in range(0, count, 2)]
    singles = [(rng.randrange(count),) for _ in range(open_labels + 1)]
    labels = []
    for holders in (*edges, (0, 0), range(0, count, 5), *singles):
        labels.append(next(symbols))
        for holder in holders:
            terms[holder] += labels[-1]
    size = {label: rng.choice(sizes) for label in labels}
    tensors = [
        torch.randn([size[x] for x in term], dtype=dtype, generator=generator) for term in terms
    ]
    return f"{','.join(terms)}->{''.join(labels[::-1][:open_labels])}", tensors


def reference(equation, *tensors):
    return opt_einsum.contract(equation, *tensors, optimize="greedy")


def assert_close(found, expected, tolerance=1e-11):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()
