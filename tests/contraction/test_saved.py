"""An operand may change before the backward pass wherever torch allows that."""

import functools
import random

import pytest
import torch
from torch.autograd import grad, gradgradcheck
from torch.testing import assert_close

import autolayout
from autolayout.contraction import saved
from autolayout.engine.spec.tensors import layout_in_spec
from tests.contraction.random_calls import binder_of, random_call, strided

pytestmark = pytest.mark.usefixtures("frozen")

ours = functools.partial(autolayout.einsum, strategies=["lowered"])


def saved_by_torch(equation, tensors):
    """For each operand, whether torch's graph holds its memory."""
    held = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x) or x, lambda x: x):
        torch.einsum(equation, *tensors)
    storages = {x.untyped_storage().data_ptr() for x in held}
    return [x.untyped_storage().data_ptr() in storages for x in tensors]


def test_exactly_the_operands_that_torch_does_not_hold_are_copied():
    rng, counts = random.Random(0), [0, 0]
    for _ in range(400):
        equation, tensors = random_call(rng, torch.float32, rng.randint(2, 4), max_volume=500)
        for tensor in rng.sample(tensors, rng.randint(1, len(tensors))):
            tensor.requires_grad_()
        needs = [x.requires_grad for x in tensors]
        copied = saved.to_copy(binder_of(equation, tensors), needs)
        for i, is_held in enumerate(saved_by_torch(equation, tensors)):
            if sum(needs) > needs[i]:
                counts[is_held] += 1
                assert (i in copied) != is_held, (equation, [x.shape for x in tensors], needs, i)
    assert min(counts) > 100


@pytest.mark.parametrize(
    ("equation", "shapes", "autocast"),
    [
        ("bti,io->bto", [(4, 5, 6), (6, 7)], True),
        ("bqhd,bkhd->bhqk", [(2, 5, 3, 4), (2, 6, 3, 4)], False),
        ("bti,io->bo", [(4, 5, 6), (6, 7)], False),
        ("ij,jk,kl->il", [(2, 9), (9, 3), (3, 8)], False),
    ],
    ids=["cast", "reshaped", "summed", "multiplied"],
)
@pytest.mark.parametrize("write", ["torch", "numpy", "inference"])
def test_an_operand_may_be_overwritten(equation, shapes, autocast, write):
    *given, last = [torch.randint(-2, 3, shape).float() for shape in shapes]
    last.requires_grad_()

    def gradient(einsum):
        with torch.inference_mode(write == "inference"):
            first = given[0].clone()
        with torch.autocast("cpu", enabled=autocast):
            result = einsum(equation, first, *given[1:], last)
        first.zero_() if write == "torch" else first.numpy().fill(0)
        return grad(result.float().sum(), last)

    assert_close(gradient(ours), gradient(torch.einsum), rtol=0, atol=0)


def test_a_gradient_of_a_gradient_passes_through_the_copies():
    tensors = [torch.randn(2, 2, 2, 2, dtype=torch.cdouble, requires_grad=True) for _ in "qk"]
    assert gradgradcheck(lambda q, k: ours("bqhd,bkhd->bhqk", q, k.conj()), tensors, fast_mode=True)


def test_a_copy_has_the_values_and_the_spec_of_its_operand():
    rng = random.Random(1)
    for _ in range(200):
        shape = [rng.choice((1, 2, 5, 30)) for _ in range(rng.randint(0, 3))]
        x = strided(rng, shape, rng.choice((torch.float32, torch.complex64)))
        copy = saved.copy_of(x)
        assert torch.equal(copy, x) and copy.data_ptr() != x.data_ptr()
        assert layout_in_spec(shape, copy.stride()) == layout_in_spec(shape, x.stride())
        assert copy.is_conj() == x.is_conj()


def test_the_memory_of_a_copy_is_used_again_only_after_its_backward_pass():
    q = torch.ones(2, 1, 2, 128, requires_grad=True)
    keys = [torch.full((2, 512, 2, 128), x) for x in (1.0, 2.0, 3.0)]
    first, second = (ours("bqhd,bkhd->bhqk", q, k).sum() for k in keys[:2])
    assert (grad(second, q)[0] == 1024).all()
    third = ours("bqhd,bkhd->bhqk", q, keys[2]).sum()
    assert (grad(first, q)[0] == 512).all() and (grad(third, q)[0] == 1536).all()
    address = saved.copy_of(keys[0], recycle=True).data_ptr()
    other = torch.empty_like(keys[0])
    assert saved.copy_of(keys[1], recycle=True).data_ptr() == address != other.data_ptr()
