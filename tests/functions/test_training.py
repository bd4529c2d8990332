import copy
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import autolayout
from autolayout import dispatch, explain


def network(dropout=0.0):
    layers = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Tanh()]
    return nn.Sequential(*layers, nn.Dropout(dropout))


def train(model, batches):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_training_ends_where_it_would_without_us(dropout, strategy, forced, image, aot):
    model, batches = network(dropout), [image() for _ in range(4)]
    fast = forced(copy.deepcopy(model))
    assert_close(train(fast, batches), train(model, batches))
    may_win = not dropout or strategy != "channels_last"  # Dropout would see that layout.
    assert explain(fast, batches[0]).winner == (strategy if may_win else "native")


def test_tuning_fires_no_hook_and_leaves_no_gradient(strategy, forced, image):
    model, x, fired = network(), image().requires_grad_(), []
    hidden = x * 2
    for tensor in (x, hidden, model[0].weight):
        tensor.register_hook(fired.append)
    result = forced(model)(hidden)
    assert not fired and x.grad is None and model[0].weight.grad is None
    result.sum().backward()
    assert len(fired) == 3


def test_the_callers_graph_survives_tuning(forced, image):
    weight, x = torch.randn(5, requires_grad=True), image()
    outside = weight.exp()
    forced(lambda x: x * outside * weight)(x).sum().backward()
    assert_close(weight.grad, x.sum((0, 1, 2)) * weight.exp() * (1 + weight))


def test_an_effect_in_backward_happens_once(forced, image):
    model, fired = network(), []
    model[1].register_full_backward_hook(lambda *_: fired.append(1))
    forced(model)(image()).sum().backward()
    assert len(fired) == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing(reentrant, inside, forced, image):
    def block(x):
        return (x @ x.mT).tanh()

    x = image().requires_grad_()
    (expected,) = torch.autograd.grad(block(x).sum(), x)
    fast = forced((lambda x: checkpoint(block, x, use_reentrant=reentrant)) if inside else block)
    for _ in range(2):
        x.grad = None
        (fast(x) if inside else checkpoint(fast, x, use_reentrant=reentrant)).sum().backward()
        assert_close(x.grad, expected)


def test_double_backward(layout_strategy, image):
    fast = dispatch(lambda x: x.sin().cumsum(1), strategies=[layout_strategy])
    x = image(2, 2, 3, 2).double().requires_grad_()
    assert explain(fast, x).winner == layout_strategy
    assert torch.autograd.gradgradcheck(fast, x)


def test_gradients_rule_out_compiling_unless_it_is_named(image):
    rows = explain(dispatch(network()), image()).rows()
    assert "double backward" in rows[-1]["reason"]


def test_autocast(strategy, forced, image):
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh()), image()
    fast = forced(model)
    fast(x)
    with torch.autocast("cpu", torch.bfloat16):
        report, got = explain(fast, x), fast(x)
        assert_close(got, model(x), check_stride=True)
    assert (report.source, report.winner) == ("tuned", strategy)
    got.sum().backward()
    assert model[0].weight.grad is not None


def test_no_grad_inference_mode_and_plain_tensors_share_a_plan(forced, image):
    fast, x = forced(lambda x: x.exp()), image()
    with torch.inference_mode():
        assert fast(x.clone()).is_inference()
    with torch.no_grad():
        assert explain(fast, image().requires_grad_()).source == "cache"
    assert explain(fast, x).source == "cache"
    assert explain(fast, x.requires_grad_()).source == "tuned"


def test_nothing_is_timed_in_deterministic_mode(image):
    torch.use_deterministic_algorithms(True)
    try:
        report = explain(dispatch(torch.exp), image())
    finally:
        torch.use_deterministic_algorithms(False)
    assert report.source == "untuned" and "deterministic" in report.reason
    assert report.spec in [miss.spec for miss in autolayout.stats().misses]


RANK = """
    import copy, sys, torch, torch.distributed as dist, autolayout
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel as DDP

    rank = int(sys.argv[1])
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
    torch.set_num_threads(1)

    def reduce(x):
        y = x * 1
        dist.all_reduce(y)
        return y

    for strategy in ("native", "contiguous", "channels_last", "reordered"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Tanh())
        inside = DDP(autolayout.dispatch(copy.deepcopy(model), strategies=[strategy]))
        outside = autolayout.dispatch(DDP(copy.deepcopy(model)), strategies=[strategy])
        torch.manual_seed(rank)
        x, states = torch.randn(2, 4, 5, 6).mT, []
        for wrapped in (DDP(model), inside, outside):
            optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
            for _ in range(2):
                optimizer.zero_grad()
                wrapped(x).square().mean().backward()
                optimizer.step()
            states.append(wrapped.state_dict())
        torch.testing.assert_close(states[1:], states[:1] * 2)
        with autolayout.configure(cache_dir=f"{sys.argv[2]}.{rank}"):
            fast = autolayout.dispatch(reduce, strategies=[strategy])
            assert fast(torch.ones(2, 2, 3, 4).mT).eq(2).all()
            assert "collective" in autolayout.explain(fast, torch.ones(2, 2, 3, 4).mT).reason
    dist.barrier()
    dist.destroy_process_group()
"""


def test_two_ranks_train_and_reduce_as_without_us(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, "-c", textwrap.dedent(RANK)]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path / "group"]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_gradient_that_appears_after_tuning_is_read(forced, image):
    fast = forced(lambda p: p * 1 if p.grad is None else p - p.grad)
    parameter = image().requires_grad_()
    with torch.no_grad():
        fast(parameter)
        parameter.grad = torch.ones_like(parameter)
        assert_close(fast(parameter), parameter - 1)


def test_sparse_gradients_are_checked():
    fast = dispatch(nn.Embedding(10, 4, sparse=True), strategies=["contiguous"])
    assert explain(fast, torch.randint(10, (3, 4)).T).winner == "contiguous"
