"""A graph is emitted a few times, and all other sizes only fill in numbers."""

import itertools
import random
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from autolayout.graph.formulas import Place, Template
from autolayout.graph.runtime import binder, views
from autolayout.graph.sizes import Sizes
from autolayout.program.windows import Window
from tests.graph.forcing import FEW, Net, batch_norm, forced
from tests.operators.forcing import assert_same


def encoder():
    def function(m, ids):
        x = m.table(ids) + m.table(torch.arange(ids.size(1)))
        q, k, v = (each(x).unflatten(-1, (2, -1)).transpose(1, 2) for each in (m.q, m.k, m.v))
        mixed = F.scaled_dot_product_attention(q, k, v, (ids > 0)[:, None, None])
        x = m.norm(x + mixed.transpose(1, 2).flatten(2))
        return x[:, 1:].roll(2, 1).cumsum(1).softmax(-1), x[:, -1] * ids.size(1)

    parts = {name: nn.Linear(32, 32) for name in "qkv"}
    return Net(function, table=nn.Embedding(99, 32), norm=nn.LayerNorm(32), **parts)


def images():
    def function(m, x):
        skip = m.stem(x)
        low = m.low(F.max_pool2d(skip, 3, 2, 1))
        high = F.interpolate(low, skip.shape[2:], mode="bilinear")
        return m.last(torch.cat([skip, high], 1)), low.mean((2, 3))

    stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), batch_norm(16), nn.ReLU())
    low = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.GroupNorm(4, 16), nn.SiLU())
    return Net(function, stem=stem, low=low, last=nn.Conv2d(32, 20, 3, padding=1))


STREAMS = {
    "texts": (encoder, lambda n: torch.randint(1, 99, (n.randint(2, 9), n.randint(3, 90)))),
    "images": (images, lambda n: torch.randn(2, 3, n.randint(12, 70), n.randint(12, 70))),
}


@pytest.mark.parametrize("way", [*FEW, ("in_place", 0, True), ("winograd", 4, True)], ids=str)
@pytest.mark.parametrize("name", STREAMS)
def test_new_sizes_are_right_and_seldom_emitted(name, way):
    (make, request), sizes = STREAMS[name], random.Random(0)
    model = make()
    fast = autolayout.dispatch(model, strategies=["graph"])
    with forced(*way) as ran, mock.patch.object(binder, "emit", wraps=binder.emit) as emit:
        for _ in range(60):
            x = request(sizes)
            ran.clear()
            assert_same([fast(x), fast(x)], [model(x)] * 2, x.shape, 2e-4)
            assert ran
    assert emit.call_count <= 15


def test_without_a_compiler_only_a_size_that_comes_again_gets_a_program():
    fast = autolayout.dispatch(model := images(), strategies=["graph"])
    with forced("onednn", 0, False) as ran:
        for side in range(34, 44):
            fast(torch.randn(2, 3, side, 50))
        x, counts = torch.randn(2, 3, 45, 50), []
        for _ in range(2):
            ran.clear()
            assert_same(fast(x), model(x), tolerance=2e-4)
            counts.append(len(ran))
    assert counts == [0, 1]


def test_a_size_may_be_an_exponent():
    model = Net(lambda m, x: F.pad(m.layer(x), (0, 2 ** (len(x) // 4))), layer=nn.Linear(8, 8))
    fast = autolayout.dispatch(model, strategies=["graph"])
    with forced() as ran:
        for x in [torch.randn(rows, 8) for rows in (5, 6, 9, 14, 13)]:
            ran.clear()
            assert_same(fast(x), model(x))
            assert ran


def test_a_neighbours_graph_keeps_the_strides_of_the_plain_call(prefer):
    """Under a dispatch mode, `max_pool1d` leaves the channels last, as it does in a capture."""
    prefer("graph")
    model = Net(lambda m, x: F.max_pool1d(m.layer(x).mT, 3, 2, 1), layer=nn.Linear(16, 16))
    fast = autolayout.dispatch(model)
    with forced():
        for x in [torch.randn(2, length, 16) for length in (9, 3, 20, 40, 6)]:
            assert_same([fast(x), fast(x)], [model(x)] * 2)


def test_what_is_kept_for_shapes_stays_bounded_under_threads(monkeypatch):
    monkeypatch.setattr(binder, "_MAX_SHAPES", 16)
    model = Net(lambda m, x: m.last(m.first(x).relu()), first=nn.Linear(8, 9), last=nn.Linear(9, 4))
    fast, x, wrong = autolayout.dispatch(model, strategies=["graph"]), torch.randn(1000, 8), []

    @torch.no_grad()
    def serve(first):
        for rows in range(first, 1000, 4):
            wrong.extend([rows] * (not torch.allclose(fast(x[:rows]), want[:rows], atol=1e-5)))

    with forced("in_place") as ran:
        want = model(x)
        fast(x)
        changes = autolayout.settings.current()
        autolayout.configure(cache_dir=changes.cache_dir)
        threads = [threading.Thread(target=serve, args=(2 + at,)) for at in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert not wrong and len(ran) > 500
    (shortcut,) = type(fast).forward._autolayout.dispatched.bindings.shortcuts.open
    binders = {permit.bucket.binder for permit in shortcut.permits.values()}
    assert len(shortcut._programs) <= 256 + 4 and all(len(x._programs) <= 20 for x in binders)


VIEWS = [
    ("transpose", -1, 0),
    ("permute", (2, 0, 1)),
    ("permute", 1, -1, 0),
    ("expand", 2, -1, 6, 7),
    ("narrow", -1, -4, 3),
    *(
        ("getitem", index)
        for index in itertools.permutations([-1, slice(-3, None, 2), None, ...], 3)
    ),
    ("getitem", slice(-99, 2)),
    ("getitem", (slice(None), 0, slice(2, 99))),
]


@pytest.mark.parametrize("call", VIEWS, ids=str)
def test_a_rule_gives_the_view_that_torch_does(call):
    name, *args = call
    x = torch.arange(200.0).as_strided((5, 1, 7), (2, 70, 10), 3)
    want = getattr(x, name.replace("getitem", "__getitem__"))(*args)
    window = Window(0, x.dtype, 3, tuple(x.shape), x.stride())
    with mock.patch.object(views, "_by_torch", side_effect=AssertionError):
        got = views.view_of(Template(name, (Place(0), *args), {}), Sizes({}), [window], want.shape)
    assert torch.equal(x.as_strided(got.shape, got.strides, got.offset), want)
