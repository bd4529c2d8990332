import itertools
import pickle
import pkgutil
import random
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout.contraction.planning.recipe import Recipe
from autolayout.hardware.devices import CPU
from autolayout.layers.steps.variant import Variant
from autolayout.program.arena import ALIGNMENT, Lifetime, plan
from autolayout.program.builder import Builder
from autolayout.program.call import named
from autolayout.targets.runner import Runner
from tests.contraction.random_calls import binder_of
from tests.graph.forcing import Net, batch_norm, forced
from tests.marks import needs_compiler
from tests.program.plain_data import assert_plain_data

CHAIN = "ab,bc,ic->ia"
PATH = ((0, 1), (2, 3))
RECIPES = {
    "torch": Recipe(),
    "gemm": Recipe(PATH, (Variant("gemm", 1, buffered=True), Variant("gemm"))),
    "multiply": Recipe(PATH, (Variant("multiply"),) * 2),
    "kernels": Recipe(PATH, (Variant("indexed"), Variant("tiles", 3))),
    "pieces": Recipe(PATH, (Variant("gemm", buffered=True), Variant("tiles")), pieces={"d": 64}),
}


def einsum_program(recipe, rows=203):
    tensors = [torch.randn(shape) for shape in [(20, 30), (30, 40), (rows, 40)]]
    return binder_of(CHAIN, tensors).lowered(recipe).program, tensors


def graph_program(*way):
    def block(m, x):
        y = F.max_pool2d(m.norm(m.conv(x)).relu(), 2).flatten(2).mT
        y = m.out(y + torch.arange(16.0)).cumsum(1)
        return F.scaled_dot_product_attention(y[None], y[None], y[None]).topk(2).values

    net = Net(block, conv=nn.Conv2d(16, 16, 3), norm=batch_norm(16), out=nn.Linear(16, 16))
    x, given = torch.randn(2, 16, 10, 10), []
    torch.compiler.reset()
    with torch.no_grad(), forced(*way) as ran, pytest.MonkeyPatch.context() as patch:
        real = Runner.__call__
        patch.setattr(Runner, "__call__", lambda self, xs: given.append(xs) or real(self, xs))
        torch.compile(net, backend="autolayout")(x)
        return ran[0].program, [each.detach() for each in given[0]], net(x)


@needs_compiler
def test_saved_programs_run_in_another_process(tmp_path, shared_kernels):
    cases = [graph_program("packed", 0, True), graph_program("onednn", 0, False)]
    assert cases[0][0].kernels and not cases[1][0].kernels and all(x[0].packed for x in cases)
    for recipe in RECIPES.values():
        program, tensors = einsum_program(recipe)
        cases.append((program, tensors, torch.einsum(CHAIN, *tensors)))
    for program, *_ in cases:
        assert_plain_data(program)
    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    script = """
        import functools, pickle, sys, torch
        from autolayout.targets.runner import Runner
        from autolayout.targets.weights import Keeper, Policy

        keep = functools.partial(Keeper, policy=Policy("watched", None))
        for program, tensors, want in pickle.load(open(sys.argv[1], "rb")):
            got = Runner(program, torch.device("cpu"), keep)(tensors)
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
            print("right")
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path / "cases"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["right"] * len(cases), done.stderr


def test_programs_are_equal_if_they_do_the_same():
    programs = [einsum_program(recipe)[0] for recipe in RECIPES.values()]
    assert programs == [einsum_program(recipe)[0] for recipe in RECIPES.values()]
    assert all(a != b and str(a) != str(b) for a, b in itertools.combinations(programs, 2))
    assert programs[1] != einsum_program(RECIPES["gemm"], rows=204)[0]


@pytest.mark.parametrize(
    "function",
    [F.gelu, F.max_pool2d, torch.fft.fft, torch.Tensor.add_, torch.ops.aten.add.Tensor, getattr],
    ids=lambda function: function.__name__,
)
def test_torchs_functions_have_names_that_any_process_resolves(function):
    assert pkgutil.resolve_name(named(function).name) is function


def test_a_function_that_takes_anothers_name_is_still_itself():
    def relu(x):
        return -x

    relu.__module__, relu.__qualname__ = F.relu.__module__, "relu"
    assert named(relu).bound() is relu and named(F.relu).bound() is F.relu


def test_buffers_that_live_at_once_never_overlap():
    rng = random.Random(0)
    for _ in range(200):
        firsts = sorted(rng.randrange(20) for _ in range(rng.randint(1, 25)))
        lives = [
            Lifetime(slot, first, first + rng.randrange(6), rng.randint(1, 900))
            for slot, first in enumerate(firsts)
        ]
        starts, nbytes = plan(lives, margin=128)
        for a, b in itertools.combinations(lives, 2):
            is_apart = starts[a.slot] + a.nbytes <= starts[b.slot]
            assert a.last < b.first or is_apart or starts[b.slot] + b.nbytes <= starts[a.slot]
        assert all(starts[x.slot] % ALIGNMENT == 0 for x in lives)
        assert max(starts[x.slot] + x.nbytes for x in lives) + 128 <= nbytes


def test_a_chain_of_copies_needs_room_for_two():
    builder = Builder()
    x = builder.given((32, 32), (32, 1), torch.float64)
    for turn in range(9):
        x = builder.laid_out(x, (0, 1) if turn % 2 else (1, 0))
    program, given = builder.finish([x]), torch.randn(32, 32, dtype=torch.float64)
    assert program.peak_bytes == 2 * given.nbytes
    result = Runner(program, CPU)([given])
    assert torch.equal(result, given) and result.stride() == (1, 32)
