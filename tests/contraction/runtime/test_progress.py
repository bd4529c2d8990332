"""Long calls: the progress bar, and Ctrl-C."""

import io
import itertools
import sys

import pytest
import torch

import autolayout
from autolayout.contraction.runtime import chunks
from autolayout.support import progress
from tests.contraction.random_calls import assert_right

OUTER = "ij,ik,il->jkl"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def tensors(cache_dir, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    autolayout.configure(effort="quick", memory_limit=300_000)
    return [torch.randn(600, 30) for _ in range(3)]


def pass_time(monkeypatch, step):
    monkeypatch.setattr(progress, "_clock", itertools.count(0.0, step).__next__)


@pytest.mark.parametrize(
    ("stream", "step", "shows"),
    [(Terminal, 1, True), (Terminal, 1e-3, False), (io.StringIO, 1, False)],
)
@pytest.mark.parametrize("mode", ["frozen", "tune"])
def test_a_bar_shows_for_long_work_on_a_terminal(tensors, monkeypatch, mode, stream, step, shows):
    monkeypatch.setattr(sys, "stderr", stream())
    pass_time(monkeypatch, step)
    with autolayout.configure(mode=mode):
        assert_right(autolayout.einsum(OUTER, *tensors), OUTER, tensors)
    shown = sys.stderr.getvalue()
    assert (OUTER in shown) if shows else not shown


def test_a_closed_or_missing_stderr_is_no_terminal(tensors, monkeypatch):
    closed = io.StringIO()
    closed.close()
    pass_time(monkeypatch, 1)
    autolayout.configure(mode="frozen")
    for stream in (closed, None, object()):
        monkeypatch.setattr(sys, "stderr", stream)
        assert_right(autolayout.einsum(OUTER, *tensors), OUTER, tensors)


def test_a_bar_leaves_stdout_alone(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    pass_time(monkeypatch, 5)
    stdout = sys.stdout
    with progress.ProgressBar("work") as bar:
        bar.update(1, 2)
        assert sys.stdout is stdout
    assert "work" in sys.stderr.getvalue()


@pytest.mark.parametrize("after", [0, 3])
def test_ctrl_c_while_tuning_stores_nothing(tensors, monkeypatch, after):
    run, calls = chunks.Chunked._run, itertools.count()

    def interrupted(self, *arguments):
        if next(calls) == after:
            raise KeyboardInterrupt
        run(self, *arguments)

    monkeypatch.setattr(chunks.Chunked, "_run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        autolayout.einsum(OUTER, *tensors)
    with autolayout.configure(mode="strict"), pytest.raises(autolayout.PlanMissError):
        autolayout.einsum(OUTER, *tensors)
    assert autolayout.explain(OUTER, *tensors).source == "tuned"
    assert_right(autolayout.einsum(OUTER, *tensors), OUTER, tensors)
