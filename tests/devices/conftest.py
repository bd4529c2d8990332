"""These tests run on CUDA if there is any, and again on the simulator, in its own process."""

import os

import pytest
import torch

import autolayout
from autolayout.engine.spec import context
from autolayout.support.tables import forget_bindings
from tests.devices import simulator

SIMULATED = os.environ.get("SIMULATED_DEVICE") == "1"

if SIMULATED:
    simulator.install()


@pytest.fixture
def device(cache_dir):
    if SIMULATED:
        simulator.machine.reset()
    elif not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    else:
        for dtype in (torch.float32, torch.float16):  # cuBLAS allocates its arena once.
            torch.ones(64, 64, dtype=dtype, device="cuda").matrix_power(2)
    forget_bindings()
    context._machine.cache_clear()
    autolayout.configure(effort="quick", mode="frozen")
    return torch.device("sim:0" if SIMULATED else "cuda:0")


@pytest.fixture
def cuda(request):
    if SIMULATED:
        pytest.skip("needs CUDA")
    return request.getfixturevalue("device")


@pytest.fixture
def machine(request):
    if not SIMULATED:
        pytest.skip("runs in the simulator's process")
    request.getfixturevalue("device")
    return simulator.machine


@pytest.fixture
def set_precision():
    """That of float32 products on a GPU."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    yield lambda precision: setattr(settings, "fp32_precision", precision)
    settings.fp32_precision = before
