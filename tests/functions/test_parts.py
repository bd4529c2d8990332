"""A module whose own methods, or whose writes to its arguments, keep it from being tuned whole."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import autolayout
from tests.graph.forcing import forced


class Encoder(nn.Module):
    """As in sentence-transformers: `forward` fills a table, and `encode` is the entry."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16))
        self.head, self.calls = nn.Linear(16, 2), 0
        self.eval()

    def forward(self, features):
        features["scores"] = self.head(self.body(features["x"]))
        return features

    def encode(self, rows):
        self.calls += 1
        return self({"x": torch.tensor(rows)})["scores"]

    def predict(self, rows):
        x = torch.tensor(rows)
        for part in self.children():
            x = part(x)
        return x

    def itself(self):
        return self, self.body, {self.body: 1}, self.body[1:], type(self)()

    def swap(self):
        self.body, self.head = self.head, self.body

    def listen(self):
        self.body.register_forward_hook(lambda *_: self and None)

    def part(self):
        return self.body

    def replace(self, body):
        self.spare, self.body = self.body, body

    def duplicate(self):
        return copy.deepcopy(self.body), pickle.loads(pickle.dumps(self.body))


@pytest.fixture
def ran(prefer):
    prefer("graph")
    with torch.no_grad(), forced("onednn", 0, False) as programs:
        yield programs


ROWS = torch.linspace(-1, 1, 48).view(3, 16).tolist()


@pytest.mark.parametrize("method", ["encode", "predict"])
def test_a_method_reaches_the_graph_of_the_large_part(method, ran):
    model = Encoder()
    fast, body = getattr(autolayout.dispatch(model), method), model.body
    for _ in range(8):  # The first ones tell whether the write is a set-up.
        ran.clear()
        got = fast(ROWS)
    assert len(ran) == 1 and model.calls == 8 * (method == "encode")
    assert_close(got, getattr(model, method)(ROWS))
    assert len(ran) == 1 and model.body is body and type(body) is nn.Sequential


def test_a_part_follows_its_module(ran):
    model, seen = Encoder(), []
    fast = autolayout.dispatch(model)
    fast.predict(ROWS), fast.predict(ROWS)
    model.body = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).eval()
    assert_close(fast.predict(ROWS), model.predict(ROWS))
    with mock.patch.object(nn.Sequential, "forward", lambda self, x: -x):
        assert_close(fast.predict(ROWS), model.predict(ROWS))
    with mock.patch.object(Encoder, "predict", return_value="patched"):
        assert fast.predict(ROWS) == "patched"
    model.body.register_forward_hook(lambda *given: seen.append(id(given[0])) or given[2] * 2)
    assert_close(fast.predict(ROWS), model.predict(ROWS))
    assert seen == [id(model.body)] * 2


def test_no_dispatched_part_ends_up_in_the_model_or_in_a_copy(ran):
    model = Encoder()
    fast, body = autolayout.dispatch(model), model.body
    itself, part, table, piece, other = fast.itself()
    assert fast.part() is part is body and itself is fast and table[body] == 1
    assert list(piece) == list(body)[1:] and isinstance(other, Encoder)
    head = model.head
    fast.swap()
    assert model.body is head and model.head is body
    fast.swap()
    assert [type(x) for x in fast.duplicate()] == [nn.Sequential] * 2
    fast.replace(nn.Identity())
    assert model.spare is body and type(model.body) is nn.Identity


def test_with_gradients_the_method_runs_as_it_is(ran):
    fast = autolayout.dispatch(model := Encoder())
    with torch.enable_grad():
        fast.predict(ROWS).sum().backward()
    assert not ran and model.body[0].weight.grad is not None


def test_strict_asks_no_plan_of_a_part(ran):
    fast = autolayout.dispatch(model := Encoder())
    with autolayout.configure(mode="strict"):
        assert_close(fast.predict(ROWS), model.predict(ROWS))
    assert not ran


def test_explain_names_the_parts(ran):
    fast = autolayout.dispatch(Encoder())
    for _ in range(8):
        report = autolayout.explain(fast, {"x": torch.tensor(ROWS)})
    assert report.details["dispatched parts"] == ["body"]


def test_no_part_is_kept_alive(ran):
    fast = autolayout.dispatch(model := Encoder())
    fast.predict(ROWS), gc.collect()
    old = weakref.ref(model.body[0])
    model.body = Encoder().body
    gc.collect()
    assert old() is None
    fast.listen(), fast.predict(ROWS)
    last = weakref.ref(model.body[0])
    del fast, model
    gc.collect()
    assert last() is None


def test_a_model_that_slices_its_layers_generates_the_plain_tokens(ran):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)).eval()
    ids, options = torch.tensor([[3, 4, 5]]), {"max_new_tokens": 12, "do_sample": False}
    got = autolayout.dispatch(model).generate(ids, **options)
    assert torch.equal(got, model.generate(ids, **options))
