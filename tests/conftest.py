import gc
import os

import pytest
import torch

import autolayout
from autolayout import errors, settings
from autolayout.capture import watches
from autolayout.contraction.search import allowance
from autolayout.engine.statistics import ledger
from autolayout.engine.tuning.timing import Timing
from autolayout.functions.effects import threads
from autolayout.hardware import load
from autolayout.targets.runner import Runner
from tests.program.plain_data import assert_plain_data


def pytest_sessionstart():
    gc.set_threshold(50_000)  # At the usual pace, collecting takes an eighth of the time.


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Each test, and each process that it starts, gets an empty cache and default settings."""
    for name in [name for name in os.environ if name.startswith("AUTOLAYOUT_")]:
        monkeypatch.delenv(name)
    folder = tmp_path / "cache"
    monkeypatch.setenv("AUTOLAYOUT_CACHE_DIR", str(folder))
    monkeypatch.setenv("AUTOLAYOUT_KERNELS", str(tmp_path / "kernels"))
    monkeypatch.setattr(settings, "_process_changes", {})
    monkeypatch.setattr(errors, "_warned", set())
    # Whatever else this machine is doing must not make a test's plans provisional.
    monkeypatch.setattr(load, "_THREADS", str(tmp_path / "no threads"))
    monkeypatch.setattr(allowance, "_spent", [0.0])
    monkeypatch.setattr(watches, "_REST", 0)  # Else a clock would say which guards a test meets.
    ledger.misses.clear()
    autolayout.configure()
    torch.manual_seed(0)
    return folder


@pytest.fixture(autouse=True)
def without_earlier_threads(monkeypatch):
    """Idle threads that other tests have left must not change what a probe may do."""
    others, earlier = threads._others, set(threads._others())
    monkeypatch.setattr(
        threads, "_others", lambda: {at: x for at, x in others().items() if at not in earlier}
    )


@pytest.fixture
def shared_kernels(cache_dir, tmp_path_factory, monkeypatch):
    """Tests that are about what kernels compute need not each write them anew."""
    monkeypatch.setenv("AUTOLAYOUT_KERNELS", str(tmp_path_factory.getbasetemp() / "kernels"))


@pytest.fixture
def quiet_children(tmp_path, monkeypatch):
    """The processes that a test starts do not notice a busy machine either."""
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text(
        "from autolayout.hardware import load\nload._THREADS = 'no threads'\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def prefer(monkeypatch):
    """Makes a strategy win every race that it enters and whose check it passes."""

    def choose(strategy):
        real = Timing.run_seconds.fget

        def seconds(timing):
            return real(timing) * (1e-3 if timing.candidate.strategy == strategy else 1)

        monkeypatch.setattr(Timing, "run_seconds", property(seconds))
        monkeypatch.setattr(Timing, "beats", lambda a, b, _: a.seconds < b.seconds)
        monkeypatch.setattr(Timing, "fastest", Timing.seconds)
        monkeypatch.setattr(Timing, "typical", Timing.seconds)

    return choose


@pytest.fixture
def plain_programs(monkeypatch):
    """The programs that a test runs must be plain data. It takes the names of local functions."""
    programs, real = [], Runner.__init__

    def noting(runner, program, *args, **kwargs):
        programs.append(program)
        real(runner, program, *args, **kwargs)

    monkeypatch.setattr(Runner, "__init__", noting)
    local = []
    yield local
    for program in programs[:: 1 + len(programs) // 10]:
        assert_plain_data(program, local)
