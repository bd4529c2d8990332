"""What only a real GPU can show."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import autolayout
from benchmarks.cases.models import UNet
from tests.contraction.like_torch import assert_same_kind
from tests.contraction.random_calls import assert_right, random_call
from tests.devices.kernels.forcing import moved
from tests.operators.forcing import forced


@pytest.mark.parametrize("strategy", ["lowered", "chunked"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "complex64"])
def test_random_calls_are_torchs(cuda, strategy, dtype):
    rng = random.Random(2)
    for _ in range(60):
        equation, tensors = random_call(rng, getattr(torch, dtype), max_volume=20_000)
        there = [moved(tensor, cuda) for tensor in tensors]
        result = autolayout.einsum(equation, *there, strategies=[strategy])
        assert_same_kind(result, torch.einsum(equation, *there), there, equation)
        assert_right(result.cpu(), equation, tensors)


def test_gradients_are_tuned_in_the_devices_own_thread(cuda):
    operands = [torch.randn(6, 6, dtype=torch.float64, device=cuda).requires_grad_() for _ in "abc"]
    with autolayout.configure(mode="tune"):
        assert torch.autograd.gradcheck(lambda *x: autolayout.einsum("ij,kj,ki->k", *x), operands)
    assert not autolayout.stats().misses


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("equation", ["ij,kj->ik", "ij,ij->i", "ij,ij->ij"])
def test_autocast_gives_torchs_dtype(cuda, dtype, equation):
    a, b = torch.randn(2, 64, 64, device=cuda)
    with autolayout.configure(mode="tune"), torch.autocast("cuda", dtype):
        result = autolayout.einsum(equation, a, b, strategies=["lowered"])
        torch.testing.assert_close(result, torch.einsum(equation, a, b), rtol=0.02, atol=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_tf32_products_pass_the_check(cuda, dtype, set_precision):
    set_precision("tf32")
    a, b = torch.randn(2, 512, 512, dtype=dtype, device=cuda)
    with autolayout.configure(mode="tune"):
        report = autolayout.explain("ij,kj->ki", a, b, strategies=["lowered"])
    assert report.winner == "lowered", report
    assert "rejected" not in [row["status"] for row in report.rows()], report


def test_a_result_that_the_card_cannot_hold_raises_torchs_error(cuda):
    x = torch.ones(1 << 20, device=cuda)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\."):
        autolayout.einsum("i,j->ij", x, x, strategies=["lowered"])


@pytest.mark.parametrize("backend", [None, "nccl", "cpu:gloo,cuda:nccl"])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_group_adds_up_on_a_device_that_it_serves(cuda, backend, home, tmp_path):
    a, b = torch.randn(2, 40, 40, device=home)
    dist.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        result = autolayout.einsum("ij,jk->ik", a, b, group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    assert result.device == a.device
    assert_right(result.cpu(), "ij,jk->ik", [a.cpu(), b.cpu()])


@pytest.mark.parametrize("training", [False, True])
def test_a_network_in_tf32_may_run_in_channels_last(cuda, training):
    model, x = UNet().to(cuda).train(training), torch.randn(4, 3, 96, 96, device=cuda)
    with autolayout.configure(mode="tune"), torch.set_grad_enabled(training):
        report = autolayout.explain(autolayout.dispatch(model, strategies=["channels_last"]), x)
    assert report.winner == "channels_last", report


@pytest.mark.parametrize("index", range(3))
def test_the_candidates_of_operators_are_torchs(cuda, index):
    x = torch.randn(4, 16, 24, 24, device=cuda, dtype=torch.float64)
    weight = torch.randn(8, 16, 3, 3, device=cuda, dtype=torch.float64)

    def run():
        return [F.conv2d(x, weight), F.max_pool2d(x, 2), x.softmax(1), x.cumsum(0), *x.sort(1)]

    expected = run()
    with forced(index) as forcing:
        found = run()
    assert forcing.ran
    torch.testing.assert_close(found, expected, check_stride=True)
