"""A graph that writes to its inputs leaves them as the plain call does, however it ends."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from autolayout.errors import DeclinedError
from autolayout.graph.runtime.bound import BoundGraph
from autolayout.targets.cpu.kernels import toolchain
from tests.graph.forcing import FEW, Net, forced, programs_run
from tests.operators.forcing import assert_same


def at_rows(m, x, cache, count):
    rows = torch.arange(x.shape[1]) + count
    count.add_(x.shape[1])
    cache.index_copy_(1, rows, m.layer(x))
    return m.layer(cache), count * 2


def at_a_slice(m, x, cache, count):
    cache[:, 3:5] = m.layer(x)
    return m.layer(cache[:, :5])


def at_indices(m, x, cache, count):
    cache[..., torch.stack([count + 3, count]), :] = m.layer(x)
    cache[0, count[None] + 1] = x[1, 0]
    return m.layer(cache)


def layer_by_layer(m, x, cache, count):
    """Each has its own part of one tensor."""
    x = x[0]
    for at in range(2):
        cache[at][1:3].copy_(m.layer(x))
        x = m.layer(cache[at])[:2]
    return x


def shifted(m, x, cache, count):
    cache.copy_(torch.cat([cache[:, 2:], m.layer(x)], 1))
    return m.layer(cache)


def swapped(m, x, cache, count):
    old = x.clone()
    x.copy_(cache[:, :2])
    cache[:, :2] = old
    return m.layer(old), old


def in_place(m, x, cache, count):
    x += m.layer(x)
    count += 1
    cache[:, 1:-1] *= 2
    return x.relu_(), count, m.layer(x)


def read_around(m, x, cache, count):
    before = m.layer(cache)
    cache[:, :2] = x
    return before + m.layer(cache)


def stale_view(m, x, cache, count):
    first = x[0]
    x.mul_(2)
    return m.layer(first)


def returns_a_view(m, x, cache, count):
    cache[:, :2] = m.layer(x)
    return cache[:, :3]


OURS = at_rows, at_a_slice, at_indices, layer_by_layer, shifted, swapped, in_place
AS_CAPTURED = read_around, stale_view, returns_a_view


def arguments(dtype=torch.float32, count=1):
    return [torch.randn(2, 2, 20).to(dtype), torch.randn(2, 8, 20).to(dtype), torch.tensor(count)]


def outcome(function, given):
    """Of two calls on a copy: results, arguments, and which results are arguments."""
    args, found = copy.deepcopy(given), []
    for _ in range(2):
        versions, result = [x._version for x in args], function(*args)
        results = result if type(result) is tuple else (result,)
        marks = [x._version > old for x, old in zip(args, versions, strict=True)]
        marks += [x.data_ptr() == y.data_ptr() for x in results for y in args]
        found += *(x.clone() for x in (*results, *args)), torch.tensor(marks)
    return found


def compiled(function, dtype=torch.float32):
    model = Net(function, layer=nn.Linear(20, 20)).to(dtype)
    return torch.compile(model, backend="autolayout"), model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", [*OURS, *AS_CAPTURED])
def test_inputs_end_as_in_the_plain_call(function, dtype):
    (fast, model), given = compiled(function, dtype), arguments(dtype)
    for way in FEW:
        with forced(*way) as ran:
            tolerance = 5e-5 if dtype == torch.float32 else 0.05
            assert_same(outcome(fast, given), outcome(model, given), way, tolerance)
        assert len(ran) == 2 * (function in OURS)


@pytest.mark.parametrize("function", [at_rows, shifted, swapped, in_place])
def test_the_search_writes_to_copies(function):
    (fast, model), given = compiled(function), arguments()
    with programs_run() as ran:
        assert_same(outcome(fast, given), outcome(model, given), tolerance=5e-5)
    assert ran


@pytest.mark.parametrize("function", [at_rows, at_indices, layer_by_layer, shifted, in_place])
def test_a_kernel_that_declines_at_the_end_has_no_write_happen_twice(function):
    def then_a_norm(m, x, cache, count, huge):
        return function(m, x, cache, count), nn.functional.layer_norm(huge, (20,))

    def flat(*args):
        first, last = run(*args)
        return *(first if type(first) is tuple else [first]), last

    (fast, model), given = compiled(then_a_norm), [*arguments(), 1e17 * torch.randn(20)]
    declined, real = [], BoundGraph.__call__

    def noting(program, args):
        try:
            return real(program, args)
        except DeclinedError:
            declined.append(program)
            raise

    run = model
    want = outcome(flat, given)
    with forced("in_place"), mock.patch.object(BoundGraph, "__call__", noting):
        run = fast
        assert_same(outcome(flat, given), want, tolerance=5e-5)
    # Torch's norm, without a compiler, declines nothing.
    assert len(declined) == 2 * toolchain.works()


@pytest.mark.parametrize("way", FEW, ids=str)
@pytest.mark.parametrize("function, count", [(at_rows, 7), (at_rows, -2), (at_indices, -3)])
def test_an_odd_index_means_what_it_does_in_torch(function, count, way):
    def ending(run):
        args = copy.deepcopy(given)
        try:
            run(*args)
        except (IndexError, RuntimeError) as error:
            return type(error), args[2]
        return None, args

    (fast, model), given = compiled(function), arguments(count=count)
    with forced(*way):
        (error, got), (wanted_error, want) = ending(fast), ending(model)
    assert error is wanted_error
    assert_same(got, want, tolerance=5e-5)


def test_inputs_that_come_to_overlap_are_left_to_torch():
    def call(run):
        both = torch.arange(320.0).view(2, 8, 20) / 100
        return run(both.detach()[:, :2], both, torch.tensor(0)), both

    def function(m, x, cache, count):
        cache.mul_(2)
        return m.layer(x)

    fast, model = compiled(function)
    with forced() as ran:
        fast(torch.randn(2, 8, 20).detach()[:, :2], torch.randn(2, 8, 20), torch.tensor(0))
        assert_same(call(fast), call(model), tolerance=5e-5)
    assert len(ran) == 1
