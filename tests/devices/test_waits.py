"""What only the simulator can show: each wait is needed, work overlaps, memory is scarce."""

import pytest
import torch

import autolayout
from autolayout.contraction.runtime import streaming
from autolayout.targets import transfers
from autolayout.targets.cuda.transfers import CudaTransfer
from tests.contraction.random_calls import assert_right
from tests.contraction.splits import in_chunks

MATMUL = "ij,jk->ik"


def streamed(device, tensors, split):
    return in_chunks(MATMUL, tensors, split, device=device)


def is_right_in_every_order(device, machine):
    right = []
    for prompt in (None, "copies", "computing"):
        for split in ({"i": 4}, {"j": 4}):
            machine.reset()
            machine.prompt = prompt
            a, b = torch.randint(9, (2, 24, 24)).float()
            right.append(torch.equal(streamed(device, [a, b], split), a @ b))
    return all(right)


@pytest.mark.parametrize(
    "wait",
    ["compute_waits", "_before_upload", "_before_download", "_before_packing", "_before_unpacking"],
)
def test_removing_a_wait_gives_wrong_numbers(device, machine, monkeypatch, wait):
    assert is_right_in_every_order(device, machine)
    monkeypatch.setattr(CudaTransfer, wait, lambda self, event: None)
    assert not is_right_in_every_order(device, machine)


@pytest.mark.parametrize("waits", [True, False])
def test_a_slot_waits_for_earlier_users_of_its_memory(device, machine, monkeypatch, waits):
    if not waits:
        monkeypatch.setattr(CudaTransfer, "_before_upload", lambda self, event: None)
    machine.prompt = "copies"
    earlier = torch.ones(8, 8).to(device).sum()  # Queued, and its input is already free.
    streamed(device, [torch.zeros(8, 8), torch.zeros(8, 8)], {})
    assert (earlier.item() == 64) == waits


@pytest.mark.parametrize("waits", [True, False])
def test_no_transfer_outlives_an_interrupted_call(device, machine, monkeypatch, waits):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(streaming.Uploaded, "take", interrupt)
    if not waits:
        monkeypatch.setattr(CudaTransfer, "drain", lambda self: None)
    with pytest.raises(KeyboardInterrupt):
        streamed(device, [torch.ones(8, 8), torch.ones(8, 8)], {"i": 4})
    assert any(stream.work for stream in machine.streams[1:]) != waits


def test_transfers_do_not_wait_for_the_chunk_that_is_being_computed(device, machine, monkeypatch):
    """Transfers run as early as their waits allow, and computing as late."""
    machine.prompt = "copies"
    overlapped = []

    def watched(transfer):
        def run(self, *arguments):
            event = transfer(self, *arguments)
            done = machine.log.count("compute")
            machine.compute.synchronize()
            overlapped.append(machine.log.count("compute") > done)
            return event

        return run

    for name, blocks in (("upload", [False] * 2 + [True] * 5), ("download", [True] * 5 + [False])):
        overlapped.clear()
        with monkeypatch.context() as patch:
            patch.setattr(CudaTransfer, name, watched(getattr(CudaTransfer, name)))
            streamed(device, [torch.randn(24, 8), torch.randn(8, 8)], {"i": 4})
        assert overlapped == blocks


def test_four_small_pinned_buffers_serve_blocks_of_any_size(device, machine, monkeypatch):
    monkeypatch.setattr(transfers, "PIECE_BYTES", 1024)
    tensors = [torch.randn(64, 48), torch.randn(48, 40)]
    assert_right(streamed(device, tensors, {"i": 20}), MATMUL, tensors)
    assert [buffer.nbytes for buffer in machine.pinned] == [1024] * 4


@pytest.mark.parametrize("mode", ["tune", "frozen"])
@pytest.mark.parametrize("hidden", [0, 1 << 29])
def test_a_small_device_gets_small_chunks(device, machine, mode, hidden):
    machine.capacity, machine.hidden = 300_000 + hidden, hidden
    tensors = [torch.randn(300, 200), torch.randn(200, 170)]
    with autolayout.configure(mode=mode):
        result = autolayout.einsum(MATMUL, *tensors, device=device)
    assert_right(result, MATMUL, tensors)
    assert machine.refusals > 0 or not hidden
    assert machine.allocated() == 0


def test_a_full_device_gives_an_error(device, machine):
    machine.hidden = machine.capacity
    with pytest.raises(autolayout.MemoryLimitError, match="sim: out of memory") as caught:
        autolayout.einsum(MATMUL, torch.ones(8, 8), torch.ones(8, 8), device=device)
    assert isinstance(caught.value, torch.OutOfMemoryError)
