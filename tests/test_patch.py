import threading

import einops
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import autolayout
from tests.contraction.like_torch import run_script
from tests.marks import needs_torchscript

REAL = torch.einsum


def specs():
    stats = autolayout.stats()
    return stats.tuned + stats.loaded + stats.untuned


def product(a, b):
    return torch.einsum("bij,bjk->bik", a, b)


@pytest.fixture
def operands():
    return torch.randn(8, 64, 48), torch.randn(8, 48, 32)


@pytest.fixture(autouse=True)
def no_compiling():
    autolayout.configure(effort="quick")


@pytest.mark.parametrize(
    "call",
    [
        product,
        lambda a, b: torch.einsum("bij,bjk->bik", [a, b]),
        lambda a, b: torch.einsum(a, [..., 0, 1], b, [..., 1, 2]),
        lambda a, b: einops.einsum(a, b, "b row sum, b sum col -> b row col"),
    ],
)
def test_other_peoples_calls_come_here(call, operands):
    expected, before = call(*operands), specs()
    with autolayout.patch():
        assert_close(call(*operands), expected, check_stride=True, rtol=1e-4, atol=1e-4)
    assert specs() > before and torch.einsum is REAL


def test_patches_nest_and_end_on_errors():
    with pytest.raises(KeyError), autolayout.patch():
        with autolayout.patch():
            pass
        assert torch.einsum is not REAL
        raise KeyError
    assert torch.einsum is REAL


def test_a_bare_patch_holds_for_the_process():
    request, seen = autolayout.patch(), []
    try:
        with autolayout.patch():
            pass
        thread = threading.Thread(target=lambda: seen.append(torch.einsum is REAL))
        thread.start()
        thread.join()
    finally:
        request.__exit__(None, None, None)
    assert seen == [False] and torch.einsum is REAL


def test_a_reference_kept_after_the_patch_is_torchs_function(operands):
    with autolayout.patch():
        kept = torch.einsum
    before = specs()
    assert torch.equal(kept("bij,bjk->bik", *operands), product(*operands))
    assert specs() == before


@pytest.mark.parametrize(
    "args",
    [(), ("ij",), ("ij,jk", torch.ones(2, 3), torch.ones(4, 5)), ("i", np.ones(2))],
)
def test_errors_are_torchs(args):
    with pytest.raises(Exception) as plain:
        REAL(*args)
    with autolayout.patch(), pytest.raises(plain.type):
        torch.einsum(*args)


def test_torch_function_still_sees_einsum(operands):
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "handled" if func in handled else NotImplemented

    with autolayout.patch():
        handled = {torch.einsum}
        assert product(operands[0].as_subclass(Logged), operands[1]) == "handled"


@pytest.mark.parametrize(
    "convert",
    [
        lambda f: torch.compile(f, backend="eager", fullgraph=True),
        pytest.param(lambda f: torch.jit.script(f), marks=needs_torchscript),
        torch.fx.symbolic_trace,
        lambda f: lambda a, b: torch.vmap(f)(a[None], b[None])[0],
        autolayout.dispatch,
    ],
    ids=["dynamo", "torchscript", "fx", "vmap", "dispatch"],
)
def test_compilers_and_transforms_work_while_patched(convert, operands):
    expected = product(*operands)
    with autolayout.patch():
        assert_close(convert(product)(*operands), expected, rtol=1e-4, atol=1e-4)


def test_xlnet_gives_the_same_output():
    from transformers import XLNetConfig, XLNetModel

    model = XLNetModel(XLNetConfig(vocab_size=50, d_model=32, n_layer=1, n_head=2, d_inner=32))
    tokens, before = torch.randint(50, (2, 12)), specs()
    with torch.no_grad():
        expected = model.eval()(tokens).last_hidden_state
        with autolayout.patch():
            assert_close(model(tokens).last_hidden_state, expected, check_stride=True)
    assert specs() > before


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("with autolayout.patch(): pass", True),
        ("autolayout.patch()", True),
        ("autolayout.patch(); torch.einsum('i->', torch.ones(2))", False),
    ],
)
def test_a_patch_that_saw_no_call_says_so_once(source, says):
    logging = "import logging, sys; logging.basicConfig(stream=sys.stdout)\n"
    assert run_script(logging + source).count("saw no call of torch.einsum") == says
