"""A graph's stored recipe, however it was altered, gives the plain result."""

import random

import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from autolayout.engine.plan import Choice
from autolayout.graph.log import GraphLog
from autolayout.graph.recipe import AS_CAPTURED, BY_TORCH
from autolayout.layers.convolution import Layer
from autolayout.targets.lookup import HOST
from tests.graph.forcing import Net, batch_norm, is_available, programs_run
from tests.marks import needs_compiler
from tests.operators.forcing import assert_same
from tests.stored_recipes import NUMBERS, alter, with_plan

NAMES = [*HOST.lowerings[Layer], BY_TORCH, AS_CAPTURED]
SOURCES = ["copy", "chain", "norm", "panels", "winograd", "depthwise", "../../evil"]


def network():
    """A layer of each kind, with padding, BatchNorm, a residual and an activation to fuse."""

    def forward(m, x):
        x = (m.norm(m.square(x)) + x).relu()
        x = m.long(x.view(2, 1, -1)).view_as(x)
        x = m.up(m.depthwise(F.pad(x, (0, 1, 0, 1))))
        return m.linear(F.layer_norm(x.flatten(2).mT, [16])).tanh()

    return Net(
        forward,
        square=nn.Conv2d(16, 16, 3, padding=1),
        norm=batch_norm(16),
        long=nn.Conv1d(1, 1, 15, padding=7),
        depthwise=nn.Conv2d(16, 16, 3, 2, groups=16),
        up=nn.ConvTranspose2d(16, 16, 2, 2),
        linear=nn.Linear(16, 20),
    )


def altered(rng, layers):
    def number():
        return rng.choice(NUMBERS)

    def layer():
        usual = 2 if (method := rng.choice(NAMES)) == "winograd" else 0
        return {"method": method, "size": rng.choice([usual, usual, 0, 2, 4, number()])}

    def kernels():
        name = {"source": rng.choice(SOURCES), "panel": number()}
        return [name | {"size": number()} if rng.random() < 0.2 else name]

    recipe = {"layers": [layer() for _ in range(layers)], "compiled": rng.random() < 0.7}
    of_layer = {"method": lambda: "eval", "nanoseconds": number, "plain_nanoseconds": number}
    of_recipe = {"kernels": kernels, "compiled": bool, "other": number}
    of_recipe["layers"] = lambda: [layer() for _ in range(rng.randrange(2 * layers))]
    for _ in range(rng.randrange(3)):
        alter(rng, rng.choice(recipe["layers"]), of_layer)
    if rng.random() < 0.5:
        alter(rng, recipe, of_recipe)
    return Choice(rng.choice(["graph"] * 9 + ["eval"]), recipe)


@needs_compiler
def test_altered_recipes():
    rng, model, x, log = random.Random(0), network(), torch.randn(2, 16, 10, 12), GraphLog()
    compiled, want, refusals = torch.compile(model, backend="autolayout"), model(x), 0

    def run():
        result = log.record(lambda: compiled(x))
        assert log.details()["layers"]  # What `explain` prints.
        return result

    with autolayout.configure(mode="frozen"), programs_run() as ran:
        run()
        ((captured, found),) = log.plans.items()
        for _ in range(200):
            choice = altered(rng, len(captured.graph.layers()))
            before = len(ran)
            got, warned = with_plan(found.spec, choice, run)
            assert_same(got, want, choice, tolerance=5e-5)
            assert warned or len(ran) > before, choice
            refusals += bool(warned)
    assert refusals >= 30
    assert {x for program in ran for x in program.methods} >= set(filter(is_available, NAMES))
