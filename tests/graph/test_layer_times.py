"""How the trials of an operator's plan become the times of a layer's methods."""

from types import SimpleNamespace

from autolayout.engine.plan import NATIVE, Decision, Status, Trial
from autolayout.graph.recipe import BY_TORCH
from autolayout.graph.search.layer_times import _times
from autolayout.operators.recipe import Recipe


def test_a_methods_size_comes_from_its_proposal():
    sizes = {"winograd": [2, 4], "mkl": [333], "packed": [0], "relayout": [0]}
    strategies = [
        SimpleNamespace(name=name, propose=lambda _, each=each: [Recipe(size=n) for n in each])
        for name, each in sizes.items()
    ]
    trials = (
        Trial("native", "native", Status.LOST, 9.0),
        Trial("winograd(4)", "winograd", Status.LOST, 4.0),
        Trial("winograd(2)", "winograd", Status.LOST, 2.0),
        Trial("mkl(300)", "mkl", Status.LOST, 3.0),  # It was tuned on other rows of the bucket.
        Trial("packed", "packed", Status.REJECTED),
        Trial("relayout", "relayout", Status.WON, 1.0),
    )
    site = SimpleNamespace(operator=SimpleNamespace(strategies=strategies))
    assert _times(site, Decision(NATIVE, "", trials), 0) == [
        ("winograd", 2, 2.0),
        ("winograd", 4, 4.0),
        ("mkl", 333, 3.0),
        (BY_TORCH, 0, 1.0),
    ]
