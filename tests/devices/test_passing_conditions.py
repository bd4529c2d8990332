"""What a device does only now and then: it is full, or it runs an operator for the first time."""

import pytest
import torch

import autolayout
from autolayout.hardware.devices import backend_for
from tests.contraction.random_calls import assert_right

SCORES = "bqhd,bkhd->bhqk"


def operations(machine, *tensors):
    machine.synchronize()
    machine.log.clear()
    result = autolayout.einsum(SCORES, *tensors, strategies=["lowered", "chunked"])
    machine.synchronize()
    count = len(machine.log)
    assert_right(result.cpu(), SCORES, [x.cpu() for x in tensors])
    return count


@pytest.fixture
def heads(device):
    return [
        torch.randn(2, 16, 4, 8).permute(3, 1, 2, 0).contiguous().permute(3, 1, 2, 0).to(device)
    ] * 2


def test_a_call_that_ran_out_of_memory_leaves_no_trace(machine, heads):
    whole = operations(machine, *heads)
    machine.hidden = machine.capacity - machine.allocated() - 100
    with pytest.raises(torch.OutOfMemoryError, match="sim: out of memory"):
        operations(machine, *heads)
    assert machine.refusals < 5
    machine.hidden = 0
    assert operations(machine, *heads) == whole


@pytest.mark.parametrize("reported", [True, False])
def test_chunks_for_a_moment_of_little_memory_serve_that_call_only(machine, heads, reported):
    room = machine.allocated() + 8192 + 3000
    if reported:
        autolayout.configure(memory_limit="100%")
        machine.capacity = room + 8192 + 3000
    else:
        machine.hidden = machine.capacity - room
    squeezed = operations(machine, *heads)
    machine.capacity, machine.hidden = 1 << 30, 0
    assert operations(machine, *heads) < squeezed


def test_a_full_device_raises_torchs_error_for_a_new_call(machine, heads):
    machine.capacity = machine.allocated() + 100
    with pytest.raises(torch.OutOfMemoryError):
        autolayout.einsum(SCORES, *heads)


def test_first_uses_are_not_timed(machine, heads):
    machine.first_use_seconds = 0.15
    with autolayout.configure(mode="tune"):
        report = autolayout.explain(SCORES, *heads)
    timed = [row for row in report.rows() if row["seconds"]]
    assert len(timed) > 1, report
    assert all(row["seconds"] < 0.075 for row in timed), report
    assert sum(row["reason"].startswith("final") for row in timed) > 1, report


def test_an_allocator_without_statistics_sets_no_limit(device, machine, heads, monkeypatch):
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.sim, name, refuse)
    assert backend_for(device).free_bytes() is None
    with autolayout.configure(mode="tune"):
        assert autolayout.explain(SCORES, *heads).source == "tuned"


def test_tune_warms_a_streamed_call(device):
    from autolayout.cli.workload.case import Case
    from autolayout.cli.workload.running import tune_case

    case = Case(equation="ij,jk->ik", shapes=[[30, 20], [20, 10]], compute_device=device.type)
    with autolayout.configure(mode="tune"):
        assert tune_case(1, case).source == "tuned"
    with autolayout.configure(mode="strict"):
        result = autolayout.einsum(
            "ij,jk->ik", torch.ones(30, 20), torch.ones(20, 10), device=device
        )
    assert torch.equal(result, torch.full((30, 10), 20.0))
