"""The operators on integers and booleans, of which models make masks and positions."""

import operator
import random

import pytest
import torch
from torch import nn

import autolayout
from tests.graph.forcing import Net, check, forced, launched
from tests.marks import needs_compiler
from tests.operators.forcing import assert_same

pytestmark = needs_compiler

NAMES = "add", "mul", "and_", "or_", "xor", "eq", "ne", "lt", "le", "gt", "ge"
BINARY = [getattr(operator, name) for name in NAMES]


def beside_a_layer(function):
    parts = {"layer": nn.Linear(4, 4), "row": torch.ones(1, 4)}
    return Net(lambda m, *args: (function(*args), m.layer(m.row))[0], **parts)


def numbers(*shape):
    """With ties, and with values that overflow or that a float cannot hold."""
    pool = torch.tensor([0, 1, -1, 2, 256, 2**32, 2**53 + 1, 2**63 - 1, -(2**63)])
    return pool[torch.randint(len(pool), shape)]


@pytest.mark.parametrize("width", [2, 13, 300])
def test_each_operator_on_any_strides(width):
    def function(a, b, flags):
        truths = [x(flags, a > 0) for x in BINARY] + [a - b, a - 7]
        mixed = [x(a, y) for x in BINARY for y in (b, flags, 256, True)]
        return (
            *truths,
            *mixed,
            ~a,
            ~flags,
            a.bool(),
            a.float(),
            flags.long(),
            flags.to(torch.float32),
        )

    a, b = numbers(width, 2, 3).permute(1, 2, 0), numbers(3, 2 * width)[:, ::2]
    with launched() as kernels:
        assert not check(beside_a_layer(function), a, b, numbers(2, 1, width) > 0).left
    assert "integers" in kernels


def test_more_dimensions_than_the_kernel_has():
    a = numbers(2, 3, 2, 3, 2)
    check(beside_a_layer(lambda a, b: a + b), a, a.permute(4, 3, 2, 1, 0).clone())


def mask_and_positions(mask, table):
    """As transformers makes them."""
    batch, length = mask.shape
    rows, columns = torch.arange(batch)[:, None, None], torch.arange(length)[None, None]
    seen = columns.new_ones((), dtype=torch.bool) & mask.bool()[rows, columns]
    causal = seen & (columns <= torch.arange(3, 3 + length)[None, :, None] - 3)
    backward = torch.arange(length - 1, -1, -1).expand(batch, -1)
    return causal, table.gather(1, backward), table[0][backward], torch.arange(length) * length


def test_a_mask_needs_no_operator_of_torch_at_any_size():
    model, sizes, table = beside_a_layer(mask_and_positions), random.Random(0), numbers(9, 400)
    fast = autolayout.dispatch(model, strategies=["graph"])
    with forced() as ran:
        for _ in range(12):
            mask = numbers(sizes.randint(2, 8), sizes.randint(2, 300))
            ran.clear()
            assert_same(fast(mask, table), model(mask, table))
            assert ran and not ran[-1].calls_torch


@pytest.mark.parametrize("index", [-1, 5])
@pytest.mark.parametrize("take", [lambda x, at: x[at], lambda x, at: x.gather(0, at)])
def test_an_odd_index_means_what_it_does_in_torch(take, index):
    def outcome(function):
        try:
            return function(x, torch.tensor([0, index])).tolist()
        except (IndexError, RuntimeError) as error:
            return type(error)

    model, x = beside_a_layer(take), numbers(5)
    compiled = torch.compile(model, backend="autolayout")
    with forced() as ran:
        compiled(x, torch.tensor([0, 4]))
        assert outcome(compiled) == outcome(model) and len(ran) == 1


@pytest.mark.parametrize("function", [lambda x: (x > 0) - 1, lambda x: x - True])
def test_what_torch_refuses_is_refused(function):
    with forced(), pytest.raises(RuntimeError, match="bool tensor"):
        torch.compile(beside_a_layer(function), backend="autolayout")(numbers(4))
