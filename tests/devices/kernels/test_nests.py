"""Fused graphs as Triton kernels. Dynamo cannot trace the simulated device, so there the CPU's
tensors get the target of GPUs."""

import math

import pytest
import torch

import autolayout
from autolayout.targets import lookup
from autolayout.targets.cuda import nests
from autolayout.targets.cuda.target import Cuda
from benchmarks.cases import simulations
from tests.data_kinds import KINDS, like
from tests.devices import interpreter
from tests.devices.kernels.forcing import CASES
from tests.graph.forcing import forced
from tests.graph.fused.checking import Fused
from tests.graph.fused.test_operators import REALS, exact_operators, pairs, rounded_operators


class Interpreted(Cuda):
    def start(self, device, run, blocks, args):
        interpreter.start(run, blocks, args)


@pytest.fixture
def check(device, monkeypatch):
    """Compares a function with its plain call for each of some lists of arguments."""
    home = torch.device("cpu") if interpreter.IS_ON else device
    if interpreter.IS_ON:
        monkeypatch.setitem(lookup.TARGETS, "cpu", Interpreted())
    lookup.target_for.cache_clear()

    def check(function, cases, dynamic=False, **options):
        settings = torch._dynamo.config.patch(specialize_float=True)
        with (
            forced() as programs,
            settings,
            torch.no_grad(),
            autolayout.configure(mode="tune", effort="normal"),
        ):
            graph = Fused(function, programs, dynamic)
            for args in cases:
                graph.check(*[x.to(home) if torch.is_tensor(x) else x for x in args], **options)
        names = {x.name for bound in programs for x in bound.kernels()}
        assert all(name.startswith("triton") for name in names)
        assert names or options.get("runs") == 0

    check.home = home
    yield check
    lookup.target_for.cache_clear()


@pytest.mark.parametrize("dtype", REALS)
def test_arithmetic_and_functions(check, dtype):
    cases = [pair for _, *pair in pairs(dtype)][: 2 * CASES]
    check(
        exact_operators, cases, roundings=0 if interpreter.IS_ON else 2
    )  # There x / 3 multiplies.
    check(rounded_operators, cases, roundings=8)


def test_complex_numbers_truths_and_integers(check):
    def function(z, mask, counts):
        w = torch.where(mask, z.conj() * z.roll(1, 0), z.exp() / counts)
        return w, w.abs() > 1, w.sum(0)

    z = torch.randn(23, 19, dtype=torch.complex64)
    check(function, [(z, z.real > 0, torch.randint(1, 9, (19,)))], roundings=16, scaled=True)


@pytest.mark.parametrize("shape", [(50, 13), (12, 3000), (3000, 12)])
def test_reductions(check, shape):
    def function(x):
        return (x * 2).sum(0), (x + 1).amax(1), x.abs().amin(0), (x - 1).amax(), x.T.flip(0) * 3

    cases = [[like(torch.empty(shape), kind)] for kind in KINDS[: 2 * CASES]]
    cases.append([cases[0][0].index_fill(0, torch.tensor(7), math.nan)])
    check(function, cases, roundings=64, scaled=True)


@pytest.mark.parametrize("name", list(simulations.STEPS)[: 4 * CASES])
def test_steps_of_simulations(check, name):
    step, args, _ = simulations.STEPS[name](size=21)
    if any(torch.is_tensor(x.cell_contents) for x in step.__closure__ or ()):
        with torch.device(check.home):
            step, args, _ = simulations.STEPS[name](size=21)
    check(step, [args], roundings=2000, scaled=True)


def wave(u, previous, dt):
    previous[1:-1] = 2 * u[1:-1] - previous[1:-1] + dt**2 * (u[2:] + u.roll(1, 1)[:-2])
    return previous


def test_floats_and_sizes_change_without_a_new_kernel(check):
    fast = autolayout.dispatch(wave, strategies=["graph"])
    with forced() as programs, autolayout.configure(mode="tune", effort="normal"):
        for rows, dt in ((40, 0.1), (40, 0.3), (37, -0.0), (38, 2.5), (39, 1e-200)):
            u, ours = torch.randn(2, rows, 50, dtype=torch.float64, device=check.home).unbind()
            u, ours, theirs = u.clone(), ours.clone(), ours.clone()
            assert fast(u, ours, dt) is ours and torch.equal(ours, wave(u, theirs, dt))
    assert len(programs) >= 4 and len({bound.kernels() for bound in programs}) == 1
    assert programs[0].kernels()


def shift(u, v, dt):
    u[0] = u[1]
    u[1] = v[0]
    return (u[0] * dt - u[1]).abs()


@pytest.mark.parametrize("step", [wave, shift])
def test_a_step_whose_kernel_differs_still_writes_once_and_right(check, step, monkeypatch):
    monkeypatch.setitem(nests._EXACT, "sub", "{} + {}")
    with pytest.warns(autolayout.AutolayoutWarning, match="dropped"):
        check(step, [(torch.randn(20, 30), torch.randn(20, 30), 0.1)], runs=0)


def test_a_result_that_cancels_does_not_drop_its_kernel(check):
    def residual(a, x, b):
        return (a @ x - b).abs().sqrt() + 1e-30, a + 1

    a, x = torch.randn(50, 3, 3), torch.randn(50, 3, 1)
    with forced() as programs, torch.no_grad(), autolayout.configure(mode="tune"):
        given = [each.to(check.home) for each in (a, x, a @ x)]
        got, _ = torch.compile(residual, backend="autolayout")(*given)
    assert programs[0].kernels() and got.max() < 2e-3
