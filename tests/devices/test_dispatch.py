"""The tuner of `dispatch` on an accelerator."""

import pytest
import torch

import autolayout
from autolayout.engine.spec import context
from tests.contraction.like_torch import run_script


def noisy(x):
    return x + torch.rand_like(x)


def sort_columns(x):
    return x.sort(0).values


def test_tuning_draws_random_numbers_once(device):
    x, module = torch.randn(16, 8).to(device).T, torch.get_device_module(device)
    torch.manual_seed(3)
    expected, state = noisy(x).cpu(), module.get_rng_state(device)
    torch.manual_seed(3)
    with autolayout.configure(mode="tune"):
        result = autolayout.dispatch(noisy)(x)
        after = module.get_rng_state(device)
        report = autolayout.explain(autolayout.dispatch(noisy), x)
    assert any(row["seconds"] for row in report.rows()), report  # It did run several times.
    assert torch.equal(result.cpu(), expected)
    assert torch.equal(after, state)


def test_candidates_are_timed_and_checked_on_the_device(device):
    x = torch.randn(16, 8)
    function = autolayout.dispatch(sort_columns, strategies=["contiguous"])
    with autolayout.configure(mode="tune"):
        report = autolayout.explain(function, x.to(device).T)
        assert torch.equal(function(x.to(device).T).cpu(), sort_columns(x.T))
    assert report.winner == "contiguous", report
    assert all(row["seconds"] > 0 for row in report.rows() if row["status"] in ("won", "lost"))


def test_a_plan_is_for_one_model_of_device(device, machine):
    x = torch.randn(16, 8).to(device).T
    with autolayout.configure(mode="tune"):
        first = autolayout.explain(autolayout.dispatch(sort_columns), x)
        machine.model = "Simulated 2"
        context._machine.cache_clear()
        second = autolayout.explain(autolayout.dispatch(sort_columns), x)
    assert (first.source, second.source) == ("tuned", "tuned")
    assert second.spec.differences(first.spec).keys() == {"machine.accelerator"}


def test_nothing_is_timed_during_graph_capture(device, machine):
    x = torch.randn(16, 8).to(device)
    machine.capturing = True
    with autolayout.configure(mode="tune"):
        report = autolayout.explain(autolayout.dispatch(sort_columns), x)
    assert (report.source, report.reason) == ("untuned", "a CUDA graph is being captured")


def test_a_function_that_moves_its_argument_to_the_device_draws_once(device):
    def moving(x):
        there = x.to(device)
        return there + torch.rand_like(there)

    x, module = torch.randn(16, 8).T, torch.get_device_module(device)
    torch.manual_seed(3)
    expected, state = moving(x).cpu(), module.get_rng_state(device)
    torch.manual_seed(3)
    with autolayout.configure(mode="tune"):
        assert torch.equal(autolayout.dispatch(moving)(x).cpu(), expected)
    assert torch.equal(module.get_rng_state(device), state)


@pytest.mark.parametrize("writes_at_first", [True, False])
def test_writes_behind_torchs_back_reach_the_argument(device, writes_at_first):
    def kernel(x, flag):
        assert x.is_contiguous()
        x.data.mul_(flag)

    fast = autolayout.dispatch(kernel, strategies=["contiguous"])
    x, factors = torch.ones(4, 6).to(device).T, [2.0 if writes_at_first else 1.0, 1.0, 3.0, 5.0]
    for factor in factors:
        fast(x, factor)
    assert torch.equal(x.cpu(), torch.full((6, 4), factors[0] * 15))


BACKWARD_IN_ITS_OWN_THREAD = """
    import os
    device = "{}"
    if device == "sim":
        from tests.devices import simulator
        simulator.install()
        torch.autograd.set_multithreading_enabled(True)
    autolayout.configure(effort="quick")
    x, w = [torch.randn(8, 8).to(device).requires_grad_() for _ in range(2)]
    autolayout.dispatch(lambda x, w: autolayout.einsum("bi,io->bo", x, w).relu())(x, w)
    print(autolayout.stats().tuned, autolayout.stats().untuned, flush=True)
    os._exit(0)  # With that thread, the simulator may abort at exit.
"""


def test_backward_tunes_while_a_function_is_being_tuned(device):
    tuned, untuned = run_script(BACKWARD_IN_ITS_OWN_THREAD.format(device.type)).split()
    assert int(tuned) >= 4 and untuned == "0"  # The function, its einsum, and two gradients.
