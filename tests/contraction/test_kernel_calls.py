"""Kernels through the public call, with all that can surround them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import autolayout
from autolayout.contraction.planning.recipe import Recipe
from autolayout.engine.dispatcher import replace_plan
from autolayout.engine.plan import Decision
from autolayout.layers.steps.variant import Variant
from autolayout.settings import current
from autolayout.support.tables import forget_bindings
from tests.contraction.like_torch import assert_like_torch, counting_launches
from tests.contraction.random_calls import assert_right
from tests.marks import needs_compiler

pytestmark = needs_compiler

CALLS = {
    "bij,bj->bi": [(3000, 5, 7), (3000, 7)],
    "iaj,jk->kai": [(40, 30, 50), (50, 60)],
    "ab,bc,cd->da": [(900, 20), (20, 30), (30, 10)],
}


@pytest.fixture(params=CALLS)
def call(request):
    return request.param, [torch.randn(shape) for shape in CALLS[request.param]]


@pytest.fixture
def launching():
    """Makes a call twice. The first one tunes, and the second must launch a kernel."""

    def twice(make):
        make()
        launches.clear()
        result = make()
        assert launches
        return result

    with counting_launches() as launches:
        yield twice


def test_like_torch(call, launching):
    launching(lambda: assert_like_torch(*call, strategies=["compiled"]))


def test_into_a_strided_out(call, launching):
    equation, tensors = call
    memory = torch.full((*torch.einsum(equation, *tensors).shape[::-1], 2), torch.nan)
    out = memory[..., 0].permute(*reversed(range(memory.dim() - 1)))
    launching(lambda: autolayout.einsum(equation, *tensors, out=out, strategies=["compiled"]))
    assert_right(out, equation, tensors)
    assert memory[..., 1].isnan().all()


def test_in_chunks_from_a_mapped_file(launching, tmp_path):
    left, right = torch.randn(30_000, 5, 7), torch.randn(30_000, 7)
    mapped = np.memmap(tmp_path / "left", np.float32, "w+", shape=tuple(left.shape))
    mapped[:] = left.numpy()
    options = {"strategies": ["compiled", "chunked"], "memory_limit": "1MiB"}
    kernel = Recipe(((0, 1),), (Variant("loops"),))
    spec = autolayout.explain("bij,bj->bi", mapped, right, **options).spec
    replace_plan(spec, current(), Decision(kernel.choice("compiled"), "planted"))
    forget_bindings()
    result = launching(lambda: autolayout.einsum("bij,bj->bi", mapped, right, **options))
    assert_right(result, "bij,bj->bi", [left, right])
    assert autolayout.explain("bij,bj->bi", mapped, right, **options).details["chunks"] > 3


def test_from_several_threads(call, launching):
    equation, tensors = call

    def scaled(factor):
        operands = [tensors[0] * factor, *tensors[1:]]
        assert_right(
            autolayout.einsum(equation, *operands, strategies="compiled"), equation, operands
        )

    scaled(1)
    with ThreadPoolExecutor(4) as pool:
        launching(lambda: list(pool.map(scaled, range(1, 13))))


def test_gradients(call, launching):
    equation, tensors = call
    tensors = [tensor.double().requires_grad_() for tensor in tensors]
    result = autolayout.einsum(equation, *tensors, strategies=["compiled"])
    seed = torch.randn_like(result)
    ours = launching(lambda: torch.autograd.grad(result, tensors, seed, retain_graph=True))
    torch.testing.assert_close(
        ours, torch.autograd.grad(torch.einsum(equation, *tensors), tensors, seed)
    )
