"""A call that runs a kernel."""

import torch

import autolayout
from tests.contraction.like_torch import counting_launches
from tests.contraction.random_calls import assert_right

EQUATION = "bij,bj->bi"


def launches(rows=6, columns=7, batch=500, **options):
    """Make the call twice, check it, and return the kernels of the second time."""
    tensors = [torch.randn(batch, rows, columns), torch.randn(batch, columns)]
    with counting_launches() as launched:
        for _ in range(2):
            launched.clear()
            result = autolayout.einsum(EQUATION, *tensors, strategies=["compiled"], **options)
            assert_right(result, EQUATION, tensors)
    return launched
