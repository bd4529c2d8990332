"""These tests need Triton, and a GPU or else Triton's interpreter on the simulated one."""

import pytest
import torch

from autolayout.targets.cuda import toolchain
from tests.devices import interpreter


@pytest.fixture(autouse=True)
def triton(device, monkeypatch):
    if toolchain.obstacle() or not (interpreter.IS_ON or torch.cuda.is_available()):
        pytest.skip("needs Triton; see `make triton-check`")
    monkeypatch.setattr(toolchain, "failures", {})
