"""Dispatched callables in other processes."""

import copy
import functools
import inspect
import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from autolayout import dispatch, explain
from tests.marks import has_torchscript

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.mark.parametrize(
    "plain",
    [F.relu, torch.tanh, functools.partial(torch.softmax, dim=1), nn.Tanh().forward],
    ids=["function", "builtin", "partial", "method"],
)
def test_a_pickle_keeps_the_options_and_finds_the_plan(plain, strategy, forced, image):
    fast, x = forced(plain), image()
    for _ in range(2):
        twin = pickle.loads(pickle.dumps(fast))
        assert_close(twin(x), plain(x), check_stride=True)
        assert explain(twin, x).winner == strategy
        fast(x)


@pytest.mark.parametrize("plain", [torch.tanh, nn.Tanh()])
@pytest.mark.parametrize(
    "options", [{"key": lambda x: x.dim()}, {"strategies": [lambda x: x.tanh()]}]
)
def test_options_that_do_not_pickle_are_left_behind(plain, options, image):
    twin, x = pickle.loads(pickle.dumps(dispatch(plain, layout="contiguous", **options))), image()
    assert_close(twin(x), x.tanh().contiguous(), check_stride=True)


def test_what_pickles_still_behaves_like_a_function(image):
    fast, x = dispatch(F.softsign), image()

    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.activation = fast

        def forward(self, x):
            return self.activation(fast(x))

    class Number(torch.Tensor):
        method = fast

    expected = F.softsign(F.softsign(x))
    assert inspect.isfunction(fast) and inspect.signature(fast) == inspect.signature(F.softsign)
    assert (fast.__name__, fast.__module__) == ("softsign", "torch.nn.functional")
    assert fast.__doc__ == F.softsign.__doc__ and fast.__wrapped__ is F.softsign
    assert dispatch(fast) is fast and copy.deepcopy(fast) is fast
    assert_close(x.as_subclass(Number).method(), F.softsign(x).as_subclass(Number))
    assert_close(torch.compile(fast, fullgraph=True)(x), F.softsign(x))
    # An older Dynamo looks for any attribute with `__get__` in the class, and breaks the graph.
    assert_close(torch.compile(Holder(), fullgraph=torch.__version__ >= "2.13")(x), expected)
    assert_close(torch.fx.symbolic_trace(Holder())(x), expected)
    if has_torchscript:
        assert_close(torch.jit.script(fast)(x), F.softsign(x))
        assert_close(torch.jit.script(Holder())(x), expected)
    assert explain(dispatch(lambda f, x: f(x), strategies=["contiguous"]), fast, x).winner == (
        "contiguous"
    )


WORKERS = """
    import functools, torch, autolayout

    def tone(x):
        return (x * 0.9 + LIFT).clamp(0, 1) * x

    @autolayout.dispatch(strategies=["contiguous"])
    def decorated(x):
        return x * 2

    def rebound(x):
        return x * 3

    rebound = autolayout.dispatch(rebound, strategies=["contiguous"])

    def apply_all(functions, batch):
        return [function(batch[0]) for function in functions]

    if __name__ == "__main__":
        x = torch.rand(8, 8).T
        compiled = autolayout.dispatch(tone, strategies=["compiled"])
        assert autolayout.explain(compiled, x).winner == "compiled"
        light = [decorated, rebound, autolayout.dispatch(torch.nn.Tanh())]
        light.append(autolayout.dispatch(tone, strategies=["contiguous"]))
        # A worker has one thread and here another size, so it compiles for itself.
        for method, functions in [("fork", [compiled, *light]), ("spawn", light)]:
            y = torch.rand(16, 32).T
            (got,) = torch.utils.data.DataLoader(
                [y], collate_fn=functools.partial(apply_all, functions), num_workers=1,
                multiprocessing_context=method, timeout=150,
            )
            torch.testing.assert_close(got[-4:], [y * 2, y * 3, y.tanh(), tone(y)])
            assert method == "spawn" or torch.allclose(got[0], tone(y))
"""


@needs_fork
def test_dataloader_workers(inductor, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "2")
    script = tmp_path / "workers.py"
    lift = int.from_bytes(os.urandom(4), "big") / 2**36  # So that torch's cache is cold.
    script.write_text(textwrap.dedent(WORKERS).replace("LIFT", str(lift)))
    subprocess.run([sys.executable, script], check=True, timeout=400)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_compiles(image):
    from torch._dynamo.convert_frame import compile_lock

    fast, x = dispatch(lambda x: x.sin() * 2, strategies=["compiled"]), image()
    held, done = threading.Event(), threading.Event()

    def compiling():
        with compile_lock:
            held.set()
            done.wait()

    def child():
        torch.set_num_threads(1)
        assert_close(fast(x), x.sin() * 2)

    thread = threading.Thread(target=compiling)
    thread.start()
    held.wait()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    try:
        process.start()
        process.join(30)
        assert process.exitcode == 0
    finally:
        done.set()
        process.kill()
