import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from autolayout import dispatch, explain
from autolayout.operators.log import OperatorLog
from tests.graph.forcing import programs_run
from tests.marks import needs_torchscript
from tests.operators.forcing import everything_long


def network():
    return nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval()


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, x, scale=1):
        return self.body(x) * scale

    def generate(self, x):
        return self(x) + self.forward(x)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_the_module_and_its_original_stay_as_they_were(strategy, forced, image):
    model, x = Twice(), image()
    strides = [p.stride() for p in model.parameters()]
    fast = forced(model)
    assert_close(fast.generate(x), model.generate(x), check_stride=True)
    assert explain(fast, x).winner == strategy
    assert type(model) is Twice and "forward" not in vars(model) and isinstance(fast, Twice)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert all(p is q for p, q in zip(fast.parameters(), model.parameters(), strict=True))
    assert [p.stride() for p in model.parameters()] == strides
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert dispatch(fast) is fast


def test_changes_to_the_module_change_the_result(forced, image):
    model, x = network(), image()
    fast = forced(model)
    fast(x)
    model[0].weight.mul_(2)
    assert_close(fast(x), model(x))
    fast.load_state_dict(network().state_dict())
    assert_close(fast(x), model(x))
    fast[2] = nn.Tanh()
    assert_close(fast(x), model(x))
    assert fast.double() is fast
    assert_close(fast(x.double()), model(x.double()))
    fast.train()
    assert model.training and explain(fast, x.double()).source == "tuned"


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("late", [False, True])
def test_hooks_run_once_per_call(inner, late, forced, image):
    fast, calls, x = forced(network()), [], image()
    if late:
        fast(x)
    (fast[1] if inner else fast).register_forward_hook(lambda *_: calls.append(1))
    fast(x)
    explain(fast, x)
    assert len(calls) == 2


def test_copying_and_pickling_keep_the_options(strategy, forced, image):
    fast, x, file = forced(network()), image(), io.BytesIO()
    expected = fast(x)
    torch.save(fast, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), loaded):
        assert_close(twin(x), expected)
        report = explain(twin, x)
        assert (report.winner, report.source) == (strategy, "cache")
        twin[0].weight.zero_()
    assert torch.equal(fast(x), expected)


def test_forward_under_the_decorator(strategy, forced, image):
    class Decorated(Twice):
        @forced
        def forward(self, x):
            return self.body(x)

    x = image()
    for model in (Decorated(), Decorated()):
        assert_close(model(x), model.body(x), check_stride=True)
        assert explain(model, x).winner == strategy


def test_an_attribute_that_forward_changes_changes_once(forced, image):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * 2

    fast = forced(Counting())
    assert "attribute of Counting: calls" in explain(fast, image()).reason
    assert fast.calls == 1


def test_a_module_in_a_closure_is_part_of_the_spec(forced, image):
    dropout, x = nn.Dropout().eval(), image()
    fast = forced(lambda x: dropout(x) * 2)
    fast(x)
    dropout.train()
    torch.manual_seed(1)
    got = fast(x)
    torch.manual_seed(1)
    assert_close(got, dropout(x) * 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LazyConv2d(3, 1),
        pytest.param(lambda: torch.jit.script(network()), marks=needs_torchscript),
        lambda: torch.fx.symbolic_trace(network()),
        lambda: torch.compile(network()),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 3, 1)),
    ],
    ids=["lazy", "scripted", "fx", "compiled", "parametrized"],
)
def test_modules_of_special_kinds(make, layout_strategy, image):
    model, x = make(), image()
    fast = dispatch(model, strategies=[layout_strategy])
    assert_close(fast(x), model(x), check_stride=True)
    assert_close(fast(x), model(x), check_stride=True)


def test_attention_with_its_fast_path(forced):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(5, 3, 16).transpose(0, 1)
    assert_close(forced(layer)(x), layer(x), check_stride=True)


def test_a_model_output_of_transformers(layout_strategy, image):
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(
        num_channels=4, embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic"
    )
    model, x = ResNetModel(config).eval(), image(h=32, w=30)
    fast = dispatch(model, strategies=[layout_strategy])
    got, want = fast(x, output_hidden_states=True), model(x, output_hidden_states=True)
    assert type(got) is type(want) and got.last_hidden_state is got["last_hidden_state"]
    assert_close(dict(got), dict(want), check_stride=True)
    assert explain(fast, x).winner == layout_strategy


def test_generating_with_a_kv_cache_gives_the_same_tokens(forced, strategy, shared_kernels):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, prompt = GPT2LMHeadModel(config).eval(), torch.randint(1, 50, (2, 5))
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    options |= {"min_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    fast, want, log = forced(model), model.generate(prompt, **options), OperatorLog()
    with everything_long(), programs_run() as programs:
        for _ in range(2):
            got = log.record(lambda: fast.generate(prompt, **options))
            assert torch.equal(got.sequences, want.sequences)
            assert_close(got.logits, want.logits)
            assert_close(_held(got.past_key_values), _held(want.past_key_values))
        with torch.no_grad():
            cache = copy.deepcopy(want.past_key_values)
            winner = explain(fast, want.sequences[:, -1:], cache).winner
    assert cache.get_seq_length() == want.sequences.size(1)  # One step has added one position.
    assert bool(programs) == (winner == "graph")
    assert bool(log.plans) == (winner == "operators") or programs
    assert log.plans or strategy != "operators"


def _held(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]
