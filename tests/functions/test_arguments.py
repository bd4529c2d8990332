import collections
import dataclasses
import functools
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import autolayout
from autolayout import dispatch, explain
from tests.marks import has_torchscript

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Box:
    value: torch.Tensor
    scale: float = 2.0


def assert_same(actual, expected):
    assert_close(actual, expected, check_stride=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 + 1,
        lambda x: x.sum(1, keepdim=True),
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.softmax(x, 1),
        lambda x: (x + 1).permute(3, 1, 0, 2),
        lambda x: x.reshape(2, -1) * 2,
        lambda x: x.mT.contiguous().mT + 0,
        lambda x: x.sort(2).values,
        lambda x: x.argmax(1),
        lambda x: x.sum(),
        lambda x: torch.complex(x, x).conj() * 2,
    ],
)
def test_the_forced_strategy_wins_and_gives_the_plain_result(function, strategy, forced, image):
    x, fast = image(), forced(function)
    first = fast(x)
    assert_same(first, function(x))
    assert torch.equal(fast(x), first)
    assert explain(fast, x).winner == strategy


def test_a_plan_serves_its_whole_bucket(strategy, forced, image):
    def function(x):
        return (x * 2).cumsum(1)

    fast, before = forced(function), autolayout.stats().tuned
    for h, w in [(6, 5), (7, 8), (5, 6)]:
        x = image(h=h, w=w)
        assert_same(fast(x), function(x))
    assert autolayout.stats().tuned == before + 1


def test_nested_arguments_and_results(strategy, forced, image):
    def function(pair, table, *rest, box=None, nothing=None, power=2):
        total = pair.first + pair.second[0] * table["x"] ** power + rest[0]
        return {"pair": Pair(total, [total.sum(), None]), "box": Box(box.value * box.scale), "n": 3}

    args = Pair(image(), [image()]), {"x": image(), "name": "a"}, image()
    kwargs = {"box": Box(image()), "nothing": None}
    fast = forced(function)
    got, want = fast(*args, **kwargs), function(*args, **kwargs)
    assert type(got["pair"]) is Pair and got["pair"].second[1] is None and got["n"] == 3
    assert_same(got["pair"].first, want["pair"].first)
    assert_same(got["box"].value, want["box"].value)
    assert explain(fast, *args, **kwargs).winner == strategy


def test_torchs_named_results_keep_their_type(forced, image):
    x = image()
    got, want = forced(torch.max)(x, 1), torch.max(x, 1)
    assert type(got) is type(want)
    assert_same(tuple(got), tuple(want))


def test_the_same_tensor_twice_stays_one_tensor(strategy, forced, image):
    fast, x, y = forced(lambda a, b: a * 2 if a is b else a - b), image(), image()
    assert_same(fast(x, x), x * 2)
    assert_same(fast(x, y), x - y)
    assert explain(fast, x, x).winner == strategy


def test_outputs_that_alias_each_other_still_do(forced, image):
    def function(x):
        y = x * 2
        return y, y, y[0], y.sum(0).expand(3, -1, -1, -1)

    x = image()
    got = forced(function)(x)
    assert_same(got, function(x))
    assert got[0] is got[1] and got[0].data_ptr() == got[2].data_ptr()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(1, 4, 1, 5).expand(2, 4, 6, 5),
        lambda: torch.randn(2, 4, 10).unfold(2, 5, 1),
        lambda: torch.randn(2, 4, 12, 9)[:, :, 1::2, 2:7],
        lambda: torch.randn(2, 1, 5, 6).mT,
        lambda: torch.randn(0, 4, 5, 6).mT,
        lambda: torch.tensor(3.0),
    ],
    ids=["expanded", "overlapping", "sliced", "one channel", "empty", "scalar"],
)
def test_unusual_layouts(make, forced):
    x = make()
    assert_same(forced(lambda x: x.sin() + x)(x), x.sin() + x)


def test_partials_builtins_methods_and_callable_objects(strategy, forced, image):
    class Scaler:
        def __init__(self):
            self.weight = torch.randn(5)

        def __call__(self, x):
            return x * self.weight

        def plain(self, x):
            return x + self.weight

        decorated = forced(plain)
        static = forced(staticmethod(lambda x: x * 3))

    x, scaler = image(), Scaler()
    partial = functools.partial(torch.softmax, dim=1)
    for fast, plain in [
        (forced(partial), partial),
        (forced(torch.tanh), torch.tanh),
        (forced(torch.Tensor.exp), torch.exp),
        (forced(scaler), scaler),
        (forced(scaler.plain), scaler.plain),
        (scaler.decorated, scaler.plain),
        (scaler.static, lambda x: x * 3),
    ]:
        assert_same(fast(x), plain(x))
        assert explain(fast, x).winner == strategy


def test_dispatched_code_calls_dispatched_code(strategy, forced, image):
    inner = forced(lambda x: x.cumsum(1))
    outer, x = forced(lambda x: inner(x * 2) + 1), image()
    assert_same(outer(x), (x * 2).cumsum(1) + 1)
    assert explain(outer, x).winner == strategy


def test_the_users_own_compiled_code_stays_compiled(layout_strategy, graphs, image):
    inner, x = torch.compile(lambda x: x.sin() * 2), image()
    assert_same(dispatch(lambda x: inner(x) + 1, strategies=[layout_strategy])(x), x.sin() * 2 + 1)
    assert graphs


def test_transforms_and_tracing_get_the_plain_call(image):
    def function(x):
        return x.sin().sum(0)

    fast, x, before = dispatch(function), image(), autolayout.stats().tuned
    assert_close(torch.vmap(fast)(x), torch.vmap(function)(x))
    assert_close(torch.func.grad(lambda x: fast(x).sum())(x), x.cos())
    assert_close(torch.compile(fast, fullgraph=True)(x), function(x))
    if has_torchscript:
        assert_close(torch.jit.trace(lambda x: fast(x), x, check_trace=False)(x), function(x))
        assert_close(torch.jit.script(fast)(x), function(x))
    assert autolayout.stats().tuned == before


def test_signature_and_docstring_are_kept():
    def function(x, *, scale=2):
        """Scales."""

    fast = dispatch(function)
    assert inspect.signature(fast) == inspect.signature(function)
    assert (fast.__name__, fast.__doc__) == ("function", "Scales.")
    assert dispatch(fast) is fast
    assert dispatch(fast, layout="any").__wrapped__ is function


def test_only_the_arguments_that_need_it_are_copied(image):
    fast = dispatch(lambda a, b: a + b, strategies=["contiguous"])
    rows = explain(fast, image(), image().contiguous()).rows()
    assert [row["candidate"] for row in rows] == ["native", "contiguous(a)"]


def test_keywords_and_positions_share_a_plan(forced, image):
    fast, x, y = forced(lambda a, b: a - b), image(), image(n=1)
    fast(x, y)
    assert explain(fast, b=y, a=x).source == "cache"
    assert_same(fast(b=y, a=x), x - y)


def test_a_changing_float_neither_tunes_nor_compiles(forced, graphs, image):
    fast, x = forced(lambda x, rate: x - rate * x), image()
    fast(x, 0.5)
    counts = autolayout.stats().tuned, len(graphs)
    for rate in (0.25, 0.125, 0.3):
        assert_same(fast(x, rate), x - rate * x)
    assert (autolayout.stats().tuned, len(graphs)) == counts


def test_what_key_returns_joins_the_spec(image):
    fast = dispatch(lambda x, rate: x * rate, key=lambda x, rate: rate > 1, strategies=["native"])
    sources = [explain(fast, image(), rate).source for rate in (0.1, 0.2, 2.0)]
    assert sources == ["tuned", "cache", "tuned"]
    with pytest.raises(TypeError, match="same in the next run"):
        dispatch(torch.neg, key=lambda x: object())(image())


def test_layout_options(forced, image):
    x = image()
    assert forced(torch.exp, layout="contiguous")(x).is_contiguous()
    assert_close(forced(torch.exp, layout="any")(x), x.exp())
    with autolayout.configure(mode="off"):
        assert forced(torch.exp, layout="contiguous")(x).is_contiguous()


def test_sparse_tensors_and_subclasses_get_the_plain_call(forced):
    class Tagged(torch.Tensor):
        pass

    fast = forced(lambda x: x * 2)
    assert fast(torch.eye(3).to_sparse()).is_sparse
    assert type(fast(torch.eye(3).T.as_subclass(Tagged))) is Tagged
    assert "Tagged" in explain(fast, torch.eye(3).as_subclass(Tagged)).reason


def test_meta_tensors_are_only_planned():
    calls = []
    fast = dispatch(lambda x: calls.append(1) or x + 1)
    x = torch.empty(3, 4, device="meta")
    assert explain(fast, x).source == "untuned" and not calls
    assert fast(x).is_meta


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"strategies": ["fastest"]}, ValueError, "'channels_last', 'reordered'"),
        ({"strategies": []}, ValueError, "empty"),
        ({"strategies": 3}, TypeError, "list of names"),
        ({"layout": "rows"}, ValueError, "'same', 'contiguous', 'any'"),
        ({"memory_limit": 0.8}, ValueError, "80%"),
        ({"key": "size"}, TypeError, "callable"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        dispatch(**options)


def test_bad_targets_are_named():
    with pytest.raises(TypeError, match="not the class Linear"):
        dispatch(torch.nn.Linear)
    with pytest.raises(TypeError, match="keywords"):
        dispatch(["native"])
    with pytest.raises(TypeError, match="dispatched callable"):
        explain(torch.sin, torch.ones(1))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "through",
    [
        lambda x: torch.nested.as_nested_tensor([x, x[:2]]).relu().to_padded_tensor(0.0),
        lambda x: torch.nested.as_nested_tensor([x, x[:2]], layout=torch.jagged).relu().values(),
        lambda x: (x.to_sparse() * 2).to_dense(),
        lambda x: x.contiguous().to_sparse_csr() @ x.T,
        lambda x: x.contiguous().to_mkldnn().relu().to_dense(),
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize(),
    ],
)
def test_intermediates_may_be_tensors_of_any_kind(through):
    x, fast = torch.randn(6, 4).T, dispatch(through, strategies=["contiguous"])
    for _ in range(3):
        assert_same(fast(x), through(x))
