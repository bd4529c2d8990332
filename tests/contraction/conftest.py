from dataclasses import replace

import pytest
import torch

import autolayout
from autolayout.contraction import gradients, short_steps
from autolayout.contraction.call import EinsumCall
from autolayout.contraction.lowerings.lower import default_recipe
from autolayout.errors import UnfitPlanError
from autolayout.layers.steps.variant import Variant
from autolayout.support.dtypes import HALF_DTYPES
from tests.contraction.like_torch import counting_launches


@pytest.fixture(autouse=True)
def own_gradients(monkeypatch):
    """Most calls here are so short that torch's autograd would get them."""
    monkeypatch.setattr(short_steps, "SECONDS", 0.0)
    monkeypatch.setattr(short_steps, "TUNED_SECONDS", 0.0)
    monkeypatch.setattr(gradients, "UNTUNED_PRODUCTS", 0)


@pytest.fixture
def strategy(request, monkeypatch):
    """Untuned, "compiled" would be the plain call. Here it is a kernel that serves every size.

    The test fails if no kernel ran, unless its `dtype` has none, or it uses `may_need_no_kernel`.
    """
    if request.param != "compiled":
        yield request.param
        return
    request.getfixturevalue("shared_kernels")
    untuned = EinsumCall.default

    def default(call):
        if tuple(call.strategies) != ("compiled",) or call.problem.dtype is None:
            return untuned(call)
        recipe = default_recipe(call.problem, call.binder.torch_path)
        steps, widen = (Variant("indexed"),) * len(recipe.steps), call.problem.dtype in HALF_DTYPES
        choice = replace(recipe, steps=steps, widen=widen).choice("compiled")
        try:
            call.bind(choice)
        except UnfitPlanError:
            return untuned(call)
        return choice

    monkeypatch.setattr(EinsumCall, "default", default)
    with counting_launches() as launches:
        yield "compiled"
    dtype = request.node.callspec.params.get("dtype", torch.float32)
    has_kernels = dtype.is_floating_point or dtype.is_complex
    assert launches or not has_kernels or "may_need_no_kernel" in request.fixturenames


@pytest.fixture
def may_need_no_kernel():
    """For a test with calls that compute nothing, such as those of empty operands."""


@pytest.fixture
def frozen():
    with autolayout.configure(mode="frozen"):
        yield


@pytest.fixture
def quick():
    with autolayout.configure(effort="quick"):
        yield
