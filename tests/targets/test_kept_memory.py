"""A big result's memory is used again only once nothing can see it."""

import sys

import numpy as np
import pytest
import torch

import autolayout
from autolayout.hardware import memory
from autolayout.targets import kept_memory
from tests.contraction.like_torch import run_script

SIZE = 600


@pytest.fixture(autouse=True)
def untimed():
    kept_memory.release()
    with autolayout.configure(mode="frozen"):
        yield


def kept():
    return [block for blocks in kept_memory._blocks for block in blocks]


def filled(value, size=SIZE, **options):
    vector = torch.full((size,), float(value))
    return autolayout.einsum("i,j", vector, torch.ones(size), strategies=["lowered"], **options)


def test_the_memory_of_a_dropped_result_is_used_again():
    address = filled(1).data_ptr()
    blocker = torch.empty(SIZE, SIZE)  # It would take the address if that had been freed.
    again = filled(2)
    assert again.data_ptr() == address != blocker.data_ptr()
    assert again.eq(2).all()
    assert again.resize_(2 * SIZE, SIZE)[:SIZE].eq(2).all()


def saved_for_backward(result):
    weight = torch.ones(SIZE, SIZE, requires_grad=True)
    loss = (weight * result).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def through(hold, read=torch.as_tensor):
    def holder(result):
        held = hold(result)
        return lambda: read(held)

    return holder


HOLDERS = {
    "itself": through(lambda x: x),
    "view": through(lambda x: x[3:5].T),
    "detached": through(torch.Tensor.detach),
    "numpy": through(torch.Tensor.numpy),
    "dlpack": through(np.from_dlpack, lambda x: torch.tensor(x)),
    "storage": through(torch.Tensor.untyped_storage, lambda s: torch.empty(0).set_(s)),
    "autograd": saved_for_backward,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_result_that_is_held_keeps_its_values(holder):
    read = HOLDERS[holder](filled(1))
    assert all(filled(value).eq(value).all() for value in (2, 3, 4))
    assert read().eq(1).all()


def test_memory_shared_with_other_processes_is_not_used_again():
    filled(1).share_memory_()
    assert not filled(2).is_shared()


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(kept_memory, "MAX_RECYCLED_BYTES", 5 << 20)
    for size in range(SIZE, SIZE + 10):
        filled(1, size)
    assert 0 < sum(block.nbytes for block in kept()) <= 5 << 20


def test_a_call_under_a_limit_gives_up_what_others_left():
    x = torch.randn(SIZE, SIZE)
    autolayout.einsum("ij,jk,kl", x, x, x, strategies=["lowered"])
    assert kept_memory._kept
    filled(1, 700, memory_limit="1MiB")
    assert not kept_memory._kept
    assert [block.nbytes for block in kept()] == [4 * 700 * 700]


def test_a_limited_call_with_out_keeps_no_result():
    filled(1)
    filled(1, memory_limit="1MiB", out=torch.empty(SIZE, SIZE))
    assert not kept()


def test_a_result_that_grew_is_not_kept():
    filled(1).untyped_storage().resize_(64 << 20)
    filled(1, 700)
    assert sum(block.storage.nbytes() for block in kept()) == 4 * 700 * 700


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_results_that_fit_one_after_the_other_with_torch_fit_here():
    run_script("""
        import psutil, resource
        autolayout.configure(mode="frozen")
        def outer(n):
            return autolayout.einsum("i,j->ij", torch.ones(n), torch.ones(n), strategies="lowered")
        outer(6000)
        limit = psutil.Process().memory_info().vms + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        assert [outer(n)[-1, -1].item() for n in (8000, 7000)] == [1, 1]
        torch.ones(8000, 8000)
    """)


def test_nothing_large_is_kept_while_memory_is_short(monkeypatch):
    kept_memory.release()
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 100 << 20)
    filled(1, 2500)
    assert not kept()
