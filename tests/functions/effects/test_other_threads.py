"""Nothing that another thread does during tuning is undone.

The other thread acts between any two trials, so that no test depends on luck.
"""

import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autolayout import dispatch, explain
from autolayout.functions.effects import draws
from autolayout.functions.effects.sandbox import Sandbox
from autolayout.functions.effects.snapshot import Snapshot
from autolayout.functions.effects.watch import Watch
from autolayout.functions.invocation import Invocation
from autolayout.functions.search.reference import Checker


@pytest.fixture
def meanwhile(monkeypatch):
    """Has a function called, in another thread, before each trial."""

    def start(act):
        step = Checker.step

        def after_it(*given):
            thread = threading.Thread(target=act)
            thread.start(), thread.join()
            return step(*given)

        monkeypatch.setattr(Checker, "step", after_it)

    return start


def test_its_draws_never_repeat(meanwhile, strategy, forced, image, aot):
    drawn = []
    meanwhile(
        lambda: drawn.extend([torch.rand(1).double().item(), random.random(), np.random.rand()])
    )
    fast = forced(nn.Sequential(nn.Conv2d(4, 4, 1), nn.Dropout2d()))
    assert explain(fast, image()).winner == strategy
    assert len(set(drawn)) == len(drawn) > 3


def test_its_batches_all_count(meanwhile, strategy, forced, image):
    model, fed = nn.Sequential(nn.BatchNorm2d(4), nn.Tanh()), []
    meanwhile(torch.no_grad()(lambda: fed.append(model(torch.ones(2, 4, 2, 2)))))
    with torch.no_grad():
        assert explain(forced(model), image()).winner == strategy
    assert model[0].num_batches_tracked == len(fed) + 1 > 2


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_model_in_a_closure_is_tuned_only_by_a_thread_that_is_alone(is_alone, image):
    model, done = nn.BatchNorm2d(4), threading.Event()
    thread, x = (
        threading.Thread(target=(lambda: None) if is_alone else done.wait, daemon=True),
        image(),
    )
    thread.start(), is_alone and thread.join()
    fast = dispatch(lambda x: model(x) * model.num_batches_tracked, strategies=["channels_last"])
    result = fast(x)
    report = explain(fast, x.detach()) if not is_alone else None
    done.set(), thread.join()
    if is_alone:
        result.sum().backward()  # It has saved the count, which the trials wrote to.
        assert model.num_batches_tracked == 1
        torch.testing.assert_close(model.running_mean, 0.1 * x.mean((0, 2, 3)))
        assert explain(fast, x).winner == "channels_last"
    else:
        assert "a buffer" in report.reason and model.num_batches_tracked == 2


def test_its_attributes_and_hooks_stay(meanwhile, image):
    model, fired = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()), []
    model.seen, handle = [], model[0].weight.register_hook(fired.append)
    meanwhile(lambda: (model.seen.append(1), setattr(model, "n", len(model.seen)), handle.remove()))
    fast = dispatch(model, strategies=["contiguous"])
    report = explain(fast, image())
    assert report.winner == "contiguous", report
    fast(image()).sum().backward()
    assert model.n == len(model.seen) > 2 and not fired


def test_a_write_during_the_real_call_is_not_taken_for_the_functions(image):
    model, start, done = (
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()),
        threading.Lock(),
        threading.Lock(),
    )
    model.should_stop = False

    def stop():
        with start:
            model.should_stop = True
        done.release()

    def wait_once(module, args):
        if start.locked():
            start.release(), done.acquire()

    start.acquire(), done.acquire()
    model[1].register_forward_pre_hook(wait_once)
    finished = threading.Event()
    thread = threading.Thread(target=lambda: (stop(), finished.wait()))
    thread.start()
    report = explain(dispatch(model, strategies=["contiguous"]), image())
    finished.set(), thread.join()
    assert model.should_stop and report.winner == "contiguous"


def test_a_thread_that_writes_and_ends_as_a_rehearsal_starts_keeps_its_write(monkeypatch):
    model, go, start = nn.Linear(2, 2), threading.Event(), Snapshot.__init__
    thread = threading.Thread(target=lambda: (go.wait(), setattr(model, "should_stop", True)))
    monkeypatch.setattr(Snapshot, "__init__", lambda *x: (start(*x), go.set(), thread.join())[0])
    thread.start()
    Watch(model, Invocation((), {}), is_rehearsal=True).run(lambda: None)
    assert model.should_stop


@torch.no_grad()
def test_weights_that_it_loads_reject_no_candidate_for_good(meanwhile, image):
    model, steps = nn.Conv2d(4, 4, 1), []
    meanwhile(lambda: steps.append(1) or (len(steps) == 3 and model.weight.data.add_(1)))
    report = explain(dispatch(model, strategies=["contiguous", "channels_last"]), image())
    assert "rejected" not in [row["status"] for row in report.rows()]
    assert "changed during the trials" in str(report.details["provisional"])


DRAWS = {
    "dropout": lambda x: F.dropout(x),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True),
    "alpha_dropout": lambda x: F.alpha_dropout(x, training=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5),
    "lstm": lambda x, lstm=nn.LSTM(4, 4, 2, dropout=0.5): lstm(x),  # noqa: B008
    "rand": lambda x: torch.rand(3),
    "rand out": lambda x: torch.rand(3, out=torch.empty(3)),
    "randn": lambda x: torch.randn(30, dtype=torch.complex64),
    "randint": lambda x: torch.randint(9, (3,)),
    "randperm": lambda x: torch.randperm(9),
    "like": lambda x: (torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 5)),
    "normal": lambda x: (torch.normal(x, x), torch.normal(0, x), torch.normal(0, 1, (3,))),
    "bernoulli": lambda x: (x.bernoulli(), x.bernoulli(0.5), torch.bernoulli(x, out=x.clone())),
    "multinomial": lambda x: (x.multinomial(2), x.multinomial(9, True)),
    "poisson": lambda x: (torch.poisson(x), torch.binomial(x * 9, x)),
    "in place": lambda x: x.clone().cauchy_().log_normal_().geometric_(0.5).random_().random_(1, 5),
    "gumbel": F.gumbel_softmax,
    "dirichlet": lambda x: torch.distributions.Dirichlet(x).sample(),
    "gamma": lambda x: torch.distributions.Gamma(x, x).sample(),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("inference", [False, True])
def test_a_sandbox_takes_every_draw(name, inference):
    x, sandbox = torch.rand(4, 4) + 1e-3, Sandbox(Invocation((), {}))
    state, results = torch.get_rng_state(), []
    for _ in range(2):
        sandbox.rewind()
        with torch.inference_mode(inference):
            results.append(sandbox.drawing(lambda: DRAWS[name](x.clamp(max=1))))
    assert sandbox.generator_states() and torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_every_kernel_of_torch_that_takes_a_generator_is_known():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    schemas = [x for x in torch._C._jit_get_all_schemas() if x.name.startswith("aten::")]
    names = [
        f"{x.name}.{x.overload_name}".rstrip(".")
        for x in schemas
        if "generator" in [argument.name for argument in x.arguments]
    ]
    drawing = {x[6:] for x in names if torch._C._dispatch_has_kernel(x) and has_kernel(x, "CPU")}
    assert drawing == set(draws.OPERATORS)
