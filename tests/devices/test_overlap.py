"""Transfers hide behind computing, also where the whole call would fit the device."""

import pytest
import torch

import autolayout
from autolayout.contraction.planning import overlap
from autolayout.contraction.search import candidates
from autolayout.targets.cuda import transfers
from autolayout.targets.cuda.transfers import CudaTransfer
from autolayout.targets.lookup import target_for
from tests.contraction.random_calls import assert_right
from tests.contraction.splits import in_chunks
from tests.devices import simulator
from tests.devices.conftest import SIMULATED

MATMUL = "ij,jk->ik"


def pinned(tensor):
    return simulator.machine.pin(tensor) if SIMULATED else tensor.pin_memory()


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [(MATMUL, [(32768, 32768)] * 2), ("nd,d->n", [(4_000_000, 1024), (1024,)])],
)
def test_a_large_call_that_fits_is_planned_in_chunks(equation, shapes):
    tensors = [torch.empty(shape, device="meta") for shape in shapes]
    report = autolayout.explain(equation, *tensors, device="cuda", memory_limit="70GiB")
    assert 4 <= report.details["chunks"] <= 256


def test_a_small_call_is_planned_whole():
    x = torch.empty(300, 300, device="meta")
    assert autolayout.explain(MATMUL, x, x, device="cuda").details["chunks"] == 1


def test_several_splits_race(device, monkeypatch):
    monkeypatch.setattr(overlap, "BUS_BYTES_PER_SECOND", 2e7)  # So that a small call is worth it.
    monkeypatch.setattr(candidates, "_budget_seconds", lambda *_: 1e3)
    tensors = [torch.randn(512, 64), torch.randn(64, 64)]
    with autolayout.configure(mode="tune"):
        report = autolayout.explain(MATMUL, *tensors, device=device)
        assert_right(autolayout.einsum(MATMUL, *tensors, device=device), MATMUL, tensors)
    names = [row["candidate"] for row in report.rows() if row["seconds"]]
    assert len({name.partition(" in ")[2] for name in names if "chunks" in name}) >= 2, report


@pytest.mark.parametrize("split", [{}, {"i": 16}, {"j": 16}, {"i": 24, "k": 16}])
def test_pinned_memory_crosses_as_it_lies(device, monkeypatch, split):
    monkeypatch.setattr(transfers, "DIRECT_FROM_BYTES", 32)
    monkeypatch.setattr(target_for(device).transfer, "pinned", None)
    a, b, out = [pinned(torch.randn(shape)) for shape in ((64, 48), (48, 40), (64, 40))]
    in_chunks(MATMUL, [a, b], split, out=out, device=device)
    assert_right(out, MATMUL, [a, b])


def test_a_conjugate_view_of_pinned_memory_is_packed(device):
    a, b = [pinned(torch.randn(8, 8, dtype=torch.complex64)).conj() for _ in range(2)]
    assert_right(in_chunks(MATMUL, [a, b], {"i": 4}, device=device), MATMUL, [a, b])


@pytest.mark.parametrize("waits", [True, False])
def test_a_slot_waits_for_its_download(device, machine, monkeypatch, waits):
    if not waits:
        download = CudaTransfer.download
        monkeypatch.setattr(CudaTransfer, "download", lambda *given: download(*given) and None)
    machine.prompt = "computing"
    a, b, out = map(pinned, torch.randint(9, (3, 24, 24)).float())
    in_chunks(MATMUL, [a, b], {"i": 4}, out=out, device=device)
    assert torch.equal(out, a @ b) == waits


def test_a_device_without_an_index_is_the_current_one(device, machine, monkeypatch):
    from autolayout.contraction.arguments import read_options

    for index in (0, 1):
        monkeypatch.setattr(torch.sim, "current_device", lambda index=index: index)
        assert read_options("sim", None, "same", None, None).device == torch.device("sim", index)
