import pytest
import torch

import autolayout
from autolayout.functions.strategies import inductor
from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.kernels.watch import WatchKernel


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """The graphs that `compiled` has captured. They run without Inductor."""
    captured = []
    monkeypatch.setattr(inductor, "backend", lambda graph, _: captured.append(graph) or graph)
    if toolchain.works():
        toolchain.load([WatchKernel()])
    monkeypatch.setenv("CXX", "sh")
    with torch.no_grad():
        yield captured


@pytest.fixture(params=["graph", "compiled"])
def strategy(request):
    return request.param


@pytest.fixture
def force(strategy):
    return lambda function: autolayout.dispatch(function, strategies=[strategy])
