import random
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import autolayout
from autolayout.engine.spec.identity import source_hash, structure_hash
from autolayout.engine.spec.reach import reach_of
from autolayout.engine.spec.tensors import bucket
from autolayout.functions.callee import Callee
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Options
from autolayout.torch_api.tensors import tensor_guard


def anything(*args, **kwargs):
    return None


def spec_of(*args, **kwargs):
    return Callee(anything, Options()).describe(Invocation(args, kwargs)).spec


@dataclass
class Pair:
    first: object = None
    second: object = None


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
        items = [random_value(rng, pool, depth + 1) for _ in range(rng.randrange(3))]
        keys = rng.choice(["ab", "ba", (0, 1), (False, True)])
        kinds = [tuple, list, lambda x: dict(zip(keys, x, strict=False)), lambda x: Pair(*x)]
        return rng.choice(kinds)(items)
    return rng.choice([None, 0, 1, True, False, 1.0, 0.5, 100, 101, 300, "1", slice(1), int, len])


def test_equal_signatures_imply_equal_specs():
    rng, target, specs, repeats = random.Random(0), Callee(anything, Options()), {}, 0
    for _ in range(4000):
        pool = []
        args = tuple(random_value(rng, pool) for _ in range(rng.randrange(3)))
        kwargs = {name: random_value(rng, pool) for name in rng.sample("ab", rng.randrange(2))}
        with (
            torch.set_grad_enabled(rng.random() < 0.8),
            torch.autocast("cpu", enabled=rng.random() < 0.2),
        ):
            spec = target.describe(Invocation(args, kwargs)).spec
            stale = target.last_walk(args, kwargs)
            for key, tensors in filter(None, (stale, target.signature(args, kwargs))):
                known = {theirs for accepts, theirs in specs.get(key, ()) if accepts(*tensors)}
                assert known <= {spec}
            specs.setdefault(key, []).append((tensor_guard(tensors), spec))
        repeats += bool(known)
    assert repeats > 1000 and len(specs) > 500


@pytest.mark.parametrize("count", [2, 5, 70])
def test_a_call_with_one_tensor_twice_is_not_bound_like_one_without(count):
    tensors = [torch.ones(3) for _ in range(count)]
    fast = autolayout.dispatch(lambda given: sum(given["x"]))
    fast({"x": tensors})
    with autolayout.configure(mode="strict"):
        for _ in range(2):
            fast({"x": [x.clone() for x in tensors]})
            with pytest.raises(autolayout.PlanMissError, match="the same tensor"):
                fast({"x": [*tensors[:-1], tensors[0]]})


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
        "from autolayout.engine.spec.identity import *\n"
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


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
    ],
)
def test_a_tensor_without_strides_does_not_get_the_binding_of_a_dense_one(make):
    x, fast = torch.ones(3, 3), autolayout.dispatch(lambda x: x.dim())
    assert [fast(x), fast(x), fast(make(x)), fast(make(x)), fast(x)] == [2] * 5
    assert "cannot see into" in autolayout.explain(fast, make(x)).reason


def test_the_quick_test_of_a_plain_binding_sees_what_a_spec_does():
    x, y = torch.ones(4, 4), torch.ones(4, 4)
    fast = autolayout.dispatch(lambda given, n, flag: given["a"][0] + given["b"])
    usual = ({"a": [x, 0.5], "b": y}, 3), {"flag": True}
    fast(*usual[0], **usual[1])
    with autolayout.configure(mode="strict"):
        for _ in range(2):
            fast(*usual[0], **usual[1])
        matches = fast._autolayout.dispatched.bindings.is_plain_again
        assert matches(({"b": y.clone(), "a": [x, 2.0]}, 3), {"flag": True})
        for given in ({"a": [x.T, 0.5], "b": y}, {"a": [x, 1], "b": y}, {"a": [x, 0.5], "c": y}):
            assert not matches((given, 3), usual[1])
        assert not matches((usual[0][0], 4), usual[1]) and not matches(usual[0], {"flag": False})
        contexts = [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
        contexts += [torch.profiler.profile, lambda: autolayout.configure(effort="full")]
        for context in contexts:
            with context():
                assert not matches(*usual)
        for backend in (torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv):
            backend.fp32_precision = "bf16"
            matched = matches(*usual)
            backend.fp32_precision = "none"
            assert not matched
        assert matches(*usual)


def test_a_container_is_not_asked_for_its_truth():
    class Undecided(tuple):
        def __bool__(self):
            raise ValueError

    x, fast = torch.ones(3), autolayout.dispatch(lambda x, others: x + len(others))
    for others in (Undecided(), Undecided(), Undecided([1]), Undecided()):
        assert torch.equal(fast(x, others), x + len(others))
