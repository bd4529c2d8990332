"""Operands that live elsewhere than the computing device."""

import random

import numpy as np
import pytest
import torch

import autolayout
from autolayout import compat
from autolayout.hardware.devices import backend_for
from autolayout.targets import transfers
from tests.contraction.random_calls import assert_right, live_strides, random_call
from tests.contraction.splits import in_random_chunks

MATMUL = "ij,jk->ik"
LIMIT = 200_000


@pytest.fixture
def matrices():
    return [torch.randn(300, 200), torch.randn(170, 200).T]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_any_split_in_pieces_of_any_size(device, dtype, monkeypatch):
    rng = random.Random(1)
    for _ in range(20):
        monkeypatch.setattr(transfers, "PIECE_BYTES", rng.choice((200, 1 << 20)))
        equation, tensors = random_call(rng, dtype, max_volume=2000)
        result = in_random_chunks(rng, equation, tensors, most=6, device=device)
        assert result.is_cpu
        assert_right(result, equation, tensors)


@pytest.mark.parametrize("mode", ["tune", "frozen", "off"])
def test_the_limit_holds_on_the_device(device, matrices, mode):
    results = []

    def call():
        results.append(autolayout.einsum(MATMUL, *matrices, device=device, memory_limit=LIMIT))

    with autolayout.configure(mode=mode):
        assert 0 < backend_for(device).peak_bytes(call) <= LIMIT
        assert 0 < backend_for(device).peak_bytes(call) <= LIMIT
    assert torch.equal(*results)
    assert live_strides(results[0]) == live_strides(torch.einsum(MATMUL, *matrices))
    assert_right(results[0], MATMUL, matrices)


def test_the_limit_holds_while_several_steps_are_tuned(device):
    equation, tensors = "ij,ik,il->jkl", [torch.randn(300, 20) for _ in range(3)]
    results = []
    with autolayout.configure(mode="tune", memory_limit=LIMIT):
        peak = backend_for(device).peak_bytes(
            lambda: results.append(autolayout.einsum(equation, *tensors, device=device))
        )
    assert peak <= LIMIT
    assert_right(results[0], equation, tensors)


def test_gradients_come_back_to_the_host(device, matrices):
    a, b = (x.requires_grad_() for x in matrices)
    seed = torch.randn(300, 170)
    result = autolayout.einsum(MATMUL, a, b, device=device, memory_limit=LIMIT)
    assert 0 < backend_for(device).peak_bytes(lambda: result.backward(seed)) <= LIMIT
    assert_right(a.grad, "ik,jk->ij", [seed, b])
    assert_right(b.grad, "ij,ik->jk", [a, seed])


def test_from_a_file_to_a_file(device, matrices, tmp_path):
    np.save(tmp_path / "a.npy", matrices[0].numpy())
    a = np.load(tmp_path / "a.npy", mmap_mode="r")
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, (300, 170))
    autolayout.einsum(MATMUL, a, matrices[1], out=out, device=device, memory_limit=LIMIT)
    assert_right(torch.from_numpy(np.load(tmp_path / "out.npy")), MATMUL, matrices)


def test_operands_on_the_device_are_tuned_there(device, matrices):
    there = [x.to(device) for x in matrices]
    with autolayout.configure(mode="tune"):
        report = autolayout.explain(MATMUL, *there)
        result = autolayout.einsum(MATMUL, *there)
    assert report.source == "tuned"
    assert not [row for row in report.rows() if row["status"] == "rejected"]
    assert report.spec.machine.accelerator == torch.get_device_module(device).get_device_name(0)
    assert result.device == device
    assert_right(result.cpu(), MATMUL, matrices)


def test_operands_on_the_device_can_be_computed_on_the_host(device, matrices):
    there = [x.to(device) for x in matrices]
    result = autolayout.einsum(MATMUL, *there, device="cpu", memory_limit=LIMIT)
    assert result.device == device
    assert_right(result.cpu(), MATMUL, matrices)


def test_operands_in_both_places(device, matrices):
    a, b = matrices
    result = autolayout.einsum(MATMUL, a, b.to(device), device=device, memory_limit=LIMIT)
    assert_right(result, MATMUL, matrices)


def test_explain_shows_placement_and_traffic(device):
    a, b = torch.randn(4000, 50), torch.randn(1)
    details = autolayout.explain("ij,k->ik", a, b, device=device, memory_limit=LIMIT).details
    assert "streamed in blocks" in details["placement"][0]
    assert f"kept whole on {device}" in details["placement"][1]
    assert details["moved_bytes"] == a.nbytes + b.nbytes + 4000 * 4
    assert 0.9 <= details["measured_peak_bytes"] / details["predicted_peak_bytes"] <= 1.1
    assert details["transfer_seconds"] > 0


def test_compat_gives_a_tensor_on_the_host(device, matrices):
    a, b = matrices
    assert_right(compat.einsum(MATMUL, a.numpy(), b, cuda_device=device), MATMUL, matrices)
