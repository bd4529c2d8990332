import pytest

import autolayout
from autolayout.contraction import gradients


@pytest.fixture(autouse=True)
def own_gradients(monkeypatch):
    """Most calls here are so short that torch's autograd would get them."""
    monkeypatch.setattr(gradients, "SHORT_STEP_SECONDS", 0.0)
    monkeypatch.setattr(gradients, "UNTUNED_PRODUCTS", 0)


@pytest.fixture
def frozen():
    with autolayout.configure(mode="frozen"):
        yield


@pytest.fixture
def quick():
    with autolayout.configure(effort="quick"):
        yield
