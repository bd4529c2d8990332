"""Kernels in the race and in plans, and what happens when one is wrong or cannot be built."""

import pytest
import torch

import autolayout
from autolayout.engine import dispatcher
from autolayout.support.tables import forget_bindings
from autolayout.targets.cuda import nests, toolchain
from autolayout.units import MemoryLimit
from tests.contraction.random_calls import assert_right
from tests.devices.kernels.forcing import JOINED, runner_of

EQUATION = "ij,j,jk->ki"


@pytest.fixture
def tensors():
    return [torch.randn(40, 33), torch.randn(33), torch.randn(33, 36)]


def tuned(tensors, device, **options):
    with autolayout.configure(mode="tune", effort="normal"):
        there = [x.to(device) for x in tensors]
        report = autolayout.explain(EQUATION, *there, strategies=["compiled"], **options)
        return report, autolayout.einsum(EQUATION, *there, strategies=["compiled"], **options).cpu()


def test_kernels_race_and_their_plan_serves_the_bucket_without_compiling(device, tensors):
    report, result = tuned(tensors, device)
    assert report.winner == "compiled" and "all operands in one loop" in str(report), report
    assert "rejected" not in [row["status"] for row in report.rows()], report
    assert_right(result, EQUATION, tensors)
    built, others = (
        set(toolchain.loaded),
        [torch.randn(37, 35), torch.randn(35), torch.randn(35, 41)],
    )
    report, result = tuned(others, device)
    assert report.source != "tuned" and toolchain.loaded == built
    assert any(x in str(report.details["steps"]) for x in ("product_sum", "tiled", "transposing"))
    assert_right(result, EQUATION, others)


def test_gradients(device, tensors):
    ours, theirs = ([x.to(where).requires_grad_() for x in tensors] for where in (device, "cpu"))
    with autolayout.configure(mode="tune", effort="normal"):
        autolayout.einsum(EQUATION, *ours, strategies=["compiled"]).square().sum().backward()
    torch.einsum(EQUATION, *theirs).square().sum().backward()
    for got, want in zip(ours, theirs, strict=True):
        torch.testing.assert_close(got.grad.cpu(), want.grad, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("fault", ["{} * {} * 1.01", "tl.where({} > 2, 0.0, 1.0) * {}"])
@pytest.mark.parametrize("split", [None, {"a": 16}], ids=["resident", "streamed"])
def test_a_kernel_that_differs_is_dropped_and_the_result_is_right(
    device, tensors, fault, split, monkeypatch
):
    monkeypatch.setitem(nests._EXACT, "mul", fault)
    given = tensors if split else [x.to(device) for x in tensors]
    runner = runner_of(JOINED, EQUATION, given, split=split, device=device)
    with pytest.warns(autolayout.AutolayoutWarning, match="dropped.*differs"):
        assert_right(runner(given).cpu(), EQUATION, tensors)
    assert_right(runner(given).cpu(), EQUATION, tensors)


def test_a_kernel_that_fails_as_it_starts_is_dropped(device, tensors, monkeypatch):
    def start(*_):
        raise RuntimeError("no driver")

    there = [x.to(device) for x in tensors]
    runner = runner_of(JOINED, EQUATION, there)
    monkeypatch.setattr(runner.target, "start", start)
    with pytest.warns(autolayout.AutolayoutWarning, match="no driver"):
        assert_right(runner(there).cpu(), EQUATION, tensors)


@pytest.mark.parametrize("lack", ["Triton", "a build"])
def test_without_kernels_torchs_calls_run(device, tensors, lack, monkeypatch):
    tuned(tensors, device)
    forget_bindings()
    dispatcher._memories.clear()
    monkeypatch.setattr(toolchain, "loaded", set())
    if lack == "Triton":
        monkeypatch.setattr(toolchain, "obstacle", lambda: "Triton is not installed")
    else:
        monkeypatch.setattr(toolchain, "build", lambda function: 1 / 0)
    with pytest.warns(autolayout.AutolayoutWarning, match="Triton"):
        assert_right(tuned(tensors, device)[1], EQUATION, tensors)
    there = tensors[0].to(device), tensors[2].to(device)
    with autolayout.configure(mode="tune", effort="normal"):
        report = autolayout.explain("ij,jk->ki", *there, strategies=["compiled", "lowered"])
    assert report.winner != "compiled" and "Triton" in str(report.details["provisional"])


def test_only_the_first_call_waits_and_in_a_capture_none_does(machine, device, tensors):
    there = [x.to(device) for x in tensors]
    checked, fresh = (runner_of(JOINED, EQUATION, there) for _ in range(2))
    checked(there)
    machine.capturing = True
    results = checked(there), fresh(there)
    machine.capturing = False
    for result in results:
        assert_right(result.cpu(), EQUATION, tensors)


def test_a_product_whose_imaginary_part_cancels_keeps_its_kernel(device):
    z = torch.randn(40, 64) * torch.tensor(0.7j).exp()
    pair = [z, z.conj().resolve_conj()]
    there = [x.to(device) for x in pair]
    assert_right(runner_of("tiled", "ij,kj->ik", there)(there).cpu(), "ij,kj->ik", pair)


def test_the_calls_that_replace_a_kernel_keep_to_the_limit(machine, device):
    tensors = list(torch.randn(3, 300, 300))
    there = [x.to(device) for x in tensors]
    runner = runner_of(JOINED, "ij,ij,ij->", there, memory_limit=MemoryLimit(nbytes=1 << 16))
    machine.capturing, machine.capacity = True, machine.allocated() + (1 << 17)
    result = runner(there)
    machine.capturing = False
    assert_right(result.cpu(), "ij,ij,ij->", tensors)


def test_a_path_that_is_given_is_followed(device, tensors):
    report, _ = tuned(tensors, device, optimize=[(0, 1), (0, 1)])
    assert report.winner == "compiled" and "all operands in one loop" not in str(report)
