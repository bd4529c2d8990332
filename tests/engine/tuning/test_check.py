import pytest
import torch

from autolayout.engine.tuning.check import mismatch, tolerance
from autolayout.engine.tuning.noise import noise_like
from autolayout.support.strides import span


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64])
def test_another_order_of_summation_passes_and_a_wrong_sum_does_not(dtype):
    a, b = torch.randn(40, 512, dtype=dtype), torch.randn(512, 30, dtype=dtype)
    assert mismatch(a.flip(1) @ b.flip(0), a @ b, 512) is None
    assert "values differ" in mismatch(a[:, 8:] @ b[8:], a @ b, 512)


def test_the_tolerance_follows_dtype_and_length():
    assert tolerance(torch.float64, 9) < tolerance(torch.float32, 9) < tolerance(torch.float32, 900)


def test_one_wrong_element_in_a_large_strided_tensor_is_found():
    expected = torch.randn(700, 300).T
    actual = expected.contiguous()
    actual[-1, -1] += 0.01
    assert mismatch(actual, expected, 1) is not None


def test_nans_and_infinities_must_be_in_the_same_places():
    values = torch.tensor([1.0, float("nan"), float("inf")])
    assert mismatch(values.clone(), values, 1) is None
    assert mismatch(values.nan_to_num(), values, 1) is not None
    assert mismatch(values + 1, values, 1) is not None


def test_integers_shapes_and_dtypes_must_be_equal():
    values = torch.tensor([10**9, 0])
    assert "values" in mismatch(values + 1, values, 10**6)
    assert "shape" in mismatch(values[None], values, 1)
    assert "dtype" in mismatch(values.int(), values, 1)


@pytest.mark.parametrize("like", [torch.ones(4, 6)[:, ::2], torch.ones(3).expand(5, 3).long()])
def test_noise_has_the_layout_and_leaves_the_generator(like):
    state = torch.get_rng_state()
    noise = noise_like(like, 1)
    assert (noise.stride(), noise.dtype, span(noise)) == (like.stride(), like.dtype, span(like))
    assert torch.equal(noise, noise_like(like, 1)) and not torch.equal(noise, like)
    assert torch.equal(torch.get_rng_state(), state)
