"""Each private API that we rely on, so that a new torch fails here first."""

import sys
import threading
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from autolayout.torch_api import dispatcher as torch_dispatcher
from autolayout.torch_api import (
    dynamo,
    einsum,
    libraries,
    modes,
    modules,
    profiling,
    schemas,
    tensors,
)
from tests.marks import has_torchscript, needs_torchscript

aten = torch.ops.aten


def test_interception():
    seen = []

    def note(x):
        seen.append(modes.interception())
        return x + 1

    x = torch.ones(2)
    note(x)
    with torch.device("cpu"):
        note(x)
    assert seen == [None, None]
    torch.vmap(note)(x)
    if has_torchscript:
        torch.jit.trace(note, x, check_trace=False)
    with forward_ad.dual_level():
        note(x)
    with modes.faking_tensors():
        note(x)
    with torch.overrides.BaseTorchFunctionMode():
        note(x)
    assert None not in seen[2:] and len(set(seen[2:])) == (5 if has_torchscript else 4)


def test_the_context_getters():
    assert not modes.any_autocast_enabled() and not modes.deterministic_mode()
    with torch.autocast("cpu"):
        assert modes.any_autocast_enabled()
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert modes.fp32_precision("mkldnn", "matmul") == "bf16"
    finally:
        matmul.fp32_precision = before
    assert isinstance(libraries.cpu_multiplies_in(torch.bfloat16), bool)


def test_profiler_enabled():
    with torch.profiler.profile():
        assert profiling.profiler_enabled()
    assert not profiling.profiler_enabled()


def test_backward_hooks_and_node_numbers():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(modes.in_backward()))
    early, mark = x * 2, tensors.next_node_number()
    late = early * 2
    late.backward()
    assert seen == [True] and not modes.in_backward()
    assert len(tensors.gradient_hooks(x)) == 1 and not tensors.gradient_hooks(late)
    assert tensors.node_number(early.grad_fn) < mark <= tensors.node_number(late.grad_fn)


def test_saved_tensor_hooks_active():
    with torch.autograd.graph.save_on_cpu():
        assert modes.saved_tensor_hooks_active()
    assert not modes.saved_tensor_hooks_active()


def test_einsum_along():
    a, b, c = torch.randn(3, 4, 4)
    torch.testing.assert_close(einsum.einsum_along("ij,jk,kl", [a, b, c], [1, 2, 0, 1]), a @ b @ c)


def test_module_parts_and_hooks():
    module = torch.nn.BatchNorm1d(2)
    handle = module.register_forward_pre_hook(print)
    children, parameters, buffers, hooks = modules.module_parts(module)
    assert [len(list(part)) for part in (children, parameters, buffers)] == [0, 2, 3]
    assert hooks == (handle.id,)
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert modules.global_module_hooks() == [print]


def test_storages_and_writes():
    x = torch.ones(4)
    assert tensors.storage_id(x[1:]) == tensors.storage_id(x) != tensors.storage_id(x + 1)
    x[1:].add_(1)
    assert tensors.write_count(x) == 1
    with torch.inference_mode():
        assert tensors.write_count(torch.ones(1)) == -1


def test_operator_schemas():
    assert schemas.operator_name(aten.add_.Tensor) == ("aten", "add_")
    assert schemas.written_arguments(aten.add.Tensor) == ()
    assert (3, "running_mean") in schemas.written_arguments(aten.native_batch_norm.default)


def test_watching_operators():
    x, seen = torch.ones(2), []

    def note(operator, args, kwargs):
        seen.append(operator)
        return operator(*args, **kwargs)

    with modes.watching_operators(note):
        x.sin()
        assert modes.operators_are_watched()
    assert seen == [aten.sin.default] and not modes.operators_are_watched()


def test_fake_tensors_take_no_memory():
    x = torch.ones(1 << 20)
    with modes.faking_tensors() as fake:
        assert (fake(x)[:, None] * fake(x)).untyped_storage().nbytes() == 4 << 40


def test_recording_allocations():
    with profiling.recording_allocations() as sizes:
        torch.empty(256)
    assert [size for size in sizes if size] == [1024, -1024]
    with torch.profiler.profile(), profiling.recording_allocations() as sizes:
        torch.empty(256)
    assert not sizes


def test_is_compiler_failure():
    with pytest.raises(Exception) as caught:
        torch.compile(lambda x: x + 1, backend=lambda graph, inputs: 1 / 0)(torch.ones(1))
    assert dynamo.is_compiler_failure(caught.value)
    assert not dynamo.is_compiler_failure(ZeroDivisionError())


def stand_in(x):
    raise NotImplementedError


@needs_torchscript
def test_script_as():
    def user(x):
        return stand_in(x)

    modules.script_as(stand_in, "aten::neg")
    assert torch.jit.script(user)(torch.ones(1)).item() == -1


def test_gradients_without_memory():
    x, seen = torch.ones(3, requires_grad=True), []
    x.register_hook(lambda gradient: seen.append(tensors.is_batched_gradient(gradient)))
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    torch.autograd.grad(x * 2, x, torch.eye(3), is_grads_batched=True)
    assert seen == [False, True]
    assert tensors.is_zero_without_memory(zeros)
    assert not tensors.is_zero_without_memory(torch.zeros(3))


def test_autocast_on_apples_gpu_is_seen(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    is_on = modes.autocast_getter()
    assert not is_on()
    torch.set_autocast_enabled("mps", True)
    try:
        assert is_on()
    finally:
        torch.set_autocast_enabled("mps", False)


def test_tensor_guard():
    x, y = torch.ones(3, 3, dtype=torch.complex64), torch.ones(1, 3)
    accepts, gone = tensors.tensor_guard([x, y]), weakref.ref(x)
    with torch.inference_mode():
        inference = x.clone()
    unlike = [x.T, x[:2], x.conj(), x.cdouble(), x.to("meta"), x.to_sparse(), torch.nn.Parameter(x)]
    unlike += [x.clone().requires_grad_(), inference, x.to_sparse_csr(), x.to_sparse_bsc(1)]
    unlike += [torch.ones(3, 3).to_mkldnn(), torch.quantize_per_tensor(y, 0.1, 0, torch.qint8)]
    assert accepts(x.clone(), y * 2) and tensors.tensor_guard([])()
    assert not any(accepts(other, y) for other in unlike)
    assert not accepts(x, y.as_strided((1, 3), (1, 1)))
    assert not tensors.tensor_guard([y, y.clone()])(y, y)
    del x, unlike
    assert gone() is None


@pytest.mark.parametrize(
    ("get", "put"),
    [
        (torch_dispatcher.thread_state, torch_dispatcher.set_thread_state),
        (torch_dispatcher._state_in_python, torch_dispatcher._set_state_in_python),
    ],
    ids=["this torch", "an older one"],
)
def test_a_threads_state_holds_a_reference_and_ends_with_its_node(get, put, monkeypatch):
    monkeypatch.setattr(torch_dispatcher, "ONE_THREAD", "Fake")
    state, seen = object(), []
    references = sys.getrefcount(state)

    def hook(gradients):
        torch_dispatcher.set_thread_key(True, False)
        put(state)
        seen.append(get() is state and sys.getrefcount(state) == references + 1)

    result = torch.ones((), requires_grad=True).clone()
    result.grad_fn.register_prehook(hook)
    result.backward()
    assert seen == [True] and get() is None
    put(None)
    assert sys.getrefcount(state) == references


def test_view_base():
    x = torch.ones(2, 3)
    assert tensors.view_base(x) is None and tensors.view_base(x[0]) is x


def test_negative_view():
    x = torch.ones(2)
    view = tensors.negative_view(x)
    assert view.is_neg() and view.tolist() == [-1, -1] and view.data_ptr() == x.data_ptr()


def test_saved_by():
    x = torch.ones(2, requires_grad=True)
    assert [t.data_ptr() for t in tensors.saved_by(x.sin().grad_fn)] == [x.data_ptr()]
    assert tensors.saved_by((x + 1).grad_fn) == []
    assert tensors.saved_by(checkpoint(torch.sin, x, use_reentrant=False).grad_fn) == []


def test_share_write_count():
    x = torch.ones(2)
    others = (x[0], x.detach(), x.data, x.clone())
    assert [tensors.share_write_count(x, t) for t in others] == [True, True, False, False]
    assert tensors.write_count(x) == 0


def test_compiler_is_locked():
    from torch._dynamo.convert_frame import compile_lock

    seen = []
    with compile_lock:
        thread = threading.Thread(target=lambda: seen.append(dynamo.compiler_is_locked()))
        thread.start()
        thread.join()
    assert seen == [True] and not dynamo.compiler_is_locked()


def test_a_missing_triton_is_a_failure_of_the_compiler():
    from torch._inductor.exc import TritonMissing

    assert dynamo.is_compiler_failure(TritonMissing(None))
    assert not dynamo.is_compiler_failure(RuntimeError("the function's own"))
