"""A dispatched model follows whatever its owner does to it."""

import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import autolayout
from autolayout.capture.watches import Watches
from autolayout.support.object_words import are_reliable
from tests.graph.forcing import batch_norm, forced
from tests.marks import needs_compiler
from tests.operators.forcing import assert_same


class Model(nn.Module):
    gain = 2.0

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 16)
        self.convolution, self.norm = (
            nn.Conv1d(16, 32, 3, padding=1),
            batch_norm(32, nn.BatchNorm1d),
        )
        self.activation, self.dropout, self.head = nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 20)
        self.shift, self.doubles = 0.5, False

    def forward(self, ids):
        x = self.activation(self.norm(self.convolution(self.embedding(ids).transpose(1, 2))))
        x = self.head(self.dropout(x).transpose(1, 2)) * self.gain + self.shift
        return {"scores": 2 * x if self.doubles else x}


@pytest.fixture
def ran():
    with forced() as programs:
        yield programs


def ids(rows=3, length=11):
    return torch.randint(50, (rows, length))


def compare(fast, model, x):
    results = []
    for each in (fast, model):
        torch.manual_seed(0)
        results.append(each(x)["scores"])
    assert_same(*results, tolerance=5e-5)


def step(model):
    model.head.weight.grad = torch.ones_like(model.head.weight)
    torch.optim.SGD([model.head.weight], 0.1, fused=True).step()


def swap(model):
    gc.collect()  # A trace leaves weak references behind, and torch refuses to swap such a tensor.
    if weakref.getweakrefs(model.head.bias):
        pytest.skip("Dynamo keeps one in this version of torch")
    torch.utils.swap_tensors(model.head.bias, nn.Linear(1, 20).bias)


def narrow(model):
    model.head.weight.data, model.head.bias.data = torch.randn(7, 32), torch.randn(7)


CHANGES = {
    "weight": lambda m: m.convolution.weight.mul_(2),
    "data": lambda m: m.head.weight.data[3].fill_(1),
    "bias": lambda m: m.convolution.bias.data.add_(1),
    "buffer": lambda m: m.norm.running_var.data.mul_(3),
    "new buffer": lambda m: setattr(m.norm, "running_mean", torch.randn(32)),
    "new parameter": lambda m: setattr(m.head, "weight", nn.Parameter(torch.randn(20, 32))),
    "new data": lambda m: setattr(m.head.weight, "data", torch.randn(32, 20).T),
    "data of another shape": narrow,
    "state": lambda m: m.load_state_dict(Model().state_dict()),
    "optimiser": step,
    "float": lambda m: setattr(m, "shift", 7.0),
    "epsilon": lambda m: setattr(m.norm, "eps", 0.5),
    "flag": lambda m: setattr(m, "doubles", True),
    "shadowed attribute": lambda m: setattr(m, "gain", 9.0),
    "padding": lambda m: setattr(m.convolution, "padding", (2,)),
    "submodule": lambda m: setattr(m, "activation", nn.Tanh()),
    "forward": lambda m: setattr(m.activation, "forward", torch.sin),
    "hook": lambda m: m.activation.register_forward_hook(lambda *given: given[2] + 1),
    "pre-hook": lambda m: m.head.register_forward_pre_hook(lambda _, given: given[0] * 3),
    "class": lambda m: setattr(m.activation, "__class__", nn.Tanh),
    "attributes": lambda m: setattr(m.head, "__dict__", vars(nn.Linear(32, 20))),
    "table of submodules": lambda m: m._modules.update(activation=nn.Tanh()),
    "table of parameters": lambda m: setattr(m.head, "_parameters", nn.Linear(32, 20)._parameters),
    "swapped weight": swap,
    "train": lambda m: m.dropout.train(),
    "double": lambda m: m.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_call(change, ran):
    model, x = Model().eval(), ids()
    fast = autolayout.dispatch(model, strategies=["graph"])
    before = [fast(x)["scores"] for _ in range(3)][-1]
    assert ran
    CHANGES[change](model)
    for _ in range(2):
        compare(fast, model, x)
    after = fast(x)["scores"]
    assert after.dtype != before.dtype or not torch.equal(after, before)


@needs_compiler
@pytest.mark.skipif(not are_reliable(), reason="this Python has no versions of dicts")
def test_a_model_that_rests_is_only_watched(ran):
    model, x = Model().eval(), ids()
    fast = autolayout.dispatch(model, strategies=["graph"])
    fast(x), fast(x), fast(x)
    with mock.patch.object(Watches, "_watch", autospec=True, side_effect=Watches._watch) as watch:
        for _ in range(3):
            compare(fast, model.eval(), x)
        assert not watch.called
        model.head.note = "no guard reads this"
        for _ in range(3):
            compare(fast, model, x)
        assert watch.call_count == 1


def test_a_watch_keeps_nothing_alive_and_tells_models_apart(ran):
    x = ids()
    for shift in range(4):  # Each is likely to get the addresses of the one before.
        fast = autolayout.dispatch(model := Model().eval(), strategies=["graph"])
        model.shift = float(shift % 2)
        for _ in range(3):
            compare(fast, model, x)
        gc.collect()  # Dynamo leaves cycles behind.
        old = weakref.ref(model.head.weight.untyped_storage())
        model.head = nn.Linear(32, 20)
        assert old() is None
        compare(fast, model, x)
        del fast, model


def test_so_does_one_of_a_class_or_a_global_hook(ran, monkeypatch):
    model, x = Model().eval(), ids()
    fast = autolayout.dispatch(model, strategies=["graph"])
    fast(x), fast(x), fast(x)
    monkeypatch.setattr(Model, "gain", -4.0)
    compare(fast, model, x)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.cos())
    compare(fast, model, x)
    monkeypatch.setattr(nn.functional, "embedding", lambda ids, weight, *_: weight[49 - ids])
    compare(fast, model, x)

    def hook(module, args, result):
        return result + 1 if type(module) is nn.Linear else None

    with nn.modules.module.register_module_forward_hook(hook):
        compare(fast, model, x)
    ran.clear()
    compare(fast, model, x)
    assert ran


def test_a_second_hook_and_a_removed_one_are_seen(ran):
    model, x = Model().eval(), ids()
    first = model.activation.register_forward_hook(lambda *given: given[2] + 1)
    fast = autolayout.dispatch(model, strategies=["graph"])
    fast(x), fast(x)
    first.remove()
    model.activation.register_forward_hook(lambda *given: given[2] * 5)
    compare(fast, model, x)


def test_autocast_gives_its_dtype(ran):
    model, x = Model().eval(), ids()
    fast = autolayout.dispatch(model, strategies=["graph"])
    fast(x), fast(x)
    with torch.autocast("cpu"):
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x), rtol=0.05, atol=0.05)


def test_a_bad_token_raises_as_in_torch(ran):
    fast = autolayout.dispatch(Model().eval(), strategies=["graph"])
    fast(ids()), fast(ids())
    with pytest.raises(IndexError, match="index out of range"):
        fast(ids() + 50)
    ran.clear()
    fast(ids())
    assert ran


def test_one_capture_serves_all_sizes(ran):
    model = Model().eval()
    fast = autolayout.dispatch(model, strategies=["graph"])
    fast(ids()), fast(ids())
    captures = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for rows, length in [(2, 5), (7, 40), (3, 12), (15, 3)]:
        x = ids(rows, length)
        fast(x)
        ran.clear()
        compare(fast, model, x)
        assert ran
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == captures


def test_threads_and_later_calls_leave_a_result_alone(ran):
    model = Model().eval()
    fast, inputs = autolayout.dispatch(model, strategies=["graph"]), [ids(8, 200) for _ in range(4)]
    fast(inputs[0]), fast(inputs[0])
    ran.clear()
    results = {}

    @torch.no_grad()
    def serve(at):
        results[at] = [fast(inputs[at])["scores"] for _ in range(20)]

    threads = [threading.Thread(target=serve, args=(at,)) for at in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(ran) >= 80
    for at, x in enumerate(inputs):
        assert_same(results[at], [model(x)["scores"]] * 20, tolerance=5e-5)


@pytest.mark.parametrize("copies", ["off", "watched"])
def test_weights_that_numpy_can_reach_are_read_in_each_call(ran, copies):
    model, x = Model().eval(), ids()
    arrays = [each.detach().numpy() for each in (model.head.weight, model.norm.running_mean)]
    fast = autolayout.dispatch(model, strategies=["graph"])
    with autolayout.configure(weight_copies=copies):
        fast(x), fast(x)
        for array in arrays:
            array += 1
        ran.clear()
        compare(fast, model, x)
    assert ran


def test_inference_mode(ran):
    with torch.inference_mode():
        model, x = Model().eval(), ids()
        fast = autolayout.dispatch(model, strategies=["graph"])
        fast(x), fast(x)
        model.head.weight.mul_(2)
        ran.clear()
        compare(fast, model, x)
        assert ran and fast(x)["scores"].is_inference()


def test_a_weight_that_has_stopped_changing_is_packed_again(ran):
    model, x = Model().eval(), ids()
    fast = autolayout.dispatch(model, strategies=["graph"])
    for _ in range(6):
        fast(x)
        model.head.weight.add_(0.01)
    compare(fast, model, x)
    assert ran[-1].methods == ["packed", "in_place"]
    for _ in range(12):
        compare(fast, model, x)
    assert ran[-1].methods == ["packed", "packed"]
