import itertools

import pytest
import torch

from autolayout.hardware.allocation import copy_strided, empty_strided
from autolayout.support.strides import dense_strides, order_of


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_copy_has_the_values_and_the_strides(order):
    source = torch.randn(70, 33, 130)
    strides = dense_strides(source.shape, order)
    copy = copy_strided(source, strides)
    assert torch.equal(copy, source)
    assert copy.stride() == strides
    assert order_of(copy.shape, copy.stride()) == order


def test_a_copy_is_differentiable_twice():
    source = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: copy_strided(x, (1, 3)) ** 2, source)


def test_a_tensor_in_huge_pages_is_an_ordinary_one():
    tensor = empty_strided((2048, 1024), (1, 2048), torch.float32, torch.device("cpu")).fill_(2)
    assert tensor.resize_(1 << 22)[: 1 << 21].eq(2).all()
