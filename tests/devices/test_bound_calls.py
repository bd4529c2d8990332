"""Once a call is bound, it only queues work: it never waits, and a CUDA graph can capture it."""

import contextlib

import pytest
import torch

import autolayout
from tests.devices.conftest import SIMULATED
from tests.devices.simulator import machine


@contextlib.contextmanager
def refusing_waits():
    if SIMULATED:
        machine.capturing = True
    else:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if SIMULATED:
            machine.capturing = False
        else:
            torch.cuda.set_sync_debug_mode("default")


def flattened(x):
    assert x.is_contiguous()
    return x.view(-1) * 2


def sorted_columns(x):
    return x.sort(0).values


def calls():
    """Each as the function of one tensor, with its plain form."""
    for strategy in ("native", "lowered", "chunked"):
        yield pytest.param(
            lambda x, s=strategy: autolayout.einsum("ij,ik,jk->i", x, x, x, strategies=[s]),
            lambda x: torch.einsum("ij,ik,jk->i", x, x, x),
            id=f"einsum-{strategy}",
        )
    for strategy in ("native", "contiguous"):
        fast = autolayout.dispatch(sorted_columns, strategies=[strategy])
        yield pytest.param(fast, sorted_columns, id=f"dispatch-{strategy}")
    required = autolayout.dispatch(flattened, strategies=["contiguous"])
    yield pytest.param(required, lambda x: flattened(x.contiguous()), id="required-copies")


@pytest.mark.parametrize(("fast", "plain"), list(calls()))
def test_a_bound_call_never_waits(device, fast, plain):
    x = torch.randn(32, 32).to(device).T
    with autolayout.configure(mode="tune"):
        fast(x)
        with refusing_waits():
            result = fast(x)
    torch.testing.assert_close(result.cpu(), plain(x).cpu(), rtol=1e-4, atol=1e-3)


def test_the_check_for_waits_can_fail(device):
    x = torch.ones(3).to(device)
    with refusing_waits(), pytest.raises(RuntimeError):
        x.sum().item()


@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize(("fast", "plain"), list(calls()))
def test_a_graph_captures_a_call(cuda, fast, plain, warm):
    x, graph = torch.randn(32, 32, device=cuda).T, torch.cuda.CUDAGraph()
    with autolayout.configure(mode="tune"):
        (fast if warm else plain)(x)
        with torch.cuda.graph(graph):
            result = fast(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, plain(x), rtol=1e-4, atol=1e-3)
