"""Gradients of any order are torch's."""

import functools
import random

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, checkpoint

import autolayout
from autolayout.contraction import gradients, short_steps
from tests.contraction.like_torch import STRATEGIES, every_strategy
from tests.contraction.random_calls import random_call, strided

pytestmark = pytest.mark.usefixtures("frozen")

TINY = (1, 2, 2, 3, 4)
CALLS = [
    ("ij,jk->ik", [(2, 3), (3, 2)]),
    ("iij,jk->ki", [(2, 2, 3), (3, 2)]),
    ("bij,bjk->bi", [(1, 2, 3), (2, 1, 2)]),
    ("ij,jk,kl->il", [(2, 2)] * 3),
    ("...i,,i->...", [(2, 1, 3), (), (3,)]),
    ("ii->", [(3, 3)]),
    ("ij->j", [(2, 3)]),
]


def leaves(shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def two_orders(einsum, equation, tensors):
    """The gradients of a loss, and those of a penalty on them."""
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    result = einsum(equation, *tensors)
    first = grad((result * result.conj() + result).real.sum(), wanted, create_graph=True)
    return first, grad(sum((x * x.conj() + x).real.sum() for x in first), wanted)


@every_strategy
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_random_calls(dtype, strategy):
    rng = random.Random(f"{dtype} {strategy}")
    ours = functools.partial(autolayout.einsum, strategies=[strategy])
    for _ in range(30):
        equation, tensors = random_call(rng, dtype, sizes=TINY, max_volume=200)
        for tensor in rng.sample(tensors, rng.randint(1, len(tensors))):
            tensor.requires_grad_()
        assert_close(
            two_orders(ours, equation, tensors), two_orders(torch.einsum, equation, tensors)
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(("equation", "shapes"), CALLS)
def test_against_finite_differences(equation, shapes, dtype):
    function = functools.partial(autolayout.einsum, equation, strategies=["lowered"])
    tensors = leaves(shapes, dtype)
    options = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(function, tensors, check_forward_ad=True, **options)
    assert gradgradcheck(function, tensors, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(("equation", "shapes"), CALLS)
@pytest.mark.parametrize("alone", [False, True])
def test_batched_gradients(equation, shapes, dtype, alone):
    tensors = leaves(shapes, dtype)
    if alone:
        tensors[1:] = [tensor.detach() for tensor in tensors[1:]]
    wanted = tensors[:1] if alone else tensors
    result, expected = autolayout.einsum(equation, *tensors), torch.einsum(equation, *tensors)
    rows = torch.randn(3, *result.shape, dtype=dtype)
    theirs = grad(expected, wanted, rows, is_grads_batched=True)
    assert_close(grad(result, wanted, rows, is_grads_batched=True, retain_graph=True), theirs)
    assert_close(torch.vmap(lambda row: grad(result, wanted, row))(rows), theirs)


def test_vectorised_hessian_can_be_differentiated():
    (x,) = leaves([(3, 3)])

    def third_order(einsum):
        hessian = torch.autograd.functional.hessian(
            lambda x: einsum("ij,jk,kl->il", x, x, x).sin().sum(),
            x,
            create_graph=True,
            vectorize=True,
        )
        return hessian, grad(hessian.square().sum(), x)

    assert_close(third_order(autolayout.einsum), third_order(torch.einsum))


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,ji->", "ij,jk,ki->j"])
def test_the_same_tensor_several_times(equation):
    tensors = leaves([(3, 3)]) * len(equation.split(","))
    assert_close(
        two_orders(autolayout.einsum, equation, tensors),
        two_orders(torch.einsum, equation, tensors),
    )


@pytest.mark.parametrize("equation", ["i,j->ij", "i,i->i", "i,j->j", "i,j,k->ijk"])
@pytest.mark.parametrize("other", [torch.float32, torch.complex128, torch.int64, torch.bool])
def test_mixed_dtypes(equation, other):
    rng = random.Random(0)
    tensors = [strided(rng, (3,), other) for _ in equation.split(",")]
    tensors[0].requires_grad_(other.is_floating_point or other.is_complex)
    tensors[1:2] = leaves([(3,)])
    ours = two_orders(autolayout.einsum, equation, tensors)
    theirs = two_orders(torch.einsum, equation, tensors)
    assert_close(ours, theirs, rtol=1e-5, atol=1e-5)  # Torch takes some steps in float32.


@every_strategy
def test_the_result_and_the_gradients_can_be_changed_in_place(strategy):
    def gradients(einsum):
        torch.manual_seed(0)
        tensors = leaves([(3, 4), (4, 5), (2, 3)])
        for _ in range(2):
            einsum("ij,jk,li->ki", *tensors).mul_(2).relu_().sum().backward()
        assert [tensor.grad.stride() for tensor in tensors] == [(4, 1), (5, 1), (3, 1)]
        return [tensor.grad.add_(1) for tensor in tensors]

    ours = functools.partial(autolayout.einsum, strategies=[strategy])
    assert_close(gradients(ours), gradients(torch.einsum))


def test_changing_a_saved_operand_is_an_error():
    x, y = leaves([(3, 3)] * 2)
    hidden = x * 1
    result = autolayout.einsum("ij,jk", hidden, y)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_an_operand_that_no_gradient_needs_may_change():
    (x,), y = leaves([(3, 3)]), torch.randn(3, 3, dtype=torch.float64)
    hidden = x * 1
    hidden += autolayout.einsum("ij,jk", hidden, y)
    assert_close(grad(hidden.sum(), x), grad((x + x @ y).sum(), x))


def test_empty_operands():
    x, y = leaves([(2, 0), (0, 3)])
    assert_close(grad(autolayout.einsum("ij,jk", x, y).sum(), [x, y]), (x, y))


@every_strategy
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(backward_inside, strategy):
    # Small whole numbers are exact in bfloat16.
    x, y = [torch.randint(-2, 3, shape).float().requires_grad_() for shape in [(5, 6), (6, 7)]]
    with torch.autocast("cpu", torch.bfloat16):
        result = autolayout.einsum("ij,jk->ik", x, y, strategies=[strategy])
    assert result.dtype == torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16, enabled=backward_inside):
        gradients = grad(result.sum(), [x, y])
    assert_close(gradients, grad((x @ y).sum(), [x, y]), rtol=0, atol=0)


def test_a_backward_pass_under_autocast_does_not_change_later_calls():
    x, y = leaves([(2, 1, 3, 4), (2, 1, 4, 5)], torch.float32)
    weights = torch.randn(2, 3, 5)
    expected = grad(torch.einsum("qxrs,qxst->qrt", x, y), [x, y], weights)
    result = autolayout.einsum("qxrs,qxst->qrt", x, y)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(grad(result, [x, y], weights, retain_graph=True), expected)
    assert_close(grad(result, [x, y], weights), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_while_tuning(reentrant):
    tensors = leaves([(6, 6)] * 3)
    expected = grad(torch.einsum("ij,jk,kl->il", *tensors).sin().sum(), tensors)

    def block(*tensors):
        return autolayout.einsum("ij,jk,kl->il", *tensors).sin()

    before = autolayout.stats().tuned
    with autolayout.configure(mode="tune", effort="quick"):
        checkpoint(block, *tensors, use_reentrant=reentrant).sum().backward()
    assert autolayout.stats().tuned > before + 1
    assert_close(tuple(tensor.grad for tensor in tensors), expected)


def test_checkpointing_may_recompute_under_another_plan():
    tensors = leaves([(6, 6)] * 3)
    strategies = iter(["native", "chunked"])

    def block(*tensors):
        return autolayout.einsum("ij,jk,kl->il", *tensors, strategies=next(strategies)).sin()

    assert_close(
        grad(checkpoint(block, *tensors, use_reentrant=False).sum(), tensors),
        grad(torch.einsum("ij,jk,kl->il", *tensors).sin().sum(), tensors),
    )


@pytest.mark.parametrize("modes", [("off", "frozen"), ("frozen", "off")])
def test_a_checkpoint_notices_when_torch_makes_only_one_of_its_passes(modes):
    tensors = leaves([(4, 4, 4)] * 2)

    def block(*tensors):
        return autolayout.einsum("bij,bjk->bik", *tensors).sin()

    with autolayout.configure(mode=modes[0]):
        result = checkpoint(block, *tensors, use_reentrant=False)
    with autolayout.configure(mode=modes[1]), pytest.raises(CheckpointError):
        result.sum().backward()


@pytest.mark.parametrize("lasting", [False, True])
def test_a_checkpoint_may_outlive_the_block_of_a_patch(lasting, request):
    tensors = leaves([(4, 4, 4)] * 2)

    def block(*tensors):
        return torch.einsum("bij,bjk->bik", *tensors)

    expected = grad(block(*tensors).sum(), tensors)
    if lasting:
        request.addfinalizer(autolayout.patch().__exit__)
    with autolayout.patch():
        result = checkpoint(block, *tensors, use_reentrant=False)
    assert ("Contraction" in result.grad_fn.name()) == lasting
    assert_close(grad(result.sum(), tensors), expected)


def test_gradients_are_tuned_without_a_trace():
    x, y = leaves([(5, 9), (9, 17)])
    seen = []
    x.register_hook(seen.append)
    with autolayout.configure(mode="tune", effort="quick"):
        result = autolayout.einsum("ij,jk->ik", x, y)
    assert (x.grad, y.grad, seen) == (None, None, [])
    before = autolayout.stats().tuned
    result.backward(torch.ones_like(result))
    assert autolayout.stats().tuned == before + 2
    assert len(seen) == 1
    assert_close((x.grad, y.grad), grad((x @ y).sum(), [x, y]))


def test_grad_modes_do_not_share_a_binding():
    x, y = leaves([(3, 3)] * 2)
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            result, expected = autolayout.einsum("ij,jk", x, y), x @ y
        assert result.requires_grad == expected.requires_grad
        assert result.is_inference() == expected.is_inference()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_zeros_without_memory(strategy):
    """The gradient of `sgn` is such a tensor, and a kernel must not read from it."""
    x, y = torch.randn(2, 20, 5, 5)
    (zeros,) = grad(x.requires_grad_().sgn().sum(), x)
    with autolayout.configure(mode="tune", effort="quick"):
        result = autolayout.einsum("bij,bij->bi", x, y, strategies=[strategy])
        assert not grad(result.sgn().sum(), x)[0].any()
        result = autolayout.einsum("bij,bij->bi", zeros[1:], y[1:], strategies=[strategy])
    assert_close(result, torch.zeros(19, 5))


def test_a_short_call_has_torchs_own_backward_pass(frozen, monkeypatch):
    monkeypatch.setattr(short_steps, "SECONDS", 2e-5)
    x, w = torch.randn(4, 5, requires_grad=True), torch.randn(5, 6)
    results = [f("ij,jk->ki", x, w) for f in (autolayout.einsum, torch.einsum)]
    assert results[0].grad_fn.name() == results[1].grad_fn.name()
    assert autolayout.einsum("ij,jk->ki", x, w, layout="contiguous").is_contiguous()
    assert (
        "Contraction"
        in autolayout.einsum("ij,jk", x.repeat(99, 99), w.repeat(99, 99)).grad_fn.name()
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_intermediates_are_kept(dtype, frozen, monkeypatch):
    monkeypatch.setattr(gradients, "_KEPT_FROM_SECONDS", 0.0)
    shapes = [(3, 4), (4, 5, 1), (5, 3), (3, 2)]
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]

    def call(*operands):
        return autolayout.einsum("ab,bcz,cd,de->eza", *operands)

    found, expected = call(*tensors), torch.einsum("ab,bcz,cd,de->eza", *tensors)
    torch.testing.assert_close(found, expected)
    assert found.squeeze().stride() == expected.squeeze().stride()
    assert len(found.grad_fn.saved_tensors) == 1 + 4 + 2
    assert torch.autograd.gradcheck(call, tensors) and torch.autograd.gradgradcheck(call, tensors)
    again = torch.utils.checkpoint.checkpoint(call, *tensors, use_reentrant=False)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.abs().sum(), tensors) for x in (again, expected))
    )


def test_a_backward_pass_computes_only_the_gradients_that_it_asks_for(monkeypatch):
    a, b, c = leaves([(5, 6), (6, 7), (7, 3)])
    asked, real = [], gradients.Differentiable.backward
    monkeypatch.setattr(
        gradients.Differentiable, "backward", lambda *x: asked.append(list(x[-1])) or real(*x)
    )
    ours, theirs = (f("ij,jk,kl->", a, b, c) for f in (autolayout.einsum, torch.einsum))
    for wanted in ([b], [a, c], [a, b, c]):
        assert_close(grad(ours, wanted, retain_graph=True), grad(theirs, wanted, retain_graph=True))
    assert asked == [[False, True, False], [True, False, True], [True, True, True]]
