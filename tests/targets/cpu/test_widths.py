"""The routines with the registers of other CPUs. The compiler splits or pads their vectors."""

import pytest
import torch

from autolayout.targets.cpu.routines import geometry, routine
from tests.operators.forcing import check
from tests.operators.table.test_layers import random_convolution, with_gradients


@pytest.mark.parametrize(
    "registers", [(32, 64), (16, 32), (32, 16)], ids=["avx512", "avx2", "neon"]
)
def test_convolutions_and_scans(registers, monkeypatch):
    for module in (routine, geometry):
        monkeypatch.setattr(module, "registers", lambda: registers)
    routine.tiled.cache_clear()
    try:
        ran, volume = set(), torch.randn(5, 9, 37)
        for seed in range(300, 340):
            x, *rest = random_convolution(seed)
            ran |= check(with_gradients(torch.convolution, x.requires_grad_(), *rest))
        ran |= check(lambda: [volume.cummax(1), volume.argmin(0), volume.cumsum(1)])
    finally:
        routine.tiled.cache_clear()
    wanted = {"convolution: packed", "convolution: winograd(4)", "convolution: depthwise"}
    assert ran >= wanted | {"convolution_backward: winograd", "cummax: across"}
