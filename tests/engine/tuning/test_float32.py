"""The run in float32 by which results in 16 bits are judged."""

import copy

import pytest
import torch
from torch import nn

from autolayout.engine.tuning.float32 import in_float32, is_as_close


@pytest.mark.parametrize("trains", [False, True])
def test_a_model_in_16_bits_gives_the_result_of_float32(trains):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    model, x = model.bfloat16().train(trains), torch.randn(2, 3, 6, 6).bfloat16()
    wide, writes = copy.deepcopy(model).float(), model[1].running_mean._version
    with torch.no_grad(), in_float32():
        got = model(x)
    torch.testing.assert_close(got, wide(x.float()))
    torch.testing.assert_close(model[1].running_mean, wide[1].running_mean.bfloat16())
    assert trains or model[1].running_mean._version == writes


def test_autocast_keeps_no_wide_weight_for_later():
    layer, x = nn.Linear(30, 30), torch.randn(4, 30)
    with torch.autocast("cpu"):
        with in_float32():
            got = layer(x)
        assert layer(x).dtype == torch.bfloat16
    torch.testing.assert_close(got, layer(x))


def test_only_what_is_as_close_as_the_plain_call_passes():
    exact, error = torch.randn(2, 1000)
    plain = exact + 0.05 * error
    assert is_as_close(exact, plain, exact) and is_as_close(exact - 0.05 * error, plain, exact)
    assert not is_as_close(exact + 0.1 * error, plain, exact)
    assert not is_as_close(exact.index_fill(0, torch.tensor(0), torch.nan), plain, exact)
    assert not is_as_close(exact, exact + 3 * error, exact)  # There the 16 bits are the point.
