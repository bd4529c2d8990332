import math

import pytest
import torch

from autolayout.graph.reading import graphs


@pytest.fixture(autouse=True)
def serving(shared_kernels, plain_programs):
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def as_a_model(monkeypatch):
    """A graph without layers is read for the kernels of models too, and not fused into nests."""
    monkeypatch.setattr(graphs, "_FEWEST_FUSED", math.inf)
