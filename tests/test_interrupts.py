"""A signal handler's exception reaches the caller at once, and leaves nothing behind."""

import contextlib
import ctypes
import functools
import gc
import inspect
import random
import signal
import sys
import threading
import time
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import autolayout
from autolayout import settings
from autolayout.engine import dispatcher
from autolayout.engine.store.access import open_store
from autolayout.engine.tuning import race, turn
from autolayout.functions.effects.watch import Watch
from autolayout.functions.invocation import Invocation
from autolayout.support.interrupts import finishing, own, suppress
from autolayout.support.tables import forget_bindings
from autolayout.torch_api.modes import interception
from tests.contraction.like_torch import run_script

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR1")


class SoftLimit(Exception):
    pass


KINDS = [KeyboardInterrupt, TimeoutError, RuntimeError, ValueError, SoftLimit]


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def in_finaliser(frame):
    return any(
        caller.f_code.co_name == "__del__" or caller.f_globals.get("__name__") == "weakref"
        for caller, _ in traceback.walk_stack(frame)
    )


def interrupted(call, point, kind=SoftLimit):
    """Make a call, and signal it at the nth place in our code where Python looks for signals.

    Returns the exception that the call raised, if it was signalled, and else the count of places.
    """
    places, sent = 0, []

    def handler(number, frame):
        sent.append(kind("time is up"))
        raise sent[0]

    def count(frame, event, argument):
        nonlocal places
        module = frame.f_globals.get("__name__", "")
        is_ours = module.startswith("autolayout") or module == "contextlib"
        # Python drops an exception in a finaliser, which is also what closes a generator.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if event in ("call", "c_return") and is_ours and not is_generator:
            places += 1
            if places == point and not in_finaliser(frame):
                signal.raise_signal(signal.SIGUSR1)

    with handling(handler):
        try:
            sys.setprofile(count)
            try:
                call()
            finally:
                sys.setprofile(None)
        except BaseException as error:
            assert [error] == sent
            return error
    assert not sent, f"the {kind.__name__} at place {point} was swallowed"
    return places


def assert_nothing_is_left():
    assert not turn._current
    assert torch.is_grad_enabled() and gc.isenabled() and interception() is None
    assert not torch.autograd._profiler_enabled()
    if dynamo := sys.modules.get("torch._dynamo.eval_frame"):
        assert dynamo._stance.stance == "default"
    folder = open_store(settings.current()).local.database.folder
    assert not list(folder.glob("tuning-*"))


def plans():
    return [entry.text for entry in open_store(settings.current()).entries()]


def pooled(x):
    return F.max_pool2d(x, 3, 1, 1)


def calls():
    """By name: a function that makes a new callable, the plain call, and the argument."""
    layers = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.ReLU())
    einsum = functools.partial(autolayout.einsum, strategies=["lowered", "chunked"])
    return {
        "einsum": (
            lambda: lambda x: einsum("i,j->ij", x, x, memory_limit="1GiB"),
            lambda x: torch.outer(x, x),
            torch.randn(520),
        ),
        "function": (
            lambda: autolayout.dispatch(pooled, strategies=["channels_last"]),
            pooled,
            torch.randn(2, 3, 4, 4),
        ),
        "module": (
            lambda: autolayout.dispatch(layers, strategies=["channels_last"]),
            layers,
            torch.randn(2, 3, 4, 4),
        ),
    }


@pytest.mark.parametrize("name", calls())
def test_thousands_of_interrupts_of_a_bound_call(name):
    make, plain, x = calls()[name]
    fast, rng = make(), random.Random(0)
    fast(x), fast(x)
    stored, places = plans(), interrupted(lambda: fast(x), 0)
    for _ in range(1500):
        interrupted(lambda: fast(x), rng.randint(1, places), rng.choice(KINDS))
    assert_nothing_is_left()
    assert_close(fast(x), plain(x))
    assert plans() == stored


@pytest.mark.parametrize("name", calls())
def test_hundreds_of_interrupts_of_a_tuning(name, tmp_path, monkeypatch):
    monkeypatch.setattr(race, "_ROUNDS", 1)
    monkeypatch.setattr(race, "_MAX_REPEATS", 1)
    make, plain, x = calls()[name]
    rng, hits, hooked = random.Random(1), 0, []
    for parameter in getattr(plain, "parameters", list)():
        parameter.register_hook(hooked.append)

    def afresh(number):
        autolayout.configure(cache_dir=tmp_path / str(number), effort="quick")
        return functools.partial(make(), x)

    afresh("first")()
    places = interrupted(afresh("second"), 0)
    for number in range(250):
        call, batches = (
            afresh(number),
            int(getattr(plain, "state_dict", dict)().get("0.num_batches_tracked", 0)),
        )
        # The exception stays alive, as in a notebook.
        error = interrupted(call, rng.randint(1, places), rng.choice(KINDS))
        hits += isinstance(error, BaseException)
        assert_nothing_is_left()
        assert not any("time is up" in text for text in plans())
        if name == "module":
            assert plain[0].num_batches_tracked - batches <= 1
            assert all(len(parameter._backward_hooks) == 1 for parameter in plain.parameters())
        if number % 10 == 0:
            assert_close(call(), plain(x))
            assert len(plans()) == 1
    assert hits > 200 and not hooked


def test_an_interrupted_retuning_keeps_the_plan():
    x, rng = torch.randn(64, 64), random.Random(2)

    def retune():
        dispatcher._memories.clear()
        forget_bindings()
        with autolayout.configure(mode="retune", effort="quick"):
            return interrupted(lambda: autolayout.einsum("ij,kj->ik", x, x), rng.randint(1, 1500))

    autolayout.einsum("ij,kj->ik", x, x)
    stored = plans()
    assert all(isinstance(retune(), SoftLimit) for _ in range(30))
    assert plans() == stored


def test_a_time_out_while_torch_imports_its_compiler_breaks_nothing():
    run_script("""
        import signal, sys
        def alarm(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, alarm)
        class Tripwire:
            def find_spec(self, name, *_):
                if name == "torch._dynamo.convert_frame":
                    signal.alarm(0), signal.setitimer(signal.ITIMER_REAL, 1e-3)
        sys.meta_path.insert(0, Tripwire())
        fast, x = autolayout.dispatch(torch.sum, strategies=["graph"]), torch.ones(4, 3).T
        try:
            fast(x)
        except TimeoutError:
            assert autolayout.explain(fast, x).winner == "graph"
        else:
            sys.exit("the time-out was lost")
    """)


def raising(number, frame):
    raise OSError("time is up")


def self_removing(*given):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise OSError("time is up")


class Handler:
    def __call__(self, number, frame):
        del number, frame
        raise OSError("time is up")


@pytest.mark.parametrize("handler", [raising, self_removing, Handler(), functools.partial(raising)])
@pytest.mark.parametrize("wrapped", [False, True])
def test_any_kind_of_handler_is_told_from_an_error(handler, wrapped):
    def library():
        try:
            signal.raise_signal(signal.SIGUSR1)
        except OSError:
            if wrapped:
                raise RuntimeError("the library failed") from None
            raise

    with handling(handler), pytest.raises(OSError, match="time is up"):
        try:
            library()
        except own(Exception):
            pytest.fail("it was taken for an error")


def test_errors_are_still_handled_while_the_caller_handles_an_interrupt():
    handled = []
    with handling(raising):
        try:
            signal.raise_signal(signal.SIGUSR1)
        except OSError:
            for fail in (lambda: 1 / 0, lambda: next(iter(())), lambda: torch.ones(2).view(3)):
                try:
                    fail()
                except own(Exception) as error:
                    handled.append(type(error))
            with suppress(KeyError):
                raise KeyError from None
    assert handled == [ZeroDivisionError, StopIteration, RuntimeError]


def test_an_exception_sent_by_another_thread_is_an_interrupt():
    send = functools.partial(
        ctypes.pythonapi.PyThreadState_SetAsyncExc,
        ctypes.c_ulong(threading.get_ident()),
        ctypes.py_object(SoftLimit),
    )
    with pytest.raises(SoftLimit), suppress(Exception):
        threading.Timer(0.01, send).start()
        for _ in range(10_000):
            time.sleep(0.001)


def test_cleaning_up_that_is_interrupted_runs_again():
    steps = []

    def clean_up():
        steps.append("began")
        if len(steps) == 1:
            raise KeyboardInterrupt
        steps.append("ended")

    with pytest.raises(KeyboardInterrupt):
        finishing(lambda: None, clean_up)
    assert steps == ["began", "began", "ended"]


def test_a_pause_that_an_interrupt_left_open_does_not_start_the_watch_again():
    def work():
        pauses.append(watch.paused())
        pauses[0].__enter__()  # An interrupt here comes before the `with` block could end it.

    pauses, before = [], (sys.getprofile(), sys.gettrace())
    watch = Watch(work, Invocation((), {}))
    watch.run(work)
    pauses.clear()
    after = sys.getprofile(), sys.gettrace()
    sys.setprofile(before[0])
    sys.settrace(before[1])
    assert after == before
