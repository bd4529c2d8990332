"""What lies between layers: kernels of ours, views, writes in place, and torch's own operators."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.graph.forcing import Net, batch_norm, check, forced, launched
from tests.marks import needs_compiler


def after_convolution(function, **parts):
    """`function` gets an image with its channels last, where the plain call has them first."""
    return Net(lambda m, x: function(m, m.layer(x)), layer=nn.Conv2d(4, 24, 1), **parts)


def image():
    return torch.randn(2, 4, 9, 10)


OURS = {
    "max_pool": lambda m, x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "avg_pool": lambda m, x: F.avg_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1, False, False),
    "global_pool": lambda m, x: x * F.hardsigmoid(F.adaptive_avg_pool2d(x, 1)),
    "mean": lambda m, x: x.mean((2, 3)),
    "bilinear": lambda m, x: F.interpolate(x, (13, 7), mode="bilinear"),
    "corners": lambda m, x: F.interpolate(x, (1, 31), mode="bilinear", align_corners=True),
    "factors": lambda m, x: F.interpolate(x, None, (1.7, 0.45), "bilinear"),
    "recomputed": lambda m, x: F.interpolate(x, None, 1.7, "bilinear", False, True),
    "same_size": lambda m, x: F.interpolate(x, None, (1.05, 2.0), "bilinear"),
    "cat": lambda m, x: torch.cat([x, x.sigmoid(), x[:, 3:8]], 1),
    "joined": lambda m, x: torch.cat(
        [y := F.interpolate(x[:, :20, 2:], (9, 10), mode="bilinear"), x, y], 1
    ),
    "joined_by_torch": lambda m, x: torch.cat(
        [F.interpolate(x[:, :3, 2:], (9, 10), mode="bilinear"), x], 1
    ),
    "pad": lambda m, x: F.pad(x, (1, 2, 0, 3, 1, 0)),
    "no_padding": lambda m, x: F.pad(x, (0, 0, 0, 0)) + 1,
    "cropping_pad": lambda m, x: F.pad(x, (-1, 2)),
    "roll": lambda m, x: x.roll((3, -11, 0), (2, -1, 1)),
    "softmax": lambda m, x: x.softmax(1) + x.softmax(-1) - F.log_softmax(x, dim=-3),
    "group_norm": lambda m, x: F.group_norm(x, 3, m.norm.weight, m.norm.bias) + F.group_norm(x, 24),
    "chain": lambda m, x: x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))) / (2 - x.clamp(max=1)),
    "lone_norm": lambda m, x: m.norm(x.relu()),
    "layer_norm": lambda m, x: F.layer_norm(x.permute(0, 2, 3, 1), (24,)).permute(0, 3, 1, 2),
    "wide_norm": lambda m, x: F.rms_norm(x, (9, 10)),
    "view": lambda m, x: x.view(2, -1) * 2,
    "shuffle": lambda m, x: x.view(2, 4, 6, 9, 10).transpose(1, 2).reshape(2, 24, 9, 10),
    "chunk": lambda m, x: x.chunk(2, 1)[0] * x.chunk(2, 1)[1].sigmoid(),
    "dropout": lambda m, x: F.dropout(x, 0.5, training=False) + 1,
}


@pytest.mark.parametrize("name", OURS)
def test_these_need_no_operator_of_torch(name):
    assert not check(after_convolution(OURS[name], norm=batch_norm(24)), image()).left


@needs_compiler
@pytest.mark.parametrize("width", [5, 40])
def test_an_embedding_takes_any_indices(width):
    def function(m, ids):
        return m.head(m.table(ids.T)), m.table(ids[:1].expand(4, -1)), m.table(ids[0, 0])

    model = Net(function, table=nn.Embedding(50, width, padding_idx=3), head=nn.Linear(width, 8))
    with launched() as kernels:
        check(model, torch.randint(50, (3, 7)))
    assert "lookup" in kernels


@pytest.mark.parametrize("index", [-1, 50])
def test_a_bad_index_raises_even_if_nothing_reads_its_row(index):
    parts = {"table": nn.Embedding(50, 8), "head": nn.Linear(3, 8)}
    model = Net(lambda m, ids: (m.table(ids), m.head(ids.float()))[1], **parts)
    compiled = torch.compile(model, backend="autolayout")
    with forced() as ran:
        compiled(torch.tensor([[1, 2, 3]]))
        with pytest.raises(IndexError, match="index out of range"):
            compiled(torch.tensor([[1, index, 3]]))
    assert len(ran) == 1


@pytest.mark.parametrize("size", [(9, 20), (18, 20), (5, 4)])
def test_interpolation_spreads_an_infinity_as_torch_does(size):
    x = image()
    x[0, :, 4, 4] = torch.inf
    model = Net(lambda m, x: F.interpolate(m.conv(x), size, mode="bilinear"))
    model.conv = torch.nn.Conv2d(x.shape[1], 24, 1)
    check(model, x, ways=[("packed", 0, True)], runs=False)


def written_through_a_view(m, x):
    x[:, :5] = 0
    return x + 1


def read_through_an_older_view(m, x):
    part = x[:, 1]
    x.mul_(2)
    return part + 1, x + 1


def written_after_a_copy(m, x):
    kept = x.clone()
    x.relu_()
    return kept - x


def written_after_contiguous(m, x):
    same = x.contiguous()
    same += 1
    return x * 2


def written_into_a_new_tensor(m, x):
    out = x.new_zeros(2, 30, 9, 10)
    out[:, 2:26].copy_(x)
    return out.sin()


TORCHS = {
    "doubled": lambda m, x: F.interpolate(x, scale_factor=2),
    "softmax": lambda m, x: x.softmax(1),
    "two_results": lambda m, x: x.max(1),
    "bicubic": lambda m, x: F.interpolate(x, (13, 7), mode="bicubic"),
    "antialiased": lambda m, x: F.interpolate(x, (4, 7), mode="bilinear", antialias=True),
    "odd_nearest": lambda m, x: F.interpolate(x, scale_factor=1.7),
    "random": lambda m, x: F.dropout(x, 0.5) + torch.rand_like(x),
    "integers": lambda m, x: (x * 100).long() // 7 + 1,
    "group_norm": lambda m, x: F.group_norm(x, 4),
    "in_place": lambda m, x: x.cumsum_(2).abs_(),
    "out": lambda m, x: torch.add(x, 1, out=torch.empty_like(x)),
    "alpha": lambda m, x: torch.add(x, x.sin(), alpha=3),
    "rounding": lambda m, x: torch.div(x, 100, rounding_mode="floor"),
    **{
        function.__name__: function
        for function in (
            *(written_through_a_view, read_through_an_older_view, written_after_a_copy),
            *(written_after_contiguous, written_into_a_new_tensor),
        )
    },
}


@pytest.mark.parametrize("name", TORCHS)
def test_other_operators_and_writes_give_torchs_results(name):
    check(after_convolution(TORCHS[name]), image())


def test_outputs_that_share_memory_still_do():
    net = after_convolution(lambda m, x: (x, x[:, 0], x.flatten(1)))
    with forced() as ran:
        whole, part, flat = torch.compile(net, backend="autolayout")(image())
    whole.fill_(3)
    assert ran and (part == 3).all() and (flat == 3).all()


@pytest.mark.parametrize("make", [torch.relu, torch.erf, lambda x: torch.ones(3)])
def test_an_output_and_its_clone_do_not(make):
    net = Net(lambda m, x: ((y := make(x)), y.clone(), y.clone().contiguous()))
    with forced() as ran:
        first, *others = torch.compile(net, backend="autolayout")(x := image())
    first.fill_(3), others[0].fill_(4)
    assert ran and (first == 3).all() and torch.equal(others[1], net(x)[0])


def test_an_operator_raises_though_nobody_reads_its_result():
    def dividing(m, x):
        torch.arange(3) // torch.zeros(3, dtype=torch.long)
        return x + 1

    with forced(), pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.compile(Net(dividing), backend="autolayout")(image())


REFUSED = {
    "through a view of another shape": lambda m, x: m.layer(x.flatten().add_(0).view_as(x)),
    "calls as_strided": lambda m, x: m.layer(x).as_strided((5,), (7,)),
    "a view of another kind": lambda m, x: m.layer(x).view(torch.int32) // 2**20,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_some_graphs_run_as_they_were_captured(reason):
    net = Net(REFUSED[reason], layer=nn.Conv2d(4, 24, 1))
    (given,) = check(net, image(), runs=False).reasons
    assert reason in given


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries, keys, width", [(2, 1, 16), (7, 70, 24), (130, 130, 64)])
def test_attention(queries, keys, width, causal):
    def attend(m, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, None if causal else mask, is_causal=causal)

    q, k, v = (torch.randn(2, n, 3, width).transpose(1, 2) for n in (queries, keys, keys))
    check(Net(attend), q, k, v, torch.randn(queries, keys))


def test_a_query_with_every_key_masked_gets_what_torch_gives():
    mask = torch.ones(5, 5, dtype=torch.bool)
    mask[2] = False
    net, x = (
        Net(lambda m, x, y: F.scaled_dot_product_attention(x, x, x, y)),
        torch.randn(1, 2, 5, 16),
    )
    check(net, x, mask)


def _swapped(x):
    return x.transpose(-1, -2)


def _as_batch(x):
    return x.flatten(0, 1)


def _in_three_dimensions(q, k, v, mask):
    scores = torch.bmm(_as_batch(q), _swapped(_as_batch(k))).view(2, 3, 7, -1)
    weights = F.softmax(scores.masked_fill(mask > 1, torch.finfo().min), dim=-1)
    return torch.bmm(_as_batch(F.dropout(weights, 0.1, False)), _as_batch(v))


def _in_place(q, k, v, mask):
    scores = q @ _swapped(k)
    scores /= 4
    return scores.masked_fill_(mask > 1, -torch.inf).softmax(3) @ v


WRITTEN_OUT = {
    "bare": lambda q, k, v, mask: (q[0, 0] @ k[0, 0].T).softmax(-1) @ v[0, 0],
    "added": lambda q, k, v, mask: torch.softmax(0.25 * (q @ _swapped(k)) + mask, -1) @ v,
    # Whole rows are filled, with a number that a large score would show through.
    "filled": lambda q, k, v, mask: (
        (q @ _swapped(k)).masked_fill(mask[:, :1] > 0, -9).softmax(-1) @ v
    ),
    "three dimensions": _in_three_dimensions,
    "in place": _in_place,
}


def _heads(keys=19):
    q, k, v = (torch.randn(2, n, 3, 16).transpose(1, 2) for n in (7, keys, keys))
    return q, k, v, torch.randn(7, keys)


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_attention_that_is_written_out_is_one_kernel(name):
    found = check(Net(lambda m, *given: WRITTEN_OUT[name](*given)), *_heads(), dynamic=True)
    assert ["attention"] in [node.fused for node in found.nodes] and found.left <= {"gt"}


def _with_a_later_write(q, k, v, mask):
    k = k.clone()
    scores = q @ _swapped(k)
    k[0] = 0
    return scores.softmax(-1) @ v + k.sum()


LOOK_ALIKES = {
    "another axis": lambda q, k, v, mask: (q @ _swapped(k)).softmax(-2) @ v,
    "scaled mask": lambda q, k, v, mask: ((q @ _swapped(k) + mask) / 4).softmax(-1) @ v,
    "reciprocal": lambda q, k, v, mask: torch.div(2, q.abs() @ _swapped(k).abs()).softmax(-1) @ v,
    "two scales": lambda q, k, v, mask: (q @ _swapped(k) * 2 / 8).softmax(-1) @ v,
    "weights": lambda q, k, v, mask: ((p := (q @ _swapped(k)).softmax(-1)) @ v, p),
    "on the right": lambda q, k, v, mask: _swapped(q) @ (q @ _swapped(k)).softmax(-1),
    "shared keys": lambda q, k, v, mask: (q @ _swapped(k[:, :1])).softmax(-1) @ v,
    "wider mask": lambda q, k, v, mask: (q[0, 0] @ k[0, 0].T + v[..., None, :, 0]).softmax(-1) @ v,
    "later write": _with_a_later_write,
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_only_looks_like_attention_stays_torchs(name, as_a_model):
    assert "matmul" in check(Net(lambda m, *given: LOOK_ALIKES[name](*given)), *_heads()).left


@pytest.mark.parametrize("name", ["added", "in place"])
def test_written_out_a_query_with_every_key_masked_gets_nans(name):
    *heads, mask = _heads()
    mask[2] = -torch.inf if name == "added" else 2
    net = Net(lambda m, *given: WRITTEN_OUT[name](*given))
    check(net, *heads, mask, ways=[("packed", 0, True)], runs=False)


def test_what_follows_from_sizes_is_computed_once_and_never_handed_out(as_a_model):
    def positions(m, x):
        steps = torch.arange(x.size(1)).unsqueeze(1) / 3
        table = torch.ones(4, 4).triu() * torch.tensor(2.0).sqrt()
        return (x + steps.sin()).relu_() @ table, steps, table.add_(torch.rand(4))

    def own(m, x):
        return x + 1, torch.arange(x.size(1)) + 1, torch.eye(3)

    for length in (5, 5000):
        found = check(Net(positions), torch.randn(2, length, 4), dynamic=True)
        assert found.left == {"matmul", "rand"}
    compiled = torch.compile(Net(own), backend="autolayout", dynamic=True)
    with forced() as ran:
        for length in (5, 5, 6):
            _, *literals = compiled(x := torch.randn(2, length))
            torch.testing.assert_close(literals, own(None, x)[1:])
            for each in literals:
                each.zero_()
    assert len(ran) == 3
