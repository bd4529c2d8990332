"""The data and the comparison that the differential tests rely on."""

import math

import pytest
import torch

from tests.data_kinds import FINITE_KINDS, KINDS, assert_same_elements, like, sum_of_terms


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex64])
def test_data_is_seeded_and_laid_out_like_its_model(dtype):
    base = torch.empty(4, 6, 10, dtype=dtype)
    for model in (base.permute(2, 0, 1), base[:, ::2, :1].expand(4, 3, 5), base[0, 0, 0], base[:0]):
        for kind in KINDS:
            made = like(model, kind)
            assert (made.shape, made.stride(), made.dtype) == (model.shape, model.stride(), dtype)
            assert_same_elements(made, like(model, kind), roundings=0, signed_zeros=True)
            assert bool(made.isfinite().all()) == (kind in FINITE_KINDS or not made.numel())


@pytest.mark.parametrize(
    ("place", "value"), [(0, 1e-30), (1, 1.001e-9), (2, math.nan), (3, 0.0), (4, -math.inf)]
)
def test_one_wrong_element_is_found_beside_large_ones(place, value):
    plain = torch.tensor([0.0, 1e-9, 1e20, math.nan, math.inf])
    got = plain.clone()
    got[place] = value
    with pytest.raises(AssertionError, match="1 of 5 elements"):
        assert_same_elements(got, plain)


def test_a_sum_that_cancels_is_judged_by_its_terms():
    x, ones = torch.tensor([1e8, 1.0, -1e8]), torch.ones(3)
    got, plain = torch.tensor(0.0), torch.tensor(1.0)
    assert_same_elements(got, plain, terms=sum_of_terms(torch.dot, x, ones))
    with pytest.raises(AssertionError, match="rounding"):
        assert_same_elements(got, plain)
