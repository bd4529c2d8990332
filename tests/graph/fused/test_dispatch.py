"""Fused steps under `dispatch`: floats that change, writes to arguments, and a second process."""

import math
import subprocess
import sys
import textwrap
import types

import pytest
import torch
from torch import nn

import autolayout
from autolayout.capture.capture import Capture
from autolayout.functions.strategies import inductor
from tests.data_kinds import assert_same_elements
from tests.graph.forcing import forced
from tests.graph.fused.checking import flat
from tests.marks import needs_nests

FLOATS = [0.1, 0.2, 0.6, 1.0, 3.5, -2.5, 0.0, -0.0, 1e39, math.inf, math.nan, 2, 0.3]


@pytest.fixture
def captures(monkeypatch):
    made, real = [], Capture._capture
    monkeypatch.setattr(Capture, "_capture", lambda *args: made.append(1) or real(*args))
    return made


def graph_of(function):
    return autolayout.dispatch(function, strategies=["graph"])


def outcome(function, *args):
    try:
        return flat(function(*args))
    except (ArithmeticError, ValueError, RuntimeError) as error:
        return [type(error)]


def assert_same_outcome(fast, plain, *args):
    for got, want in zip(outcome(fast, *args), outcome(plain, *args), strict=True):
        if torch.is_tensor(want):
            assert_same_elements(got, want, roundings=4, signed_zeros=True, label=args[1:])
        else:
            assert repr(got) == repr(want), args[1:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_capture_and_one_program_serve_each_float(captures, dtype):
    def step(x, dt):
        rate = math.exp(-dt / 2) * dt**2 + 1 / x.shape[1]
        return (x * rate + dt).clamp(max=dt), torch.lerp(x, x * 2, dt), rate

    fast = graph_of(step)
    with forced() as programs:
        for at in range(20):
            assert_same_outcome(fast, step, torch.randn(40, 33, dtype=dtype), 0.1 + at / 7)
    assert len(captures) == 1 and len(programs) >= 20 and len(set(programs)) == 1


def with_a_helper(x, dt):
    def advanced(q):
        return q * 2 - dt / 2 * q

    return advanced(x)


@pytest.mark.parametrize(
    "step",
    [
        with_a_helper,
        lambda x, dt: [x + dt * x**n for n in (2, 3)],
        lambda x, dt: sum(map(lambda y: y * dt, (x, x + 1))),  # noqa: C417
        lambda x, dt: sum(y * dt for y in (x, x + 1)),
    ],
)
def test_a_float_in_a_closure_stays_open(captures, step):
    fast = graph_of(step)
    with forced() as programs:
        for at in range(1, 5):
            assert_same_outcome(fast, step, torch.randn(9, 33), at / 7)
    assert len(captures) == 1 and len(programs) >= 4


def unused(x, p):
    _ = 1 / p, math.sqrt(p)
    return x * 2 + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, p: x * p + p,
        lambda x, p: x * p + 1 if 2 * p + 0.1 > 1.3 else x * 2 - p,
        lambda x, p: x * p + (5.0 if f"{p:.1f}" == "0.6" else 1.0),
        lambda x, p: (x * 2 + 1, x.long() * max(p, 0), max(p, 1)),
        lambda x, p: x * 2 + isinstance(p**0.5, complex),
        lambda x, p: x * p + math.floor(p) if math.isfinite(p) else x * 2 + 1,
        lambda x, p: (x * 2).abs() ** p * torch.tensor(p),
        lambda x, p: x * 2 + torch.arange(0, 1, abs(p) % 1 + 0.1).sum(),
        lambda x, p: (x * (1j * p)).imag + 1,
        lambda x, p: (x * 2).masked_fill(x > p, p) + 1,
        unused,
    ],
)
def test_no_float_goes_stale(function):
    fast, x = graph_of(function), torch.randn(9, 33)
    with forced() as programs:
        for value in FLOATS:
            assert_same_outcome(fast, function, x, value)
    assert programs


def test_a_branch_on_a_float_needs_one_capture_for_each_side(captures):
    def step(x, t):
        return x * t + 1 if t < 0.5 else x * t - 1

    fast, x = graph_of(step), torch.randn(9, 33)
    with forced():
        for at in range(1, 12):
            assert_same_outcome(fast, step, x, at / 12)
    assert len(captures) == 2


def test_a_float_of_a_model_is_opened_once_it_has_changed(captures):
    class Scaled(nn.Linear):
        def forward(self, x, scale):
            return (super().forward(x) * scale).tanh()

    model, x = Scaled(16, 16).eval(), torch.randn(8, 16)
    fast = graph_of(model)
    with forced() as programs:
        for at in range(1, 12):
            torch.testing.assert_close(fast(x, at / 4), model(x, at / 4))
    assert len(captures) == 2 and len(programs) >= 11


class Simulation:
    def __init__(self):
        self.u, self.v, self.t, self.steps = (
            *torch.linspace(0, 1, 2 * 90_000).view(2, 300, 300),
            0.5,
            0,
        )

    def step(self, dt):
        self.v[1:-1] += dt * (self.u[2:] + self.u[:-2] - 2 * self.u[1:-1]) + math.sin(self.t)
        self.u = self.u + dt * self.v * (1 - self.u * self.u)
        self.t += dt
        self.steps += 1


@needs_nests
@pytest.mark.parametrize("is_method", [True, False])
def test_a_step_with_state_runs_as_a_graph_by_default(is_method, prefer, captures):
    prefer("graph")
    ours, theirs = Simulation(), Simulation()
    if is_method:
        step = autolayout.dispatch(ours.step)
    else:
        step = types.MethodType(
            autolayout.dispatch(lambda state, dt: Simulation.step(state, dt)), ours
        )
    with forced() as programs:
        for at in range(9):
            step(0.01 + at / 1000), theirs.step(0.01 + at / 1000)
            assert torch.equal(ours.u, theirs.u) and torch.equal(ours.v, theirs.v)
            assert (ours.t, ours.steps) == (theirs.t, theirs.steps)
    assert len(programs) >= 6 and len(captures) <= 3


@needs_nests
def test_a_step_that_writes_is_raced_on_copies_and_written_once(prefer):
    prefer("graph")

    def step(u, old, dt):
        old[1:-1] += dt * (u[2:] + u[:-2] - 2 * u[1:-1])
        return old, u

    fast, given = autolayout.dispatch(step), torch.rand(2, 400, 400, dtype=torch.float64)
    ours, theirs = given.clone().unbind(), given.unbind()
    for _ in range(5):
        ours, theirs = fast(*ours, 0.1), step(*theirs, 0.1)
        assert all(map(torch.equal, ours, theirs))
    report = autolayout.explain(fast, *ours, 0.1)
    assert report.winner == "graph" and "fused into nests" in str(report)
    memories = [
        torch.linspace(0, 1, 401 * 400, dtype=torch.float64).view(401, 400).sin() for _ in "ab"
    ]
    for function, memory in zip((fast, step), memories, strict=True):
        function(memory[1:], memory[:-1], 0.1)
    assert torch.equal(*memories)


@needs_nests
def test_a_second_process_neither_captures_nor_compiles(tmp_path, quiet_children):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
            import sys, autolayout, torch

            def step(x, length):
                return torch.exp(-((x[:, None] - x[None]) ** 2).sum(-1) / length**2).sum(1)

            x, fast = torch.randn(500, 3, dtype=torch.float64), autolayout.dispatch(step)
            for length in map(float, sys.argv[1:]):
                torch.testing.assert_close(fast(x, length), step(x, length))
            print("torch._dynamo" in sys.modules, autolayout.stats().compiling_seconds > 0)
        """)
    )
    runs = [
        subprocess.run([sys.executable, script, *x], capture_output=True, text=True, check=True)
        for x in (["0.5", "0.6"], ["0.7", "0.8"])
    ]
    assert [run.stdout.split() for run in runs] == [["True", "True"], ["False", "False"]]


FIELD = torch.rand(20, 30)
HOLDERS = types.SimpleNamespace(field=FIELD), {"field": FIELD}


@pytest.mark.parametrize("strategy", ["graph", "compiled"])
@pytest.mark.parametrize(
    "step",
    [
        lambda u: u.roll(1, 0) + 0.5 * (FIELD - u),
        lambda u: 0.5 * (HOLDERS[0].field - u) + u.roll(1, 0),
        lambda u: (u * 2, torch._dynamo.graph_break())[0] + 0.5 * (HOLDERS[1]["field"] - u),
    ],
    ids=["global", "attribute", "after a break"],
)
def test_an_argument_that_is_at_first_also_a_global(step, strategy, monkeypatch):
    monkeypatch.setattr(inductor, "backend", lambda graph, inputs: graph)
    fast, u = autolayout.dispatch(step, strategies=[strategy]), FIELD
    with forced():
        for _ in range(3):
            torch.testing.assert_close(fast(u), u := step(u))


@pytest.mark.parametrize("name", ["__truediv__", "__rtruediv__", "__mul__"])
def test_an_operator_of_tensors_that_is_replaced(name, monkeypatch):
    def step(x):
        return x / 3 + 2 / x + x * x

    fast, x = graph_of(step), torch.rand(20, 30) + 1
    with forced() as programs:
        fast(x)
        monkeypatch.setattr(torch.Tensor, name, lambda x, y: torch.sub(x, y))
        assert programs and torch.equal(fast(x), step(x))
