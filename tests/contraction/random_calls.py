"""Seeded random contractions, and their results in double precision."""

import math
import string

import torch

from autolayout.contraction.arguments import Options
from autolayout.contraction.describe import describe, make_binder
from autolayout.contraction.planning.equation import parse

SMALL = (1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 17)
TRIES = 500  # A search for calls of some kind fails after so many.


def strided(rng, shape, dtype):
    """Noise in a random dimension order, sometimes with gaps, an offset or an expansion."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else range(len(shape))
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        if rng.random() < 0.07:
            continue
        step = step * rng.choice((1, 1, 1, 1, 1, 1, 2)) + (rng.random() < 0.08)
        strides[dim] = step
        step *= max(shape[dim], 1)
    offset = rng.choice((0, 0, 3))
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    if dtype.is_floating_point or dtype.is_complex:
        flat = torch.randn(step + offset, dtype=dtype, generator=generator)
    else:
        flat = torch.randint(0, 4, (step + offset,), generator=generator).to(dtype)
    tensor = flat.as_strided(shape, strides, offset)
    return tensor.conj() if dtype.is_complex and rng.random() < 0.2 else tensor


def random_call(rng, dtype, operands=None, sizes=SMALL, labels=None, max_volume=200_000):
    """An equation and its operands, with diagonals and broadcast dimensions now and then."""
    letters = rng.sample(string.ascii_letters, labels or rng.randint(1, 6))
    size = {letter: rng.choice(sizes) for letter in letters}
    while math.prod(size.values()) > max_volume:
        size[max(size, key=size.get)] //= 2
    terms, tensors = [], []
    for _ in range(operands or rng.choice((1, 2, 2, 2, 3, 4))):
        term = [letter for letter in rng.sample(letters, len(letters)) if rng.random() < 0.65]
        own = {letter: 1 if rng.random() < 0.05 else size[letter] for letter in term}
        if term and rng.random() < 0.08 and math.prod(own.values()) < 2000:
            term.insert(rng.randrange(len(term)), rng.choice(term))
        terms.append("".join(term))
        tensors.append(strided(rng, [own[letter] for letter in term], dtype))
    used = sorted(set("".join(terms)))
    output = [letter for letter in rng.sample(used, len(used)) if rng.random() < 0.6]
    return f"{','.join(terms)}->{''.join(output)}", tensors


def binder_of(equation, tensors, **options):
    parsed = parse(equation, tuple(tensor.dim() for tensor in tensors))
    return make_binder(parsed, tuple(map(describe, parsed.terms, tensors)), Options(**options))


def live_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_right(result, equation, tensors):
    """Within the textbook bound: a few roundings, relative to the sum of absolute products."""
    dtype = result.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        assert torch.equal(result, torch.einsum(equation, *tensors)), equation
        return
    wide = torch.complex128 if dtype.is_complex else torch.float64
    exact = torch.einsum(equation, *[tensor.detach().to(wide) for tensor in tensors])
    bound = torch.einsum(equation, *[tensor.detach().abs().double() for tensor in tensors])
    info = torch.finfo(dtype)
    roundings = len(tensors) if dtype.itemsize == 2 else 8 * len(tensors)
    allowed = roundings * info.eps * (bound + info.tiny)
    assert result.shape == exact.shape, equation
    error = (result.detach().to(wide) - exact).abs()
    assert (error <= allowed).all(), f"{equation}: off by up to {error.max()}"
