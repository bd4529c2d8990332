"""An operator's stored recipe, however it was altered, gives the plain result."""

import functools
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import autolayout
from autolayout.engine.plan import Choice
from autolayout.layers.convolution import Layer
from autolayout.operators import entry
from autolayout.operators.log import OperatorLog
from autolayout.operators.recipe import Recipe
from autolayout.operators.search.inputs import orders_of
from autolayout.targets.lookup import HOST
from tests.operators.forcing import assert_same, everything_long, everywhere
from tests.operators.table.test_layers import parameter
from tests.stored_recipes import NUMBERS, alter, with_plan

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def frozen():
    with autolayout.configure(mode="frozen"), torch.no_grad(), everything_long():
        yield


@pytest.fixture
def results(monkeypatch):
    """A list that grows whenever a candidate, and not the plain call, gives a result."""
    given, running = [], entry._running

    def counted(made):
        def run(*tensors):
            result = made.run(*tensors)
            given.append(result)
            return result

        return running(made._replace(run=run))

    monkeypatch.setattr(entry, "_running", counted)
    return given


def image(channels=16, dtype=torch.float32):
    return torch.randn(2, channels, 7, 9, dtype=dtype)


def layers(dtype):
    weight = functools.partial(parameter, dtype=dtype)
    rows, x = torch.randn(9, 24, dtype=dtype), image(dtype=dtype)
    return {
        "3x3": (F.conv2d, x, weight(16, 16, 3, 3), weight(16), 1, 1),
        "pointwise": (F.conv2d, x, weight(20, 16, 1, 1)),
        "depthwise": (F.conv2d, x, weight(16, 1, 3, 3), None, 2, 1, 1, 16),
        "addmm": (torch.addmm, weight(20), rows, weight(20, 24).T),
        "mm": (torch.mm, rows, weight(24, 20)),
    }


def calls():
    """Each is a function and its arguments, and calls one operator of the table."""
    index, settings = torch.tensor([3, 0, 3, 5]), ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    backward = aten.convolution_backward, image(), image(), torch.randn(16, 16, 3, 3), [16]
    return layers(torch.float32) | {
        "gradients": (*backward, *settings, [True, True, True]),
        "weight's gradient": (*backward, *settings, [False, True, False]),
        "bmm": (torch.bmm, torch.randn(5, 3, 4), torch.randn(5, 4, 3)),
        "integers": (torch.mm, *torch.randint(-9, 9, (2, 6, 6))),
        "max": (torch.max, image(), 1),
        "cumsum": (torch.cumsum, image(), 2),
        "softmax": (torch.softmax, image(), 1),
        "pool": (aten.max_pool2d_with_indices, image(), [2, 2]),
        "clone": (torch.Tensor.contiguous, image().transpose(1, 3)),
        "index_select": (torch.index_select, image(), 2, index),
        "in place": (lambda x, y: (x + 0).index_add_(2, index, y), image(), image()[:, :, :4]),
    }


class Planted:
    """One call, and the recipes that are proposed for it."""

    def __init__(self, monkeypatch, function, *args):
        self.plain, described = functools.partial(function, *args), []
        self.want, resolve = self.plain(), entry.resolve
        with monkeypatch.context() as patch:
            patch.setattr(
                entry, "resolve", lambda x, *rest: described.append(x) or resolve(x, *rest)
            )
            self.covered()
        self.spec, site = described[0].spec, described[0].site
        self.names = [strategy.name for strategy in site.operator.strategies]
        self.choices = [
            replace(recipe, results=orders_of(self.want)).choice(strategy.name)
            for strategy in site.operator.strategies
            for recipe in strategy.propose(site)
        ]

    def covered(self):
        log = OperatorLog()
        with everywhere():
            return log.record(self.plain), log.plans

    def run(self, choice):
        """Returns the result, and whether the plan was refused, which needs a warning."""
        (got, plans), warned = with_plan(self.spec, choice, self.covered)
        is_refused = plans[self.spec].decision.reason != "planted"
        assert warned or not is_refused, choice
        return got, is_refused


def altered(rng, choice, names):
    recipe = dict(choice.recipe)
    ranks = [len(order or ()) for order in recipe["results"]]

    def order(rank):
        return None if rng.random() < 0.15 else rng.sample(range(rank), rank)

    def contraction():
        steps = [{"lowering": rng.choice(["gemm", "multiply", "reduce"]), "pack": number()}]
        inner = rng.choice([{}, {"path": [[0, 1]], "steps": steps}, {"split": {"i": number()}}])
        return {"strategy": rng.choice(["native", "lowered", "chunked", "eval"]), "recipe": inner}

    def number():
        return rng.choice(NUMBERS)

    makers = {"axis": number, "size": number, "contraction": contraction, "other": number}
    makers["compiled"] = lambda: rng.random() < 0.5
    makers["order"] = lambda: order(rng.choice([*ranks, 4, 5]))
    makers["tuned_on"] = lambda: {"self": {"shape": [number()], "strides": [1], "dtype": "load"}}
    makers["results"] = lambda: rng.choice(
        [[order(rank) for rank in ranks], [order(rng.randrange(6)) for _ in range(number() % 4)]]
    )
    for _ in range(rng.randint(1, 2)):
        alter(rng, recipe, makers)
    if choice.strategy == "einsum" and "contraction" not in recipe:
        recipe["contraction"] = contraction()
    return Choice(rng.choice([*names, "eval"]) if rng.random() < 0.2 else choice.strategy, recipe)


def laid_out_like(got, want):
    if isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor):
        return torch.empty_like(want).copy_(got) if got.shape == want.shape else got
    return list(map(laid_out_like, got, want)) if isinstance(got, tuple) else got


@pytest.mark.parametrize("name", calls())
def test_altered_recipes(name, monkeypatch, results):
    rng, call, refusals = random.Random(name), Planted(monkeypatch, *calls()[name]), 0
    for _ in range(60):
        sound = rng.choice(call.choices)
        choice = altered(rng, sound, call.names)
        got, is_refused = call.run(choice)
        # The plain call's orders are known only from the plan, so other ones give other strides.
        if choice.recipe["results"] != sound.recipe["results"]:
            got = laid_out_like(got, call.want)
        assert_same(got, call.want, choice, tolerance=5e-5)
        refusals += is_refused
    assert refusals and results


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["3x3", "depthwise", "mm"])
def test_methods_decline_half_precision_or_are_right(name, dtype, monkeypatch):
    call = Planted(monkeypatch, *layers(dtype)[name])
    for method in HOST.lowerings[Layer]:
        for compiled, size in [(False, 0), (False, 9), (True, 0), (True, 2), (True, 4)]:
            choice = Recipe(compiled, size=size, results=orders_of(call.want)).choice(method)
            got, is_refused = call.run(choice)
            assert not is_refused
            assert_same(got, call.want, choice)
