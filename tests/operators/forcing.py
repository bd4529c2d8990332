"""Runs a function once for each candidate of its operators, with that candidate in the lead."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch

from autolayout.engine.plan import NATIVE
from autolayout.engine.tuning.race import Race
from autolayout.errors import DeclinedError, UnfitPlanError
from autolayout.operators import entry, interception
from autolayout.operators.call import OperatorCall
from autolayout.operators.search.inputs import Inputs, orders_of
from autolayout.operators.table import TABLE
from autolayout.support.tables import forget_bindings
from autolayout.torch_api.cover import Cover, pausing


class Forced:
    """Gives the `index`-th candidate of each operator every call. Nothing is checked or timed."""

    def __init__(self, index, searches):
        self.index, self.searches = index, searches
        self.most = 0  # Candidates of any one operator.
        self.ran, self.declined = set(), set()

    def bind(self, key, call, steady, cover, settings):
        try:
            described = OperatorCall(call.operator, call.args, call.kwargs, steady, cover, settings)
            site = described.site
            trial = Inputs(site, described.tensors).tensors
            orders = orders_of(site.caller()(*trial))
        except (UnfitPlanError, RuntimeError, IndexError):
            return entry.Binding(entry._plain)
        choices = []
        for strategy in site.operator.strategies:
            recipes = list(strategy.propose(site))
            if recipes and strategy.search:
                with mock.patch.object(Race, "_better", lambda _, old, new, margin: new or old):
                    recipes = list(strategy.search(site, trial, "normal")) if self.searches else []
            choices += [replace(x, results=orders).choice(strategy.name) for x in recipes]
        self.most = max(self.most, len(choices))
        choice = choices[self.index % len(choices)] if choices else NATIVE
        if (made := described.bind(choice)) is None:
            return entry.Binding(entry._plain)
        name = f"{site.operator.name}: {described.read(choice).label(choice.strategy)}"

        def run(call, tensors):
            try:
                result = made.run(*tensors) if made.is_closed else pausing(made.run, *tensors)
            except DeclinedError:
                self.declined.add(name)
                return call.plain()
            self.ran.add(name)
            return result

        return entry._bindings.remember(key, entry.Binding(run))


@contextlib.contextmanager
def forced(index=0, searches=False):
    """Every operator of the table counts as long."""
    forcing = Forced(index, searches)
    forget_bindings()
    with (
        mock.patch.object(entry, "_bind", forcing.bind),
        everything_long(),
        everywhere(),
    ):
        yield forcing
    forget_bindings()


@contextlib.contextmanager
def everywhere():
    interception.cover_everywhere(Cover(is_inner=False))
    try:
        yield
    finally:
        interception.cover_everywhere(None)


@contextlib.contextmanager
def everything_long():
    saved = {operator: operator.is_long for operator in TABLE.values()}
    for operator in saved:
        vars(operator)["is_long"] = lambda *_: True
    try:
        yield
    finally:
        for operator, is_long in saved.items():
            vars(operator)["is_long"] = is_long


def each_candidate(run, searches=False):
    """Yields the result of `run()`, and what ran and declined, until all have had their turn."""
    index, count = 0, 1
    while index < count:
        with forced(index, searches) as forcing:
            result = run()
        yield result, forcing
        index, count = index + 1, max(count, forcing.most)


def assert_same(got, want, note="", tolerance=2e-5):
    if not isinstance(want, torch.Tensor):
        assert (got is None) == (want is None), note
        for pair in zip(got or (), want or (), strict=True):
            assert_same(*pair, note, tolerance)
        return
    assert (got.shape, got.dtype, got.stride()) == (want.shape, want.dtype, want.stride()), note
    if want.is_floating_point() or want.is_complex():
        tolerance = max(tolerance, 2 * torch.finfo(want.dtype).eps)
        typical = float(want.detach().abs().nan_to_num(0, 0, 0).mean()) if want.numel() else 0
        bounds = {"rtol": tolerance, "atol": tolerance * typical}
        torch.testing.assert_close(got, want, **bounds, equal_nan=True, msg=lambda x: f"{note} {x}")
    else:
        assert torch.equal(got, want), note


def check(run, searches=False, tolerance=2e-5):
    """Returns the names of the candidates that gave a result."""
    want, ran = run(), set()
    for got, forcing in each_candidate(run, searches):
        assert_same(got, want, sorted(forcing.ran), tolerance)
        ran |= forcing.ran
    return ran
