"""Whether the cores are contended, from the kernel's counts."""

import os
import threading

import pytest
import torch

from autolayout.hardware import load


@pytest.fixture
def counts(tmp_path, monkeypatch):
    """Sets this thread's nanoseconds in the run queue."""
    path = tmp_path / str(threading.get_native_id()) / "schedstat"
    path.parent.mkdir()
    path.write_text("5 0 1")
    monkeypatch.setattr(load, "_THREADS", str(tmp_path))
    monkeypatch.setattr(load, "_usable_cores", torch.get_num_threads)
    return lambda waiting: path.write_text(f"5 {waiting} 1")


def test_time_in_the_run_queue_disturbs_a_run(counts):
    assert load.LoadMeter().waiting_share(lambda: counts(0)) == 0
    assert load.LoadMeter().waiting_share(lambda: counts(10**11)) > load.DISTURBED_FROM


def test_threads_that_outnumber_the_cores_do_not_look_busy(counts, monkeypatch):
    monkeypatch.setattr(load, "_usable_cores", lambda: torch.get_num_threads() - 0.5)
    assert load.LoadMeter().waiting_share(lambda: counts(10**11)) == 0


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's counts")
def test_the_kernel_counts_as_we_read_it(monkeypatch):
    monkeypatch.setattr(load, "_THREADS", "/proc/self/task")
    running, waiting = load._times(str(threading.get_native_id()))
    assert 0.01 < running < 1e5
    assert 0 <= waiting < 1e5
