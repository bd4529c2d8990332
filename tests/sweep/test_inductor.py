"""What Inductor compiles for us is right on any data, and all else is torch's own kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import autolayout
from autolayout.functions.strategies import decompositions, fusible, inductor
from autolayout.targets.lookup import HOST
from tests.data_kinds import KINDS, assert_same_elements, like
from tests.sweep.fusible import differences, recording

pytestmark = [
    pytest.mark.skipif(bool(HOST.inductor_obstacle()), reason="needs a C++ compiler"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


def ours(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend=inductor.backend, fullgraph=True, **options)


def test_each_fusible_operator_is_swept_and_right():
    with recording() as seen:
        assert not differences(torch.float32)
    narrowing = {"prims.convert_element_type.default"} if torch.__version__ < "2.13" else set()
    assert seen["compiled"] >= fusible.FUSIBLE
    assert seen["left"] == narrowing
    assert seen["decomposed"] == set(map(str, decompositions.table()))


def delicate(x):
    image = x[None, None]
    return (
        *(x.expm1(), x.erf(), x.atanh(), x.sinh(), x.asinh(), F.elu(x), F.gelu(x), F.softplus(x)),
        *(x.std(1), x.var(0), x.norm(dim=1), F.layer_norm(x, x.shape[1:]), x.logsumexp(1)),
        *(x.cumsum(1), x.prod(1), x.argmax(1), x.long(), x % 3, x // 0.1, x**1.7),
        *(torch.add(x, x, alpha=-3), x.lerp(x, 0.3), F.hardshrink(x), F.softshrink(x)),
        *(F.interpolate(image, (9, 31), mode="bilinear"), F.interpolate(image, None, 1.7)),
        *(F.avg_pool2d(image, 3), F.max_pool2d(image, 2), x @ x.T, x[:1].T @ x[:1]),
    )


def test_other_operators_are_torchs_own_kernels(monkeypatch):
    monkeypatch.setenv("CI", "1")  # Inductor then refuses to fall back where it could decompose.
    compiled, blank = ours(delicate), torch.empty(20, 40)
    for kind in KINDS:
        x = like(blank, kind)
        assert_same_elements(compiled(x), delicate(x), roundings=0, signed_zeros=True, label=kind)


@pytest.mark.parametrize("dynamic", [False, True])
def test_long_sums_do_not_drift(dynamic):
    def sums(x, y):
        return x.sum(0), x.T.mean(1), x[:4000].sum(0), x.sum(), y.sum(0), y[:4001].mean(0)

    x, y = torch.full((2**16, 16), 0.1), torch.full((2**16, 16), 0.1, dtype=torch.float64)
    with recording() as seen:
        got = ours(sums, dynamic=dynamic)(x, y)
    assert not seen["left"]
    for each, count in zip(got, (2**16, 1, 4000, 2**20, 2**16, 1), strict=True):
        exact = torch.full_like(each, 0.1) * count
        assert_same_elements(each, exact, roundings=8, label=count)


def test_backward_and_other_sizes_under_careless_settings():
    """The settings would reorder the sum, and take tanh from an exponential."""

    def step(x):
        return (
            x.expm1() + x.tanh(),
            (x + 1) - 1,
            x * 0.0,
            x * -0.0,
            x.double().sum(1),
            x.roll((2, -3), (0, 1)),
        )

    careless = {
        "cpp.enable_unsafe_math_opt_flag": True,
        "cpp.enable_floating_point_contract_flag": "fast",
        "cpp.use_decompose_tanh": True,
    }
    compiled = ours(step, dynamic=True)
    with torch._inductor.config.patch(careless):
        for shape, scale, shift in (((20, 90), 1e-9, 0), ((23, 101), 1, -30)):
            x = (torch.rand(shape) * scale + shift).requires_grad_()
            got, plain = compiled(x), step(x)
            assert_same_elements(got, plain, signed_zeros=True)
            got, plain = (torch.autograd.grad(each[0].sum(), x) for each in (got, plain))
            assert_same_elements(got, plain)


def test_the_users_own_compilations_share_nothing_with_ours():
    def step(x):
        return x.expm1()

    def operators_of(compiled):
        compiled(x := torch.full((64,), 1e-9))
        with torch.profiler.profile() as profile:
            compiled(x)
        return {event.name for event in profile.events()}

    assert "aten::expm1" in operators_of(ours(step))
    assert "aten::expm1" not in operators_of(torch.compile(step))
    hits = counters["inductor"]["fxgraph_cache_hit"]
    assert "aten::expm1" in operators_of(ours(step))
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1


def test_a_compiler_that_relaxes_arithmetic_is_refused(tmp_path):
    (script := tmp_path / "cxx").write_text('#!/bin/sh\nexec c++ "$@" -ffast-math\n')
    script.chmod(0o755)
    with (
        torch._inductor.config.patch({"cpp.cxx": (str(script),)}),
        pytest.raises(Exception, match="relax the rules of floating-point"),
    ):
        ours(lambda x: x + 1)(torch.ones(64))


def test_dispatch_compiles_in_this_way():
    fast = autolayout.dispatch(torch.expm1, strategies=["compiled"])
    assert autolayout.explain(fast, x := torch.rand(64)).winner == "compiled"
    assert torch.equal(fast(x * 1e-9), torch.expm1(x * 1e-9))
