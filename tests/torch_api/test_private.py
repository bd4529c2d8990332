"""Each private API that we rely on, so that a new torch fails here first."""

import sys
import weakref

import pytest
import torch
from torch.autograd import forward_ad

from autolayout.torch_api import dispatcher as torch_dispatcher
from autolayout.torch_api import private
from tests.marks import has_torchscript, needs_torchscript

aten = torch.ops.aten


def test_interception():
    seen = []

    def note(x):
        seen.append(private.interception())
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
    with private.faking_tensors():
        note(x)
    with torch.overrides.BaseTorchFunctionMode():
        note(x)
    assert None not in seen[2:] and len(set(seen[2:])) == (5 if has_torchscript else 4)


def test_the_context_getters():
    assert not private.any_autocast_enabled() and not private.deterministic_mode()
    with torch.autocast("cpu"):
        assert private.any_autocast_enabled()
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert private.fp32_precision("mkldnn", "matmul") == "bf16"
    finally:
        matmul.fp32_precision = before
    assert isinstance(private.cpu_multiplies_in(torch.bfloat16), bool)


def test_profiler_enabled():
    with torch.profiler.profile():
        assert private.profiler_enabled()
    assert not private.profiler_enabled()


def test_backward_hooks_and_node_numbers():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(private.in_backward()))
    early, mark = x * 2, private.next_node_number()
    late = early * 2
    late.backward()
    assert seen == [True] and not private.in_backward()
    assert len(private.gradient_hooks(x)) == 1 and not private.gradient_hooks(late)
    assert private.node_number(early.grad_fn) < mark <= private.node_number(late.grad_fn)


def test_saved_tensor_hooks_active():
    with torch.autograd.graph.save_on_cpu():
        assert private.saved_tensor_hooks_active()
    assert not private.saved_tensor_hooks_active()


def test_einsum_along():
    a, b, c = torch.randn(3, 4, 4)
    torch.testing.assert_close(private.einsum_along("ij,jk,kl", [a, b, c], [1, 2, 0, 1]), a @ b @ c)


def test_module_parts_and_hooks():
    module = torch.nn.BatchNorm1d(2)
    handle = module.register_forward_pre_hook(print)
    children, parameters, buffers, hooks = private.module_parts(module)
    assert [len(list(part)) for part in (children, parameters, buffers)] == [0, 2, 3]
    assert hooks == (handle.id,)
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert private.global_module_hooks() == [print]


def test_storages_and_writes():
    x = torch.ones(4)
    assert private.storage_id(x[1:]) == private.storage_id(x) != private.storage_id(x + 1)
    x[1:].add_(1)
    assert private.write_count(x) == 1
    with torch.inference_mode():
        assert private.write_count(torch.ones(1)) == -1


def test_operator_schemas():
    assert private.operator_name(aten.add_.Tensor) == ("aten", "add_")
    assert private.written_arguments(aten.add.Tensor) == ()
    assert (3, "running_mean") in private.written_arguments(aten.native_batch_norm.default)


def test_watching_operators():
    x, seen = torch.ones(2), []

    def note(operator, args, kwargs):
        seen.append(operator)
        return operator(*args, **kwargs)

    with private.watching_operators(note):
        x.sin()
        assert private.operators_are_watched()
    assert seen == [aten.sin.default] and not private.operators_are_watched()


def test_fake_tensors_take_no_memory():
    x = torch.ones(1 << 20)
    with private.faking_tensors() as fake:
        assert (fake(x)[:, None] * fake(x)).untyped_storage().nbytes() == 4 << 40


def test_recording_allocations():
    with private.recording_allocations() as sizes:
        torch.empty(256)
    assert [size for size in sizes if size] == [1024, -1024]
    with torch.profiler.profile(), private.recording_allocations() as sizes:
        torch.empty(256)
    assert not sizes


def test_is_compiler_failure():
    with pytest.raises(Exception) as caught:
        torch.compile(lambda x: x + 1, backend=lambda graph, inputs: 1 / 0)(torch.ones(1))
    assert private.is_compiler_failure(caught.value)
    assert not private.is_compiler_failure(ZeroDivisionError())


def stand_in(x):
    raise NotImplementedError


@needs_torchscript
def test_script_as():
    def user(x):
        return stand_in(x)

    private.script_as(stand_in, "aten::neg")
    assert torch.jit.script(user)(torch.ones(1)).item() == -1


def test_gradients_without_memory():
    x, seen = torch.ones(3, requires_grad=True), []
    x.register_hook(lambda gradient: seen.append(private.is_batched_gradient(gradient)))
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    torch.autograd.grad(x * 2, x, torch.eye(3), is_grads_batched=True)
    assert seen == [False, True]
    assert private.is_zero_without_memory(zeros)
    assert not private.is_zero_without_memory(torch.zeros(3))


def test_autocast_on_apples_gpu_is_seen(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    is_on = private.autocast_getter()
    assert not is_on()
    torch.set_autocast_enabled("mps", True)
    try:
        assert is_on()
    finally:
        torch.set_autocast_enabled("mps", False)


def test_tensor_guard():
    x, y = torch.ones(3, 3, dtype=torch.complex64), torch.ones(1, 3)
    accepts, gone = private.tensor_guard([x, y]), weakref.ref(x)
    with torch.inference_mode():
        inference = x.clone()
    unlike = [x.T, x[:2], x.conj(), x.cdouble(), x.to("meta"), x.to_sparse(), torch.nn.Parameter(x)]
    unlike += [x.clone().requires_grad_(), inference, x.to_sparse_csr(), x.to_sparse_bsc(1)]
    unlike += [torch.ones(3, 3).to_mkldnn(), torch.quantize_per_tensor(y, 0.1, 0, torch.qint8)]
    assert accepts(x.clone(), y * 2) and private.tensor_guard([])()
    assert not any(accepts(other, y) for other in unlike)
    assert not accepts(x, y.as_strided((1, 3), (1, 1)))
    assert not private.tensor_guard([y, y.clone()])(y, y)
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
