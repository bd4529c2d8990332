"""Fixtures that force each strategy in turn, since a test in which `native` wins proves nothing."""

import functools

import pytest
import torch

import autolayout
from autolayout.functions.strategies import STRATEGIES


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    """Which candidate is faster does not matter here, so one round of timing will do."""
    from autolayout.engine.tuning.race import Race

    run = Race.run
    monkeypatch.setattr(Race, "run", lambda self, seconds=1e9, rounds=1: run(self, seconds, 1))


@pytest.fixture(autouse=True)
def graphs(request, monkeypatch):
    """The graphs compiled so far. Unless a test asks for `inductor`, no C++ is generated."""
    compiled = []
    if "inductor" in request.fixturenames:
        return compiled
    from torch._dynamo.backends.registry import lookup_backend

    from autolayout.functions.strategies import inductor

    def backend(graph, inputs):
        compiled.append(graph)
        return lookup_backend("aot_eager" if "aot" in request.fixturenames else "eager")(
            graph, inputs
        )

    monkeypatch.setattr(inductor, "backend", backend)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setenv("CXX", "sh")
    return compiled


@pytest.fixture
def aot():
    """Compile backward too."""


@pytest.fixture
def inductor():
    """The real Inductor."""
    from autolayout.targets.lookup import HOST

    if reason := HOST.inductor_obstacle():
        pytest.skip(reason)


@pytest.fixture(params=STRATEGIES)
def strategy(request):
    return request.param


@pytest.fixture(params=[name for name, strategy in STRATEGIES.items() if strategy.copies])
def layout_strategy(request):
    return request.param


@pytest.fixture
def forced(strategy):
    """`dispatch`, with only one strategy allowed to win."""
    return lambda function, **options: autolayout.dispatch(
        function, strategies=[strategy], **options
    )


@pytest.fixture
def image():
    """Makes a batch of images in an order that every layout strategy has to copy."""
    return lambda n=2, c=4, h=6, w=5: torch.randn(n, c, w, h).transpose(2, 3)
