"""An effect of any kind happens once per call, however it is made."""

import array
import collections
import contextlib
import contextvars
import ctypes
import functools
import io
import itertools
import logging
import os
import queue
import random
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import autolayout
from autolayout import dispatch, explain
from autolayout.engine.plan import Cause

EFFECTS = {}


def effect(make):
    """`make(folder)` gives the effect, and the function that counts how often it has happened."""
    EFFECTS[make.__name__] = make
    return make


@effect
def file(folder):
    def write():
        with open(folder / "log", "a") as log:
            log.write("x")

    return write, lambda: len((folder / "log").read_text())


@effect
def descriptor(folder):
    number = os.open(folder / "log", os.O_CREAT | os.O_WRONLY)
    return lambda: os.write(number, b"x"), lambda: len((folder / "log").read_text())


@effect
def printing(folder):
    out = io.StringIO()
    return lambda: print(file=out), lambda: len(out.getvalue())


@effect
def partial_print(folder):
    out = io.StringIO()
    show = functools.partial(print, file=out)
    return lambda: show(), lambda: len(out.getvalue())


@effect
def log(folder):
    logger, out = logging.Logger("user"), io.StringIO()
    logger.addHandler(logging.StreamHandler(out))
    return lambda: logger.error(""), lambda: len(out.getvalue())


@effect
def saving(folder):
    def save():
        torch.save(torch.ones(1), folder / f"{len(os.listdir(folder))}.pt")

    return save, lambda: len(list(folder.glob("*.pt")))


@effect
def message(folder):
    ours, theirs = socket.socketpair()
    return lambda: ours.send(b"x"), lambda: len(theirs.recv(999, socket.MSG_PEEK))


@effect
def process(folder):
    command = ["sh", "-c", f"printf x >> '{folder}/log'"]
    return lambda: subprocess.run(command), lambda: len((folder / "log").read_text())


@effect
def database(folder):
    rows = sqlite3.connect(":memory:")
    rows.execute("create table t (x)")
    return lambda: rows.execute("insert into t values (1)"), lambda: rows.total_changes


@effect
def deep_entry(folder):
    state = types.SimpleNamespace(a={"b": [types.SimpleNamespace(c={"d": ({"n": 0},)})]})

    def count():
        state.a["b"][0].c["d"][0]["n"] += 1

    return count, lambda: state.a["b"][0].c["d"][0]["n"]


@effect
def cached_object(folder):
    registry = functools.lru_cache(lambda: collections.Counter())

    def count():
        registry()["n"] += 1

    return count, lambda: registry()["n"]


@effect
def filled_cache(folder):
    count, read = cached_object(folder)
    read()
    return count, read


@effect
def long_list(folder):
    rows = [[0] for _ in range(5000)]

    def count():
        rows[4321][0] += 1

    return count, lambda: rows[4321][0]


@effect
def computed_name(folder):
    holder = types.SimpleNamespace(calls_0=0)
    return lambda n="calls_%d": setattr(
        holder, n % 0, getattr(holder, n % 0) + 1
    ), lambda: holder.calls_0


@effect
def module_by_name(folder):
    sys.modules["counting_module"] = module = types.ModuleType("counting_module")
    module.n = 0

    def count():
        sys.modules["counting_module"].n += 1

    return count, lambda: module.n


@effect
def class_attribute(folder):
    class Counted:
        made = 0

        def __init__(self):
            type(self).made += 1

    return Counted, lambda: Counted.made


@effect
def function_attribute(folder):
    def count():
        count.n += 1

    count.n = 0
    return count, lambda: count.n


@effect
def slot(folder):
    class Base:
        __slots__ = ("n",)

    class Derived(Base):
        __slots__ = ()

    holder = Derived()
    holder.n = 0

    def count():
        holder.n += 1

    return count, lambda: holder.n


@effect
def thread_local(folder):
    local = threading.local()
    local.n = 0

    def count():
        local.n += 1

    return count, lambda: local.n


@effect
def context_variable(folder):
    variable = contextvars.ContextVar("n", default=0)
    return lambda: variable.set(variable.get() + 1), variable.get


@effect
def environment(folder):
    os.environ["AUTOLAYOUT_TEST_COUNT"] = ""

    def count():
        os.environ["AUTOLAYOUT_TEST_COUNT"] += "x"

    return count, lambda: len(os.environ["AUTOLAYOUT_TEST_COUNT"])


@effect
def iterator(folder):
    holder = {"a": {"b": {"c": {"d": iter(range(999, 0, -1))}}}}
    numbers = holder["a"]["b"]["c"]["d"]
    return lambda: next(holder["a"]["b"]["c"]["d"]), lambda: 999 - numbers.__length_hint__()


@effect
def bound_next(folder):
    numbers = itertools.count()
    step = numbers.__next__
    return lambda: step(), lambda: int(repr(numbers)[6:-1])


@effect
def simple_queue(folder):
    jobs = queue.SimpleQueue()
    return lambda: jobs.put(1), jobs.qsize


@effect
def python_queue(folder):
    jobs = queue.Queue()
    return lambda: jobs.put(1), jobs.qsize


@effect
def large_array(folder):
    total = np.zeros((1024, 1024))[:, ::2]
    return lambda: np.add(total, 1, out=total), lambda: total[5, 5]


@effect
def typed_array(folder):
    total = array.array("i", [0])

    def count():
        total[0] += 1

    return count, lambda: total[0]


@effect
def tensor_through_numpy(folder):
    total = torch.zeros(2)
    return lambda: np.asarray(total).__iadd__(1), lambda: total[0]


@effect
def tensor_through_dlpack(folder):
    total = torch.zeros(2)
    return lambda: np.from_dlpack(total).__iadd__(1), lambda: total[0]


@effect
def pointer(folder):
    marks = torch.zeros(999, dtype=torch.uint8)
    return lambda: ctypes.memset(marks.data_ptr() + int(marks.sum()), 1, 1), lambda: marks.sum()


@effect
def logger_subclass(folder):
    class Metrics(logging.Logger):
        def record(self):
            self.rows.append(1)

    metrics = Metrics("metrics")
    metrics.rows = []
    return metrics.record, lambda: len(metrics.rows)


@effect
def weak_registry(folder):
    holder, registry = nn.Identity(), weakref.WeakValueDictionary()
    holder.n, registry["a"] = 0, holder

    def count():
        registry["a"].n += 1

    return count, lambda: holder.n


@effect
def relative_import(folder):
    sys.modules["counting.stats"] = module = types.ModuleType("counting.stats")
    sys.modules["counting"], module.ROWS = types.ModuleType("counting"), []
    namespace = {"__name__": "counting.model", "__package__": "counting"}
    exec("def count():\n from .stats import ROWS\n ROWS.append(1)", namespace)
    return namespace["count"], lambda: len(module.ROWS)


@effect
def growing_bytes(folder):
    data = bytearray()
    return lambda: data.extend(b"x"), lambda: len(data)


def _draws_so_far(draw, seeded):
    wanted = draw()
    return next(n for n in range(999) if seeded() == wanted)


@effect
def numpy_random(folder):
    np.random.seed(0)
    return lambda: np.random.randn(), lambda: _draws_so_far(
        np.random.randn, np.random.RandomState(0).randn
    )


@effect
def python_random(folder):
    random.seed(0)
    return lambda: random.random(), lambda: _draws_so_far(random.random, random.Random(0).random)


@pytest.fixture(params=[False, True], ids=["alone", "beside a thread"])
def company(request):
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    if request.param:
        thread.start()
    yield
    done.set()
    if request.param:
        thread.join()


@pytest.fixture(params=EFFECTS)
def made(request, tmp_path):
    (tmp_path / "own").mkdir()
    return EFFECTS[request.param](tmp_path / "own")


def test_the_first_call_has_it_once(made, company, image):
    act, count = made
    report = explain(dispatch(lambda x: (act(), x * 2)[1], strategies=["reordered"]), image())
    assert count() == 1 and report.winner == "native"


def test_a_rehearsal_before_the_first_call_leaves_no_trace(made, company, image):
    act, count = made
    dispatch(lambda x: (act(), x * 2)[1], strategies=["contiguous"])(image())
    assert count() == 1


@pytest.mark.parametrize("name", ["file", "log", "deep_entry", "large_array", "numpy_random"])
def test_a_path_that_comes_after_tuning_has_it_once(name, tmp_path, image):
    act, count = EFFECTS[name](tmp_path)

    def function(x):
        if x[0, 0, 0, 0] > 50:
            act()
            return x.view(5, 6, 4, 2)
        return x * 2

    fast = dispatch(function, strategies=["channels_last"])
    assert explain(fast, image()).winner == "channels_last"
    with pytest.raises(RuntimeError, match="view size"):
        fast(image().fill_(100))
    assert count() == 1


@pytest.mark.parametrize("name", ["file", "printing", "deep_entry", "python_queue", "log"])
@pytest.mark.parametrize("when", ["limit", "backward", "stride error", "on copies", "on noise"])
@pytest.mark.filterwarnings("ignore:the memory of")
def test_no_rehearsal_repeats_it(name, when, company, tmp_path, image):
    act, count = EFFECTS[name](tmp_path)

    def hooked(x):
        y = x * 2
        y.register_hook(lambda _: act() and None)
        return y + 1

    if when == "limit":
        dispatch(lambda x: (act(), x * 2)[1], memory_limit="1GiB")(image())
    elif when == "backward":
        dispatch(hooked, strategies=["contiguous"])(image().requires_grad_()).sum().backward()
    elif when == "stride error":
        with autolayout.configure(mode="frozen"), pytest.raises(RuntimeError, match="view size"):
            dispatch(lambda x: (act(), x.view(-1))[1])(image())
    else:
        is_special = (lambda x: x.is_contiguous()) if when == "on copies" else (lambda x: x.std())
        fast = dispatch(
            lambda x: (is_special(x) and act(), x * 2)[1], strategies=["reordered", "contiguous"]
        )
        fast(image().fill_(1)), act()
    assert count() == 1


def test_a_notice_that_is_given_once_does_not_put_tuning_off(image):
    logger, out = logging.Logger("user"), io.StringIO()
    logger.addHandler(logging.StreamHandler(out))
    say_once = functools.lru_cache(logger.error)

    def function(x):
        say_once("old")
        warnings.warn("old", stacklevel=1)
        return x * 2

    for action, winner in (("default", "contiguous"), ("always", "native")):
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter(action)
            fast = dispatch(function, strategies=["contiguous"], key=lambda x, a=action: a)
            assert explain(fast, image()).winner == winner
        assert len(shown) == 1 and out.getvalue() == "old\n"


def test_objects_and_generators_that_the_function_makes_are_its_own(company, image):
    def function(x):
        parts, seen = [], types.SimpleNamespace(n=0)
        for scale in np.arange(2.0).tolist():
            parts.append(x * scale)
            seen.n += 1
        noise = torch.rand(5, generator=torch.Generator().manual_seed(3))
        return sum(parts) + seen.n + noise

    fast, x = dispatch(function, strategies=["operators"]), image()
    assert explain(fast, x).cause is not Cause.LEFT_ALONE
    assert_close(fast(x), function(x))


@pytest.mark.filterwarnings("ignore:the memory of")
def test_a_cache_gets_no_tensor_from_the_prediction_of_memory(image):
    ramp = functools.lru_cache(torch.no_grad()(lambda n: torch.arange(n)))
    x = image()
    assert_close(dispatch(lambda x: x * ramp(5), memory_limit="1GiB")(x), x * torch.arange(5))


@pytest.mark.parametrize("mode", ["tune", "frozen"])
def test_buffers_before_and_after_a_stride_error_are_updated_once(mode, image):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.BatchNorm2d(4), nn.BatchNorm1d(120)

        def forward(self, x):
            return self.first(x).mean() + self.last(x.view(2, -1))

    model, twin, x = Model(), Model(), image()
    with autolayout.configure(mode=mode):
        assert_close(dispatch(model)(x), twin(x.contiguous()))
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("steer", ["float", "attribute", "size", "value"])
def test_another_path_gets_its_own_strides(steer):
    settings = types.SimpleNamespace(last=False)

    def function(x, blend):
        y = x * 2
        is_last = blend > 0.5 or settings.last or len(x) == 3 or x[0, 0, 0, 0] > 50
        return y.contiguous(memory_format=torch.channels_last) if is_last else y

    fast, x = dispatch(function, strategies=["channels_last"]), torch.randn(4, 4, 6, 5)
    assert explain(fast, x, 0.1).winner == "channels_last"
    settings.last = steer == "attribute"
    x = {"size": x[:3], "value": x + 100}.get(steer, x)
    given = x, 0.9 if steer == "float" else 0.1
    for _ in range(2):
        assert_close(fast(*given), function(*given), check_stride=True)


def test_another_path_that_suits_the_plan_gets_its_copies_too(image, caplog):
    fast, x = dispatch(lambda x, s: x * s if s > 1 else x + s, strategies=["contiguous"]), image()
    fast(x, 2.0), fast(x, 0.5)
    with caplog.at_level("DEBUG", "autolayout"):
        assert_close(fast(x, 0.25), x + 0.25, check_stride=True)
    assert "copying x" in caplog.text


def test_a_write_through_numpy_that_starts_later_reaches_the_argument(layout_strategy, image):
    def function(x):
        values = x.numpy()
        values[values > 50] = 0
        return x * 2

    fast, x = dispatch(function, strategies=[layout_strategy]), image().fill_(100)
    fast(image())
    fast(x)
    assert not x.any()


@pytest.mark.parametrize("trap", ["bare except", "lock", "passing change", "context manager"])
def test_a_run_that_would_notice_a_stop_is_never_stopped(trap, layout_strategy, image):
    lock, state = threading.Lock(), types.SimpleNamespace(depth=0, errors=0)

    def inner(x):
        return x * 3 if x[0, 0, 0, 0] > 50 else x * 2

    def catching(x):
        try:
            return inner(x)
        except:  # noqa: E722
            state.errors += 1
            return x * 0

    def locking(x):
        assert lock.acquire(blocking=False)
        y = inner(x)
        lock.release()
        return y

    def counting(x):
        state.depth += 1
        y = inner(x)
        state.depth -= 1
        return y

    class Noting(contextlib.AbstractContextManager):
        def __exit__(self, kind, *_):
            if kind:
                state.errors += 1

    def managed(x):
        with Noting():
            return inner(x)

    traps = {"bare except": catching, "lock": locking, "passing change": counting}
    fast, x = dispatch(traps.get(trap, managed), strategies=[layout_strategy]), image().fill_(100)
    fast(image())
    assert_close(fast(x), x * 3, check_stride=True)
    assert (lock.locked(), state.depth, state.errors) == (False, 0, 0)


@pytest.mark.parametrize("kind", ["signal", "weak reference"])
def test_what_interjects_in_a_tuned_call_runs(kind, image, monkeypatch):
    ran, tanh = [], torch.tanh
    fast, x = dispatch(lambda x: torch.tanh(x), strategies=["channels_last"]), image()
    fast(x)
    held = [nn.Identity()]
    reference = weakref.ref(held[0], lambda _: ran.append(1))
    act = functools.partial(signal.raise_signal, signal.SIGUSR1) if kind == "signal" else held.clear
    with_act = eval(
        "lambda x: (act(), tanh(x))[1]", {"__name__": "torch", "act": act, "tanh": tanh}
    )
    monkeypatch.setattr(torch, "tanh", with_act)
    before = signal.signal(signal.SIGUSR1, lambda *_: ran.append(1))
    try:
        assert_close(fast(x), tanh(x))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert ran == [1] and (reference() is None) == (kind != "signal")


@pytest.mark.parametrize("steer", ["buffer", "generator"])
def test_a_branch_that_only_a_trial_would_take_is_not_taken(steer, forced, image):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.step, self.log = nn.Buffer(torch.zeros(())), []

        def forward(self, x):
            if self.step.add_(1) % 3 == 0 if steer == "buffer" else torch.rand(()) > 0.7:
                self.log.append(1)
            return x * 2

    model, x = Model(), image()
    torch.manual_seed(0)
    assert "values steer it" in explain(forced(model), x).reason and not model.log


def test_nothing_is_tuned_under_a_profiler_of_the_stack(image):
    fast, x = dispatch(lambda x: x * 2, strategies=["reordered"]), image()
    with torch.profiler.profile(with_stack=True):
        assert_close(fast(x), x * 2)
    assert explain(fast, x).winner == "reordered"


@pytest.mark.filterwarnings("ignore:the memory of")
def test_a_lazy_module_is_set_up_by_its_real_call_alone(image):
    model, x = nn.Sequential(nn.LazyConv2d(3, 1)), image()
    assert_close(dispatch(model, memory_limit="1GiB")(x), model(x))
