"""Steps of scientific programs as nests: stencils, writes, pairs and tiny matrices."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.cases.simulations import STEPS
from tests.data_kinds import like
from tests.graph.fused.checking import fused, twin
from tests.marks import needs_nests

pytestmark = needs_nests

# The most nests and calls of torch that a step may take, and whether it has the plain call's bits.
EXPECTED = {
    "wave_in_place": (1, 0, True),
    "wave_periodic": (1, 0, True),
    "kernel_sum": (2, 0, False),
    "kalman": (4, 1, False),
    "heat": (2, 0, True),
    "gray_scott": (1, 0, True),
    "yee": (3, 0, True),
    "gravity": (2, 0, False),
    "lennard_jones": (3, 0, False),
    "lattice_boltzmann": (12, 0, False),
    "split_step": (4, 2, False),
    "runge_kutta": (4, 0, True),
    "mandelbrot": (5, 0, True),
    "black_scholes": (1, 0, False),
    "shallow_water": (2, 0, True),
    "cahn_hilliard": (2, 0, True),
    "kuramoto": (4, 0, False),
    "hodgkin_huxley": (5, 0, False),
    "rigid_bodies": (4, 0, False),
    "jacobi": (3, 1, True),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step(name):
    nests, calls, is_exact = EXPECTED[name]
    step, arguments, _ = STEPS[name](21)
    bounds = {} if is_exact else {"roundings": 256, "scaled": True}
    with fused(step) as graph:
        graph.check(*arguments, **bounds)
        for kind in ("zeros", "patch", "huge", "nan", "infinite") if is_exact else ():
            given = [
                like(x, kind, at) if torch.is_tensor(x) else x for at, x in enumerate(arguments)
            ]
            graph.check(*given, label=kind)
    assert graph.nests() <= nests and graph.calls_of_torch() <= calls


@pytest.mark.parametrize("name", ["wave_in_place", "heat", "gray_scott", "yee", "gravity"])
def test_a_step_on_other_sizes_and_without_a_compiler(name):
    bounds = {} if EXPECTED[name][2] else {"roundings": 256, "scaled": True}
    for compiled in (True, False):
        with fused(STEPS[name](21)[0], dynamic=True, compiled=compiled) as graph:
            for size in (21, 32, 17, 49, 12):
                graph.check(*STEPS[name](size)[1], **bounds, label=size)


def shifted(u, v):
    u[1:] = 2 * u[:-1] + v[1:]
    u[:, 0] = u[:, -1]
    u[0] = 1.5
    return u


def swapped(u, v):
    new = u * v + 1
    v.copy_(u)
    u.copy_(new)


def old_value_read_later(u, v):
    before, row, total = u.clone(), u[3], u.sum(0)
    u[2:5] *= v[2:5] + 1
    return before - u, row * 2, total.amax() > 1e9


def around_a_call_of_torch(u, v):
    u[1:-1] += 2 * v[1:-1]
    v[:, ::2] = u.cumsum(0)[:, ::2] * 3
    return u.T * 2


def own_memory(u, v):
    out = torch.zeros_like(u)
    inner = out[1:-1, 1:-1]
    inner += u[2:, 1:-1] * v[:-2, 1:-1]
    early = out * 2
    out.diagonal().fill_(3)
    out.view(-1)[::7] -= 1
    out[v > 1] = 0.5
    return out, early + inner.amax()


def padded(u, v):
    w = F.pad(u * v, (1, 1, 1, 1))
    return torch.cat([w[2:, 1:-1] - w[:-2, 1:-1], u.flip(1).roll(2, 1) * 2]), (u * 2).roll(
        (1, 3), (0, 1)
    ).diagonal() + 1


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    "step", [shifted, swapped, old_value_read_later, around_a_call_of_torch, own_memory, padded]
)
def test_writes_and_views(step, compiled):
    with fused(step, compiled=compiled) as graph:
        graph.check(torch.randn(19, 37), torch.randn(19, 37))
        if step is not own_memory:
            graph.check(torch.randn(37, 19).T, torch.randn(19, 80)[:, 3:77:2])


def test_arguments_that_overlap_get_the_plain_calls_result():
    def step(u, v):
        u[1:] = 2 * v[1:] + 1
        return u * v

    memory = torch.randn(60)
    with fused(step) as graph:
        graph.check(memory[:30], memory[30:])
        ours, theirs = twin(memory), twin(memory)
        assert torch.equal(graph.function(ours[:30], ours[5:35]), step(theirs[:30], theirs[5:35]))
    assert torch.equal(ours, theirs) and len(graph.programs) == 1


def test_an_operator_that_reads_what_it_writes_raises_as_in_the_plain_call():
    def step(u):
        u[1:] += u[:-1]
        return u * 2 + 1

    with fused(step) as graph, pytest.raises(RuntimeError, match="single memory location"):
        graph.function(torch.randn(40))


def test_a_kernel_that_declines_after_a_write_does_not_double_it():
    def step(u, x):
        u += 2 * x
        return F.gelu(x * 3)

    with fused(step) as graph:
        graph.check(torch.randn(40), torch.randn(40), roundings=8, scaled=True)
        graph.check(torch.randn(40), torch.full((40,), 1e38), runs=False)


def test_parts_of_an_argument_that_the_step_leaves_alone_are_not_written():
    def step(u):
        u[:2] = u[:2] * 2 + 1
        return u[:2].cumsum(0)

    with fused(step) as graph:
        graph.check(torch.randn(6, 40))
    (last, *_) = graph.programs[0].program.operations[::-1]
    assert last.windows[1].shape == (2, 40)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
def test_tiny_matrices(dtype):
    def step(a, b, v):
        c = a @ b + 1
        return c @ c.mT.conj(), torch.einsum("...ij,...j->...i", c, v), (v * v).sum(-1)

    with fused(step, dynamic=True) as graph:
        for batch in (37, 64):
            shapes = (batch, 3, 5), (5, 2), (batch, 2)
            graph.check(*[torch.randn(x, dtype=dtype) for x in shapes], roundings=16, scaled=True)
    assert graph.calls_of_torch() == 0
