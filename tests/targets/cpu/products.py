"""Products whose weights are read in place, as programs of one layer."""

import itertools

import torch

from autolayout.hardware.devices import CPU
from autolayout.layers.convolution import IDENTITY, product_layer
from autolayout.program.builder import Builder
from autolayout.program.windows import permuted, with_ones
from autolayout.targets.cpu.routines import in_place
from autolayout.targets.lookup import HOST
from autolayout.targets.runner import Runner

DTYPES = torch.float32, torch.bfloat16, torch.float16
# Rows, terms and columns: around each width of a register, a tile and a block.
SIZES = [
    *itertools.product((1, 2, 5, 13, 70), (1, 7, 33, 301), (1, 17, 97)),
    *[(1, 4200, 35), (3, 64, 2100), (40, 5003, 50), (64, 128, 64), (300, 520, 330)],
]


def laid(weight, by_terms):
    """A matrix of columns by terms, as `Linear` holds it or else as `Conv1D` does."""
    return weight.contiguous() if by_terms else weight.T.contiguous().T


def whole_numbers(*shape, dtype=torch.float32):
    """Each dtype holds them, and float32 their products' sums, exactly."""
    return torch.randint(-9, 10, shape).to(dtype)


def product(x, weights, *finishing, activation=IDENTITY, dtype=torch.float32, variant=0):
    """A runner, which takes all these tensors in order.

    `finishing` is nothing, or a bias, a scale, a shift and a residual.
    """
    builder = Builder(HOST.copier)
    given = [builder.given(t.shape, t.stride(), t.dtype) for t in (x, *weights, *finishing)]
    matrices, rest = given[1 : 1 + len(weights)], given[1 + len(weights) :]
    whole = matrices[0]._replace(shape=(sum(map(len, weights)), x.shape[1]))
    layer = product_layer(given[0], whole, None)
    if rest:
        line = product_layer(rest[3], whole, None).x
        layer = layer._replace(bias=rest[0], scale=rest[1], shift=rest[2], residual=line)
    siblings = tuple(with_ones(each, 2, 3) for each in matrices)
    layer = layer._replace(siblings=siblings, activation=activation, dtype=dtype)
    assert in_place.suits(layer)
    return Runner(builder.finish([permuted(in_place.emit(builder, layer, variant), (4, 1))]), CPU)


def exact_cases(stored, sizes=SIZES, place=lambda weight: weight, **options):
    """Yields a runner, its arguments, and its result to the bit."""
    for (rows, terms, columns), by_terms in itertools.product(sizes, (True, False)):
        x = whole_numbers(rows, terms)
        weight = place(laid(whole_numbers(columns, terms, dtype=stored), by_terms))
        yield product(x, [weight], **options), [x, weight], x @ weight.float().T
