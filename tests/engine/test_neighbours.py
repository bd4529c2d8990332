"""What other buckets spare a first sight."""

import itertools
import time

import torch
from torch.nn import functional

import autolayout
from autolayout.contraction.search import allowance
from autolayout.engine.plan import Cause, Skip
from autolayout.targets.cpu.kernels import toolchain
from tests.contraction.like_torch import assert_like_torch
from tests.marks import needs_compiler

MATMUL = "ij,jk->ik"


def is_guided(rows, inner=32, change=torch.clone, dtype=torch.float32):
    tensors = change(torch.randn(rows, inner, dtype=dtype)), torch.randn(inner, 32, dtype=dtype)
    report = autolayout.explain(MATMUL, *tensors)
    assert_like_torch(MATMUL, tensors)
    assert report.source == "tuned" and sum(row["seconds"] is not None for row in report.rows()) > 1
    return report.cause is Cause.GUIDED


def test_only_a_near_bucket_that_was_searched_guides():
    autolayout.configure(effort="quick")
    assert [is_guided(1 << n) for n in range(14, 19)] == [False, True, True, False, True]


def test_another_layout_dtype_or_effort_gets_its_own_search():
    autolayout.configure(effort="quick")
    assert not is_guided(64) and is_guided(128)
    assert not is_guided(256, change=lambda x: x.T.contiguous().T)
    assert not is_guided(256, dtype=torch.float64)
    with autolayout.configure(mode="retune"):
        assert not is_guided(128)
    with autolayout.configure(effort="normal"):
        assert not is_guided(32)


@needs_compiler
def test_buckets_share_their_kernels():
    before = len(toolchain.functions)
    for batch, length in itertools.product((512, 1024, 2048), (40, 80, 160)):
        tensors = torch.randn(batch, length, 3), torch.randn(batch, length)
        assert_like_torch("bij,bi->bj", tensors)
        if batch == 512 and length == 40:
            before = len(toolchain.functions)
    assert len(toolchain.functions) - before <= 4


@needs_compiler
def test_short_calls_stop_getting_new_kernels(monkeypatch):
    monkeypatch.setattr(allowance, "_spent", [1e9])
    monkeypatch.setattr(allowance, "SHORT_SECONDS", 1e9)
    monkeypatch.setattr(toolchain, "functions", {})
    tensors = torch.randn(9000, 3, 3), torch.randn(9000, 3)
    assert "has built many" in str(autolayout.explain("bij,bj->bi", *tensors))
    assert not toolchain.functions
    with autolayout.configure(effort="full"):
        assert autolayout.explain("bij,bj->bi", *tensors).source == "tuned" and toolchain.functions


def slow(x):
    time.sleep(0.003)
    return x + 1


def tried(report):
    return {row["strategy"] for row in report.rows() if row["seconds"] is not None} - {"native"}


def test_a_strategy_that_keeps_losing_is_no_longer_tried():
    fast = autolayout.dispatch(lambda x: x + 1, strategies=["native", slow])
    reports = [autolayout.explain(fast, torch.ones(1 << n)) for n in range(4, 10)]
    assert list(map(tried, reports)) == [{"slow"}] * 3 + [set()] * 3
    assert reports[-1].source == "tuned" and reports[-1].cause is Cause.ADOPTED
    assert Skip.KEEPS_LOSING in [row["reason"] for row in reports[-1].rows()]
    with autolayout.configure(effort="full"):
        assert tried(autolayout.explain(fast, torch.ones(1 << 10))) == {"slow"}


def test_losses_on_tiny_tensors_do_not_hide_a_gain_on_large_ones():
    autolayout.configure(effort="quick")
    fast = autolayout.dispatch(lambda x: functional.max_pool2d(x, 3, 2))
    for batch in (2, 4, 8):
        fast(torch.randn(batch, 2, 3, 3))
    assert "channels_last" in tried(autolayout.explain(fast, torch.randn(8, 64, 56, 56)))


def test_a_near_buckets_winner_races_alone():
    def add(x):
        return x + 1

    def slower(x):
        return slow(slow(x) - 1)

    fast = autolayout.dispatch(slow, strategies=["native", slower, add])
    first, second = (autolayout.explain(fast, torch.ones(size)) for size in (16, 32))
    assert (tried(first), tried(second), second.winner) == ({"add", "slower"}, {"add"}, "add")


def test_token_ids_are_not_raced_with_whole_passes():
    table = torch.randn(100, 8)
    fast = autolayout.dispatch(lambda ids: slow(table[ids]))
    report = autolayout.explain(fast, torch.randint(100, (64, 8)).T)
    assert not tried(report) and "too small to matter" in str(report)
