"""The private torch APIs that the guards of `dispatch` rest on."""

import threading

import torch
from torch.utils.checkpoint import checkpoint

from autolayout.torch_api import private as torch_private


def test_view_base():
    x = torch.ones(2, 3)
    assert torch_private.view_base(x) is None and torch_private.view_base(x[0]) is x


def test_negative_view():
    x = torch.ones(2)
    view = torch_private.negative_view(x)
    assert view.is_neg() and view.tolist() == [-1, -1] and view.data_ptr() == x.data_ptr()


def test_saved_by():
    x = torch.ones(2, requires_grad=True)
    assert [t.data_ptr() for t in torch_private.saved_by(x.sin().grad_fn)] == [x.data_ptr()]
    assert torch_private.saved_by((x + 1).grad_fn) == []
    assert torch_private.saved_by(checkpoint(torch.sin, x, use_reentrant=False).grad_fn) == []


def test_share_write_count():
    x = torch.ones(2)
    others = (x[0], x.detach(), x.data, x.clone())
    assert [torch_private.share_write_count(x, t) for t in others] == [True, True, False, False]
    assert torch_private.write_count(x) == 0


def test_compiler_is_locked():
    from torch._dynamo.convert_frame import compile_lock

    seen = []
    with compile_lock:
        thread = threading.Thread(target=lambda: seen.append(torch_private.compiler_is_locked()))
        thread.start()
        thread.join()
    assert seen == [True] and not torch_private.compiler_is_locked()


def test_a_missing_triton_is_a_failure_of_the_compiler():
    from torch._inductor.exc import TritonMissing

    assert torch_private.is_compiler_failure(TritonMissing(None))
    assert not torch_private.is_compiler_failure(RuntimeError("the function's own"))
