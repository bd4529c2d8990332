import random
import subprocess
import sys

import pytest
import torch
from torch import nn

from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Options
from autolayout.functions.target import Target
from autolayout.spec.identity import source_hash, structure_hash
from autolayout.spec.reach import reach_of
from autolayout.spec.tensors import bucket


def anything(*args, **kwargs):
    return None


def spec_of(*args, **kwargs):
    return Target(anything, Options()).describe(Invocation(args, kwargs)).spec


def random_value(rng, pool, depth=0):
    kind = rng.random()
    if kind < 0.15 and pool:
        return rng.choice(pool)
    if kind < 0.55:
        tensor = torch.zeros(rng.choice([(3,), (3, 3), (1, 3)]))
        change = rng.choice([torch.t, torch.clone, torch.Tensor.double, torch.Tensor.to_sparse])
        pool.append(change(tensor).requires_grad_(rng.random() < 0.2))
        return pool[-1]
    if kind < 0.7 and depth < 2:
        items = [random_value(rng, pool, depth + 1) for _ in range(rng.randrange(2))]
        return rng.choice([tuple, list, lambda items: dict(zip("a", items, strict=False))])(items)
    return rng.choice([None, 0, 1, True, False, 1.0, 0.5, 100, 101, 300, "1", slice(1), int, len])


def test_equal_signatures_imply_equal_specs():
    rng, target, specs, repeats = random.Random(0), Target(anything, Options()), {}, 0
    for _ in range(4000):
        pool = []
        args = tuple(random_value(rng, pool) for _ in range(rng.randrange(3)))
        kwargs = {name: random_value(rng, pool) for name in rng.sample("ab", rng.randrange(2))}
        with (
            torch.set_grad_enabled(rng.random() < 0.8),
            torch.autocast("cpu", enabled=rng.random() < 0.2),
        ):
            signature = target.signature(args, kwargs)
            spec = target.describe(Invocation(args, kwargs)).spec
        repeats += signature in specs
        assert specs.setdefault(signature, spec) == spec
    assert repeats > 1000 and len(specs) > 500


def test_buckets_are_powers_of_two():
    assert [bucket(n) for n in (0, 1, 2, 3, 64, 65)] == [0, 1, 2, 4, 64, 128]


def test_what_a_spec_does_not_tell_apart():
    assert spec_of(torch.ones(33, 5), 0.1, 100) == spec_of(torch.zeros(64, 8), 0.7, 128)


@pytest.mark.parametrize(
    ("other", "field"),
    [
        (torch.ones(8, 8).T, "#0.strides"),
        (torch.ones(8, 16)[:, :8], "#0.strides"),
        (torch.ones(8).expand(8, 8), "#0.strides"),
        (torch.ones(8, 9), "#0.sizes"),
        (torch.ones(8, 8).half(), "#0.dtype"),
        (torch.ones(8, 8, requires_grad=True), "#0.grad"),
    ],
)
def test_what_a_spec_tells_apart(other, field):
    assert list(spec_of(torch.ones(8, 8)).differences(spec_of(other))) == [field]


def test_a_container_that_holds_itself_is_opaque():
    loop = []
    loop.append(loop)
    assert "itself" in dict(spec_of(loop).fields)["opaque"]


def hash_of(source):
    namespace = {"__name__": "script"}
    exec(source, namespace)
    return source_hash(reach_of(namespace["f"]))


SOURCE = """
DIM = 0
class Tool:
    def use(self, x): return x + 1
def helper(x): return Tool().use(x).sum(DIM)
def make(scale): return lambda x: helper(x) * scale
f = make(2)
def unrelated(): return 5
"""


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        (".sum(", ".mean(", True),
        ("x + 1", "x + 2", True),
        ("make(2)", "make(3)", True),
        ("DIM = 0", "DIM = 1", True),
        ("return 5", "return 6", False),
        ("DIM = 0", "\n# A comment.\nDIM = 0", False),
    ],
)
def test_the_source_hash_follows_helpers_and_scalars(old, new, changes):
    assert (hash_of(SOURCE) != hash_of(SOURCE.replace(old, new))) == changes


def test_the_source_hash_is_the_same_in_another_process(monkeypatch):
    source = "def f(x): return x in {'a', 'b', 'c', 'd'} or marker\nmarker = object()"
    script = (
        "from autolayout.spec.identity import *\n"
        f"space = {{'__name__': 'script'}}; exec({source!r}, space)\n"
        "print(source_hash(reach_of(space['f'])))"
    )
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == hash_of(
        source
    )


def test_a_module_is_known_by_its_structure_and_not_its_weights():
    assert structure_hash(nn.Conv2d(2, 2, 3)) == structure_hash(nn.Conv2d(2, 2, 3))
    assert structure_hash(nn.Conv2d(2, 2, 3)) != structure_hash(nn.Conv2d(2, 2, 3, stride=2))
