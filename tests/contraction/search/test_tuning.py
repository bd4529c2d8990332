"""Tuning leaves no trace, happens once, and never lets a wrong candidate win."""

import dataclasses
import gc
import logging
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import autolayout
from autolayout.engine.statistics import Ledger, ledger
from autolayout.layers.steps.builder import Step
from autolayout.program.operations import Copy
from autolayout.targets import calls
from autolayout.targets.lookup import HOST
from tests.contraction.like_torch import (
    assert_like_torch,
    every_strategy,
    run_script,
    shares_memory,
)
from tests.contraction.random_calls import assert_right
from tests.marks import needs_compiler

pytestmark = pytest.mark.usefixtures("quick")

CHAIN = "ij,jk,kl->il"


def chain(size=12, **options):
    return [torch.randn(size, size, **options) for _ in range(3)]


@every_strategy
def test_the_call_that_tunes_has_the_bits_and_the_effects_of_later_ones(strategy):
    tensors = chain(40)
    before, state = [tensor.clone() for tensor in tensors], torch.get_rng_state()
    first, second = [assert_like_torch(CHAIN, tensors, strategies=[strategy]) for _ in range(2)]
    assert torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(map(torch.equal, tensors, before))
    assert autolayout.explain(CHAIN, *tensors, strategies=[strategy]).winner == strategy


def test_tuning_on_noise_leaves_the_generator_and_the_operands_alone():
    zeros, state = torch.zeros(9, 9), torch.get_rng_state()
    assert not autolayout.einsum("ij,jk", zeros, zeros).any()
    assert not zeros.any()
    assert torch.equal(torch.get_rng_state(), state)


@every_strategy
@pytest.mark.parametrize("equation", [CHAIN, "ij,jk,ki->", "ij,ij,ij->ij"])
def test_results_never_share_memory(equation, strategy):
    calls = [chain() for _ in range(3)]
    with autolayout.configure(mode="frozen"):
        results = [autolayout.einsum(equation, *x, strategies=[strategy]) for x in calls]
    assert not any(shares_memory(results[i - 1], results[i]) for i in range(3))
    for result, tensors in zip(results, calls, strict=True):
        assert_right(result, equation, tensors)
        assert result.untyped_storage().nbytes() == result.nbytes


@every_strategy
@pytest.mark.parametrize("requires_grad", [False, True])
def test_nothing_is_kept_alive(requires_grad, strategy):
    gc.disable()  # Memory that waits for a collection is as good as lost.
    try:
        tensors = chain(requires_grad=requires_grad)
        result = autolayout.einsum(CHAIN, *tensors, strategies=[strategy])
        if requires_grad:
            result.sum().backward()
        references = [weakref.ref(x.untyped_storage()) for x in (*tensors, result)]
        del tensors, result
        assert [reference() is None for reference in references] == [True] * 4
    finally:
        gc.enable()


@every_strategy
def test_a_plan_made_in_inference_mode_serves_outside(strategy):
    with torch.inference_mode():
        tensors = chain()
        assert assert_like_torch(CHAIN, tensors, strategies=[strategy]).is_inference()
    with autolayout.configure(mode="strict"):
        assert not assert_like_torch(CHAIN, tensors, strategies=[strategy]).is_inference()
        assert not assert_like_torch(CHAIN, chain(), strategies=[strategy]).is_inference()


def test_threads():
    def work(size):
        for _ in range(30):
            tensors = chain(size)
            assert_right(autolayout.einsum(CHAIN, *tensors, strategies="lowered"), CHAIN, tensors)
        return size

    autolayout.configure(effort="quick")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [20, 20, 24, 40])) == [20, 20, 24, 40]


def test_explain_and_stats():
    tensors, before = chain(), autolayout.stats()
    first = autolayout.explain(CHAIN, *tensors)
    assert first.source == "tuned"
    assert {"native", "lowered"} <= {row["strategy"] for row in first.rows()}
    assert [row["strategy"] for row in first.rows() if row["status"] == "won"] == [first.winner]
    assert CHAIN in repr(first)
    renamed = autolayout.explain("ab, bc, cd", *chain(13))
    assert (renamed.source, renamed.winner) == ("cache", first.winner)
    assert autolayout.stats().tuned == before.tuned + 1
    assert "view" in autolayout.explain("ij->ji", tensors[0]).reason


def test_misses(monkeypatch):
    for name, empty in vars(Ledger()).items():
        monkeypatch.setattr(ledger, name, empty)
    autolayout.einsum(CHAIN, *chain())
    with autolayout.configure(mode="frozen"):
        assert autolayout.explain(CHAIN, *chain(dtype=torch.float64)).source == "untuned"
    (miss,) = autolayout.stats().misses
    assert miss.differences["operand0.dtype"] == ("float64", "float32")
    with autolayout.configure(mode="strict"), pytest.raises(autolayout.PlanMissError, match="64"):
        autolayout.einsum(CHAIN, *chain(dtype=torch.float64))


@pytest.mark.parametrize("preallocated", [False, True])
def test_a_growing_cache_of_keys_is_tuned_once_per_bucket(preallocated):
    query, keys = torch.randn(1, 2, 1, 8), torch.randn(1, 2, 2000, 8)
    before = autolayout.stats().tuned
    for length in range(1, 2001):
        seen = keys[:, :, :length] if preallocated else keys[:, :, :length].contiguous()
        result = autolayout.einsum("bhqd,bhkd->bhqk", query, seen)
        if length % 61 == 1:
            assert_right(result, "bhqd,bhkd->bhqk", [query, seen])
    assert 1 < autolayout.stats().tuned - before <= 13


class Spoil(Copy):
    """Changes the output of a step in place."""


def spoil_lowerings(spoil, monkeypatch):
    def bind(operation, program):
        read = calls.getter(operation.windows[1], program)
        return lambda slots: spoil(read(slots))

    monkeypatch.setitem(calls._BINDERS, Spoil, bind)
    for name, lowering in HOST.lowerings[Step].items():

        def emit(builder, step, variant, right=lowering.emit):
            view = right(builder, step, variant)
            (window,) = builder.windows(sorted(view.strides), [view])
            builder.emit(Spoil((window, window)))
            return view

        monkeypatch.setitem(HOST.lowerings[Step], name, dataclasses.replace(lowering, emit=emit))


@pytest.mark.parametrize(
    "fill",
    [torch.randn, torch.zeros, torch.ones, lambda *shape: torch.full(shape, torch.nan)],
    ids=["noise", "zeros", "ones", "nan"],
)
@pytest.mark.parametrize(
    "spoil", [lambda x: x.mul_(1.01), lambda x: x.copy_(x.flip(0))], ids=["scaled", "flipped"]
)
def test_a_wrong_lowering_is_rejected(spoil, fill, monkeypatch):
    spoil_lowerings(spoil, monkeypatch)
    report = autolayout.explain("ij,jk->ik", fill(20, 30), fill(30, 40), strategies=["lowered"])
    assert any("values differ" in row["reason"] for row in report.rows())
    assert report.winner == "native"
    assert_like_torch("ij,jk->ik", [torch.randn(20, 30), torch.randn(30, 40)], strategies="lowered")


def test_a_wrong_lowering_is_not_used_where_the_plain_call_does_not_fit(monkeypatch):
    spoil_lowerings(lambda x: x.mul_(1.01), monkeypatch)
    for size in (100, 128):
        assert_like_torch(CHAIN, chain(size), memory_limit=40_000)
    assert autolayout.explain(CHAIN, *chain(100), memory_limit=40_000).winner == "chunked"


def test_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    tensors = [torch.randn(50, 3, 3), torch.randn(50, 3)]
    report = autolayout.explain("bij,bj->bi", *tensors, strategies=["compiled"])
    assert report.winner != "compiled"
    assert any("no C++ compiler" in row["reason"] for row in report.rows())
    assert_like_torch("bij,bj->bi", tensors, strategies=["compiled"])


def test_another_process_gets_the_same_bits():
    tensors = [torch.arange(1600.0).view(40, 40).div(7).fmod(1)] * 3
    result = autolayout.einsum(CHAIN, *tensors)
    source = f"""
        torch.set_num_threads({torch.get_num_threads()})
        tensors = [torch.arange(1600.0).view(40, 40).div(7).fmod(1)] * 3
        print(autolayout.einsum({CHAIN!r}, *tensors).tolist())
    """
    assert run_script(source, AUTOLAYOUT_MODE="strict").strip() == str(result.tolist())


def test_copies_are_logged(caplog):
    x = torch.randn(6, 6, dtype=torch.complex64)
    with autolayout.configure(mode="frozen"), caplog.at_level(logging.DEBUG, "autolayout"):
        autolayout.einsum("ij,jk->ik", x.conj(), x, strategies=["lowered"])
    assert ("autolayout", logging.DEBUG, "ij,jk->ik: copy of 288 bytes") in caplog.record_tuples


def test_the_profiler_sees_named_ranges():
    x = torch.randn(6, 6, dtype=torch.complex64)
    with torch.profiler.profile() as profile:
        autolayout.einsum("ij,jk->ik", x.conj(), x, strategies=["lowered"])
    names = {event.key for event in profile.key_averages()}
    assert {"autolayout::tune", "autolayout::einsum", "autolayout::copy"} <= names


@needs_compiler
def test_expanded_sums_are_neither_multiplied_out_by_a_kernel_nor_by_the_check():
    """As 10^12 products, this would not end."""
    a, b, size = torch.rand(10**6, 1), torch.rand(1, 10**6), (10**6, 10**6)
    result = autolayout.einsum("ij,ij->", a.expand(size), b.expand(size), strategies="compiled")
    torch.testing.assert_close(result, a.sum() * b.sum(), rtol=1e-3, atol=0)


@needs_compiler
@pytest.mark.skipif(sys.platform != "linux", reason="needs signals and a shell")
def test_a_process_that_is_killed_while_it_compiles_leaves_no_folder(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    (killer := tmp_path / "cxx").write_text('#!/bin/sh\nls "$TMPDIR" >"$0.saw"; kill -9 $PPID\n')
    killer.chmod(0o755)
    call = "autolayout.einsum('bi,bi->b', *torch.ones(2, 9, 9), strategies='compiled')"
    with pytest.raises(AssertionError):
        run_script(call, CXX=str(killer), TMPDIR=str(scratch))
    assert "autolayout-" in (tmp_path / "cxx.saw").read_text()
    for _ in range(500):
        time.sleep(0.01 * bool(list(scratch.glob("autolayout-*"))))
    assert not list(scratch.glob("autolayout-*"))


def test_no_limit_keeps_the_shared_backward_sweep(frozen):
    operands = [torch.randn(8, 8, requires_grad=True) for _ in range(4)]

    def backward_specs(limit):
        autolayout.einsum("ab,bc,cd,de->ae", *operands, memory_limit=limit).sum().backward()
        misses = autolayout.stats().misses
        specs = [
            m.spec for m in misses if dict(m.spec.fields)["memory_limit"] == (limit or "default")
        ]
        return sorted(spec.target for spec in specs)

    assert backward_specs("none") == backward_specs(None)
    assert (
        max(target.count(",") for target in backward_specs("none") if target != "ab,bc,cd,de->ae")
        == 1
    )
