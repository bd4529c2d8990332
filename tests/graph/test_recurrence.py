"""Recurrent layers, by their kernel and without it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import autolayout
from tests.data_kinds import KINDS, assert_same_elements, like
from tests.graph.forcing import Net, forced, launched
from tests.marks import needs_compiler
from tests.operators.forcing import assert_same

KINDS_OF_LAYER = {
    "gru": nn.GRU,
    "lstm": nn.LSTM,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}
OPTIONS = {
    "plain": {},
    "stacked": {"num_layers": 3, "bidirectional": True, "batch_first": True, "dropout": 0.5},
    "unbiased": {"bias": False, "bidirectional": True},
}


def graph(model):
    return autolayout.dispatch(model, strategies=["graph"])


def states_for(layer, batch):
    shape = (layer.num_layers * (1 + layer.bidirectional), batch, layer.hidden_size)
    return (torch.randn(shape), torch.randn(shape)) if layer.mode == "LSTM" else torch.randn(shape)


@needs_compiler
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("kind", KINDS_OF_LAYER)
def test_one_capture_serves_all_lengths_and_batches(kind, options):
    layer = KINDS_OF_LAYER[kind](11, 37, **OPTIONS[options]).eval()
    fast = graph(layer)
    with launched() as kernels, forced() as ran:
        for steps, batch in [(5, 2), (9, 7), (40, 3), (2, 18)]:
            x = torch.randn(*((batch, steps) if layer.batch_first else (steps, batch)), 11)
            states = states_for(layer, batch)
            fast(x, states), ran.clear()
            assert_same(fast(x, states), layer(x, states), tolerance=5e-5)
            assert len(ran) == 1
    assert "recurrence" in kernels


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("shape", [(6, 11), (1, 1, 11), (12, 1, 11)], ids=str)
def test_without_states_and_without_a_batch(shape, compiled):
    layer, x = nn.LSTM(11, 200, 2).eval(), torch.randn(shape)  # Threads share each step's units.
    with forced("packed", 0, compiled) as ran:
        assert_same(graph(layer)(x), layer(x), tolerance=5e-5)
    assert ran


@needs_compiler
@pytest.mark.parametrize("kind", KINDS_OF_LAYER)
def test_data_unlike_noise(kind):
    layer = KINDS_OF_LAYER[kind](20, 24).eval()
    fast, wide = graph(layer), copy.deepcopy(layer).double()
    with forced() as ran:
        for name in KINDS:
            x = like(torch.empty(4, 3, 20), name)
            ran.clear()
            got, want, exact = fast(x)[0], layer(x)[0], wide(x.double())[0]
            # A gate's sum has terms of the size of the row's largest input so far.
            terms = 1 + x.abs().nan_to_num(0, 0).amax(2, True).cummax(0).values.expand_as(want)
            assert_same_elements(got, want, exact=exact, terms=terms, roundings=4, label=name)
            assert ran


@needs_compiler
@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.RNNCell])
def test_cells(kind):
    model = Net(lambda m, x: m.cell(x + 1, m.cell(x)), cell=kind(9, 20))
    x = torch.randn(3, 9)
    with launched() as kernels, forced():
        assert_same(graph(model)(x), model(x), tolerance=5e-5)
    assert "recurrence" in kernels


def test_a_write_to_a_weight_shows():
    layer, x = nn.GRU(8, 16).eval(), torch.randn(5, 2, 8)
    with forced() as ran:
        (fast := graph(layer))(x), fast(x)
        layer.weight_hh_l0.data.mul_(2), layer.weight_ih_l0.data.neg_()
        layer.bias_hh_l0 = nn.Parameter(torch.randn(48))
        fast(x), ran.clear()
        assert_same(fast(x), layer(x), tolerance=5e-5)
    assert ran


def packed(m, x):
    return m.layer(pack_padded_sequence(x, torch.tensor([5, 3, 2])))[0].data


LEFT_TO_TORCH = {
    "packed": lambda: Net(packed, layer=nn.GRU(8, 16)),
    "projected": lambda: nn.LSTM(8, 16, proj_size=4).eval(),
    "dropout": lambda: nn.GRU(8, 16, 2, dropout=0.5),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_other_uses_give_the_plain_result(name):
    model, x = LEFT_TO_TORCH[name](), torch.randn(5, 3, 8)
    fast, results = graph(model), []
    with forced():
        for each in (model, fast, fast):
            torch.manual_seed(1)
            results.append(each(x))
    assert_same(results[1:], results[:1] * 2)


def test_states_of_the_wrong_size_raise_as_in_torch():
    layer, x = nn.GRU(8, 16).eval(), torch.randn(5, 3, 8)
    with forced():
        (fast := graph(layer))(x, states_for(layer, 3))
        with pytest.raises(RuntimeError, match="Expected hidden size"):
            fast(x, states_for(layer, 4))
