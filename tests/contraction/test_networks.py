"""Any labels, many operands, and a path of the caller's."""

import json
import subprocess
import sys

import cotengra
import numpy as np
import opt_einsum
import pytest
import torch
from opt_einsum import get_symbol

import autolayout
from autolayout.contraction import gradients, short_steps
from tests.contraction.like_torch import counting_launches
from tests.contraction.networks import assert_close, network, reference
from tests.contraction.splits import with_peak
from tests.marks import needs_compiler

STRATEGIES = ["native", "lowered", "chunked", pytest.param("compiled", marks=needs_compiler)]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_each_strategy(strategy, dtype):
    equation, tensors = network(1, dtype=dtype)
    assert autolayout.explain(equation, *tensors, strategies=[strategy]).winner == strategy
    found = autolayout.einsum(equation, *tensors, strategies=[strategy])
    assert_close(found, reference(equation, *tensors))
    assert found.is_contiguous()


@pytest.mark.parametrize("mode", ["off", "frozen"])
@pytest.mark.parametrize("seed", range(4))
def test_without_a_plan(mode, seed):
    equation, tensors = network(seed, open_labels=seed)
    with autolayout.configure(mode=mode):
        assert_close(autolayout.einsum(equation, *tensors), reference(equation, *tensors))


@needs_compiler
def test_a_row_of_tiny_steps_is_one_call():
    equation, tensors = network(2, count=90, sizes=(2,))
    with counting_launches() as launches:
        autolayout.einsum(equation, *tensors, strategies=["compiled"])
        launches.clear()
        found = autolayout.einsum(equation, *tensors, strategies=["compiled"])
    assert len(launches) == 1
    assert_close(found, reference(equation, *tensors))


def test_thousands_of_operands_in_sublists(frozen):
    matrices = torch.linalg.qr(torch.randn(2000, 2, 2, dtype=torch.float64)).Q.unbind()
    arguments = [x for i, matrix in enumerate(matrices) for x in (matrix, [7 * i, 7 * i + 7])]
    expected = torch.eye(2, dtype=torch.float64)
    for matrix in matrices:
        expected = expected @ matrix
    assert_close(autolayout.einsum(*arguments), expected)


def test_an_implicit_output_is_sorted(frozen):
    a, b = torch.randn(2, 3, 4), torch.randn(4, 5)
    assert_close(
        autolayout.einsum(a, [10**12, 3, 60], b, [60, np.int64(55)]), (a @ b).permute(1, 2, 0), 1e-5
    )
    far = get_symbol(60_000)
    assert_close(autolayout.einsum(f"{far}\xd7\xe9,\xe9b", a, b), (a @ b).permute(2, 1, 0), 1e-5)


def test_operands_that_change_are_seen(frozen):
    equation, tensors = network(3, count=14, dtype=torch.complex128, sizes=(2, 3))
    changes = [torch.conj, lambda x: x.mT.contiguous().mT, lambda x: x.real, torch.nn.Parameter]
    for change in changes:
        autolayout.einsum(equation, *tensors)
        changed = [change(tensors[0]), *tensors[1:]]
        expected = reference(equation, *[x.to(torch.complex128) for x in changed])
        found = autolayout.einsum(equation, *changed)
        assert_close(found, expected)
        assert found.requires_grad == expected.requires_grad


def test_views_empty_operands_and_integers(frozen):
    x = torch.arange(6, dtype=torch.int32).view(2, 3)
    assert torch.equal(autolayout.einsum("\xe4\xf6->\xf6\xe4", x), x.T)
    assert torch.equal(autolayout.einsum("\xe4\xf6,\xfc\xf6->\xfc", x, x), (x @ x.T).sum(0).int())
    assert torch.equal(
        autolayout.einsum("\xe4i,\xf6i", x[:, :0], x[:, :0]), torch.zeros(2, 2).int()
    )


def test_under_transforms():
    equation, tensors = network(4, count=14)
    batch = torch.stack([tensors[0], 2 * tensors[0]])
    found = torch.vmap(lambda x: autolayout.einsum(equation, x, *tensors[1:]))(batch)
    assert_close(found[1], 2 * reference(equation, *tensors))
    meta = autolayout.einsum(equation, *[x.to("meta") for x in tensors])
    assert meta.is_meta and meta.shape == found.shape[1:]


@pytest.mark.parametrize("by", ["torch", "torch's steps", "ours"])
def test_gradients(by, frozen, monkeypatch):
    monkeypatch.setattr(short_steps, "SECONDS", float(by == "torch"))
    monkeypatch.setattr(gradients, "UNTUNED_PRODUCTS", 0 if by == "ours" else 1 << 12)
    equation, tensors = network(5, dtype=torch.complex128)
    tensors = [x.requires_grad_() for x in tensors]
    results = autolayout.einsum(equation, *tensors), reference(equation, *tensors)
    assert ("Contraction" in results[0].grad_fn.name()) == (by != "torch")
    seed = torch.randn_like(results[0])
    for pair in zip(*(torch.autograd.grad(x, tensors, seed) for x in results), strict=True):
        assert_close(*pair)


def test_a_memory_limit_slices_a_network(frozen):
    side = 7
    across = [[get_symbol(60 + side * i + j) for j in range(side)] for i in range(side)]
    down = [[get_symbol(200 + side * i + j) for j in range(side)] for i in range(side)]
    terms = [
        "".join(across[i][max(j - 1, 0) : min(j + 1, side - 1)])
        + "".join(row[j] for row in down[max(i - 1, 0) : min(i + 1, side - 1)])
        for i in range(side)
        for j in range(side)
    ]
    equation = ",".join(terms) + "->"
    tensors = [torch.rand([4] * len(term), dtype=torch.float64) for term in terms]
    expected, whole = with_peak(lambda: autolayout.einsum(equation, *tensors, memory_limit="none"))
    found, peak = with_peak(lambda: autolayout.einsum(equation, *tensors, memory_limit=200_000))
    assert peak <= 200_000 < whole
    assert_close(found, expected)
    assert_close(found, reference(equation, *tensors))


def test_errors_stay_short():
    equation, tensors = network(6, count=200, sizes=(2,))
    tensors[150] = torch.ones([3] * tensors[150].dim())
    with pytest.raises(Exception, match="size 3 in operand 150") as caught:
        autolayout.einsum(equation, *tensors)
    assert len(str(caught.value)) < 400
    with pytest.raises(ValueError, match="-1 is negative"):
        autolayout.einsum(torch.ones(2), [-1])


@pytest.mark.parametrize(
    "arguments", [("\xe4,\xe4", torch.ones(2), torch.ones(2)), (torch.ones(2), [52])]
)
def test_a_patched_einsum_refuses_what_torch_refuses(arguments):
    with pytest.raises(Exception) as theirs:
        torch.einsum(*arguments)
    with autolayout.patch(), pytest.raises(theirs.type) as ours:
        torch.einsum(*arguments)
    assert str(ours.value) == str(theirs.value)


CHAIN = "ab,bc,cd,de->ea", *[torch.randn(shape) for shape in [(9, 2), (2, 9), (9, 2), (2, 9)]]


@pytest.mark.parametrize(
    ("optimize", "path"),
    [
        ([(0, 1), (0, 2), (0, 1)], ((0, 1), (2, 4), (3, 5))),
        (["einsum_path", (2, 3), (0, 1), (0, 1)], ((2, 3), (0, 1), (4, 5))),
        ([(1,), (1, 3), (0, 1, 2)], None),
        (lambda *_: [(0, 3), (0, 1), (0, 1)], ((0, 3), (1, 2), (4, 5))),
        (cotengra.einsum_tree(CHAIN[0], *[x.shape for x in CHAIN[1:]]), None),
        (cotengra.GreedyOptimizer(), None),
        (opt_einsum.RandomGreedy(max_repeats=2), None),
        *[(name, None) for name in ("dp", "Greedy", "auto-hq", True, False)],
    ],
)
@pytest.mark.parametrize("strategy", ["native", "lowered"])
def test_optimize(optimize, path, strategy, quick):
    options = {"optimize": optimize, "strategies": [strategy]}
    found, expected = autolayout.einsum(*CHAIN, **options), torch.einsum(*CHAIN)
    torch.testing.assert_close(found, expected, check_stride=True, rtol=1e-4, atol=1e-4)
    if path and strategy == "lowered":
        assert autolayout.explain(*CHAIN, **options).details["path"] == path


@pytest.mark.parametrize("label", ["a", "\xe4"])
def test_the_plain_call_follows_a_given_path_too(label, frozen):
    """From the left it overflows, and from the right it does not."""
    tensors = [torch.full((2, 2), value) for value in (1e30, 1e30, 1e-30)]
    equation = f"{label}b,bc,cd"
    options = {"strategies": ["native"]}
    assert autolayout.einsum(equation, *tensors, optimize=[(0, 1), (0, 1)], **options).isinf().all()
    assert (
        autolayout.einsum(equation, *tensors, optimize=[(1, 2), (0, 1)], **options).isfinite().all()
    )


@pytest.mark.parametrize(
    ("optimize", "kind", "message"),
    [
        ("best", ValueError, "'best' is no search"),
        (3, TypeError, "must be a path"),
        ([(0, "1")], TypeError, "must be a path"),
        ([(0, 1), (0, 3)], ValueError, r"step 1 .* \(0, 3\).* below 3"),
        ([(0, 0)], ValueError, "distinct"),
        ([(0, 1)], ValueError, "leaves 3 of 4"),
    ],
)
def test_a_bad_optimize(optimize, kind, message):
    with pytest.raises(kind, match=message):
        autolayout.einsum(*CHAIN, optimize=optimize)


def test_another_process_searches_for_no_path(tmp_path):
    script = """
import sys, json, autolayout, opt_einsum
from tests.contraction.networks import *
searches = []
def counted(*arguments):
    searches.append(1)
    return opt_einsum.paths.greedy(*arguments)
opt_einsum.paths.register_path_fn("counted", counted)
equation, tensors = network(7)
with autolayout.configure(cache_dir=sys.argv[1], mode=sys.argv[2], effort="quick"):
    found = autolayout.einsum(equation, *tensors, optimize="counted")
assert_close(found, reference(equation, *tensors))
print(json.dumps([len(searches), autolayout.stats().loaded]))
"""
    runs = [
        subprocess.run(
            [sys.executable, "-c", script, tmp_path, mode], capture_output=True, check=True
        )
        for mode in ("tune", "strict")
    ]
    assert [json.loads(run.stdout) for run in runs] == [[1, 0], [0, 1]]


@pytest.mark.parametrize("limit", [None, "8MiB"])
@pytest.mark.parametrize("make", [lambda: [(1, 2), (0, 1)], opt_einsum.BranchBound])
def test_gradients_with_a_given_path(make, limit, frozen):
    tensors = [torch.rand(300, 300, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    found = autolayout.einsum("ij,jk,kl->il", *tensors, optimize=make(), memory_limit=limit)
    results = found, torch.linalg.multi_dot(tensors)
    for pair in zip(*(torch.autograd.grad(x.sum(), tensors) for x in results), strict=True):
        assert_close(*pair)


def test_a_sublist_label_that_is_text_is_named():
    with pytest.raises(TypeError, match="label 'i' is not an integer"):
        autolayout.einsum(torch.ones(2), ["i"])
