"""Several real processes on one cache, and processes that are killed."""

import json

import pytest
import torch

import autolayout
from autolayout.engine import dispatcher
from autolayout.engine.plan import Cause
from tests.engine.store.samples import (
    database_path,
    one_warning,
    plan,
    python,
    restart,
    spec,
    start_python,
    store,
)

# Forking after the import gives eight cold processes for the price of one import.
EIGHT_AT_ONCE = """
import multiprocessing, warnings, torch, autolayout
warnings.simplefilter("error", autolayout.AutolayoutWarning)
einsum = autolayout.einsum

def work(number, barrier, counts):
    torch.set_num_threads(1)
    barrier.wait()
    for a in (torch.rand(256, 256), torch.rand(2 ** (number + 1), 64)):
        while autolayout.explain("ij,jk->ik", a, a.T).source == "untuned":
            pass
        torch.testing.assert_close(einsum("ij,jk->ik", a, a.T), a @ a.T)
    counts.put(autolayout.stats().tuned)

fork = multiprocessing.get_context("fork")
barrier, counts = fork.Barrier(8), fork.SimpleQueue()
children = [fork.Process(target=work, args=(n, barrier, counts)) for n in range(8)]
[child.start() for child in children]
[child.join() for child in children]
assert [child.exitcode for child in children] == [0] * 8
print(sum(counts.get() for _ in children))
"""

DIES_WRITING = """
from tests.engine.store.samples import *
with store().local.database.writing() as writer:
    writer._sql("PRAGMA cache_size = 1")  # So that the file itself is half written.
    for number in range(1, 500):
        entry = entry_of(plan(spec(number)))
        writer.set(entry.key, entry.text)
    print("writing", flush=True)
    input()
"""

DIES_TUNING = """
import torch, autolayout
from autolayout.engine.tuning.race import Race
Race.decide = lambda *a, **k: print("tuning", flush=True) or input()
autolayout.einsum("ij,jk->ik", torch.rand(128, 128), torch.rand(128, 128))
"""

EDITED = """
import torch, autolayout

def helper(x):
    return {body}

def f(x):
    return helper(x)

x, fast = torch.rand(512, 512).T, autolayout.dispatch(f)
print(autolayout.explain(fast, x).source)
torch.testing.assert_close(fast(x), f(x))
"""

TWO_WORKLOADS = """
import sys, torch, autolayout
if "einsum" in sys.argv:
    autolayout.einsum("ij,jk->ik", torch.rand(128, 128), torch.rand(128, 128))
if "conv" in sys.argv:
    autolayout.dispatch(torch.conv2d)(torch.rand(1, 8, 32, 32), torch.rand(8, 8, 3, 3))
print([autolayout.stats().tuned, autolayout.stats().loaded])
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setenv("AUTOLAYOUT_EFFORT", "quick")
    autolayout.configure()


def test_eight_cold_processes_tune_each_spec_once_and_lose_no_plan():
    result = python("-c", EIGHT_AT_ONCE)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) == len(store().entries()) == 9


def test_a_writer_that_is_killed_leaves_the_store_as_it_was():
    store().put(plan())
    size = database_path().stat().st_size
    with start_python("-c", DIES_WRITING) as child:
        assert child.stdout.readline() == "writing\n", child.stderr.read()
        child.kill()
    assert database_path().stat().st_size > size
    restart()
    assert [entry.spec.key for entry in store().entries()] == [spec().key]
    a = torch.rand(128, 128)
    torch.testing.assert_close(autolayout.einsum("ij,jk->ik", a, a), a @ a)
    assert len(store().entries()) == 2


def test_a_tuner_that_is_killed_releases_its_spec(monkeypatch):
    monkeypatch.setattr(dispatcher, "_LOCK_WAIT_SECONDS", 0.05)
    a, b = torch.rand(128, 128), torch.rand(128, 128)
    with start_python("-c", DIES_TUNING) as child:
        try:
            assert child.stdout.readline() == "tuning\n", child.stderr.read()
            assert autolayout.explain("ij,jk->ik", a, b).cause is Cause.BUSY
            torch.testing.assert_close(autolayout.einsum("ij,jk->ik", a, b), a @ b)
        finally:
            child.kill()
    assert autolayout.explain("ij,jk->ik", a, b).source == "tuned"


def test_the_plan_of_an_edited_helper_is_not_trusted(tmp_path):
    results = []
    for body in ("x.sum(0)", "x.sum(0) * x.stride(0)"):
        (tmp_path / "script.py").write_text(EDITED.format(body=body))
        results.append(python(tmp_path / "script.py"))
    assert [(r.returncode, r.stdout) for r in results] == [(0, "tuned\n")] * 2, results[1].stderr
    assert [r.stderr.count("AutolayoutWarning:") for r in results] == [0, 1]
    assert "another version of its source" in results[1].stderr


def test_different_workloads_share_a_cache_and_its_truncation_is_a_miss():
    runs = (["einsum"], ["conv"], ["einsum", "conv"])
    counts = [json.loads(python("-c", TWO_WORKLOADS, *names).stdout) for names in runs]
    assert counts == [[1, 0], [1, 0], [0, 2]]
    database_path().write_bytes(database_path().read_bytes()[:5000])
    a, b = torch.rand(128, 128), torch.rand(128, 128)
    with one_warning("is damaged"):
        assert autolayout.explain("ij,jk->ik", a, b).source == "tuned"
