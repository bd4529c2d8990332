"""Seeded random programs of views, writes, rolls and arithmetic, each on several sizes."""

import random

import pytest
import torch

from tests.graph.fused.checking import fused

VIEWS = ["{}", "{}", "{}.transpose(0, 1)", "{}[:1]", "{}[:, -1:]", "{}[..., 1:2]", "{}[2]"]
MOVES = [
    *("{}.roll(1, 0)", "{}.roll(-2, 1)", "{}.roll((3, 1), (1, 2))", "{}.flip(1)", "{}.clone()"),
    *("{}.contiguous()", "torch.cat([{0}[:, 3:], {0}[:, :3] * 2], 1)", "{0} + {0}.amax(1, True)"),
    *("torch.stack({}.unbind(2)[::-1], 2)", "{0} - {0}.amin(2, True)", "{}.cumsum(0).clamp(-1, 1)"),
    *("{0}.reshape(-1).reshape({0}.shape)", "torch.zeros_like({})", "{0} * {0}.max()"),
]
PARTS = [
    *[("1:-1", "2:"), ("1:-1, 1:-1", ":-2, 2:"), (":, 0", ":, -1"), ("..., 0", "..., 1")],
    *[(":", ":"), (":, :4:2", ":, 1:5:2"), ("0, 1", "2, 3")],
]
FORMULAS = [
    "{} + {}",
    "{} * {}",
    "{} - 0.5 * {}",
    "torch.where({0} > 0, {0}, {1})",
    "{} / ({}.abs() + 1)",
]


def program(seed):
    chance, names, lines = random.Random(seed), ["a", "b", "c"], []

    def pick():
        return chance.choice(names[-4:] if chance.random() < 0.7 else names)

    for at in range(chance.randint(5, 14)):
        kind = chance.random()
        if kind < 0.3:
            (part, other), target = chance.choice(PARTS), pick()
            value = chance.choice([f"{pick()}[{other}] * 2", f"{pick()}[{other}].clone()", "0.25"])
            lines.append(f"{target}[{part}] {chance.choice(['=', '+=', '*='])} {value}")
            continue
        formula = chance.choice(FORMULAS).format(pick(), chance.choice(VIEWS).format(pick()))
        lines.append(f"v{at} = {chance.choice(MOVES).format(pick()) if kind < 0.6 else formula}")
        names.append(f"v{at}")
    results = ", ".join(f"{pick()}{chance.choice(['', ' * 2', '[1:] + 1'])}" for _ in range(2))
    return "\n    ".join(["def step(a, b, c):", *lines, f"return {results}, a * b + 1"])


def run(seed):
    """Returns whether a program has given each result."""
    chance, source = random.Random(seed), program(seed)
    exec(source, names := {"torch": torch})
    dtype = chance.choice([torch.float32, torch.float64])
    depth, order = chance.choice([2, 3, 5, 18]), chance.choice([(0, 1, 2), (2, 0, 1)])
    with fused(names["step"], dynamic=True) as graph:
        for size in (chance.choice([6, 11]), 23, 34):
            shape = size, size, depth
            given = [torch.empty_permuted(shape, order, dtype=dtype).normal_() for _ in range(3)]
            graph.check(*given, runs=None, label=source)
    return len(graph.programs) == 3


@pytest.mark.parametrize("seeds", [range(start, start + 2) for start in range(0, 8, 2)])
def test_random_programs_have_the_plain_calls_bits(seeds):
    assert all(map(run, seeds))
