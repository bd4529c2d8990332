"""Chunks give the same result, and keep the limit."""

import random

import pytest
import torch

import autolayout
from autolayout import MemoryLimitError
from autolayout.contraction.runtime import chunks
from tests.contraction.random_calls import assert_right, live_strides, random_call
from tests.contraction.splits import in_chunks, in_random_chunks, with_peak

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.int64]
OUTER = "ij,ik,il->jkl"
HUNGRY = {
    OUTER: [(1500, 30)] * 3,
    "ab,ac,ad,bc,bd,cd->a": [(70, 70)] * 6,
    "bik,bkj,bij->b": [(12, 200, 10), (12, 10, 200), (12, 200, 200)],
    "abcd,dbe->eca": [(30, 40, 30, 20), (20, 40, 9)],
}
LIMIT = 600_000


@pytest.fixture(autouse=True)
def quick(cache_dir):
    autolayout.configure(effort="quick")


def operands(equation, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in HUNGRY[equation]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_split_gives_the_result(dtype):
    rng = random.Random(0)
    for _ in range(60):
        equation, tensors = random_call(rng, dtype, max_volume=5000)
        result, expected = (
            in_random_chunks(rng, equation, tensors),
            torch.einsum(equation, *tensors),
        )
        assert result.dtype == expected.dtype
        assert_right(result, equation, tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_adds_up_in_float32(dtype):
    """In half precision, a sum stops growing once its terms are below its last digit."""
    tensors = [torch.ones(2560, dtype=dtype)] * 2
    assert in_chunks("i,i->", tensors, {"i": 1}).item() == 2560


@pytest.mark.parametrize("mode", ["tune", "frozen", "off"])
@pytest.mark.parametrize("equation", HUNGRY)
def test_the_limit_holds_in_the_first_call_and_later(equation, mode):
    tensors = operands(equation)
    autolayout.configure(mode=mode, memory_limit=LIMIT)
    first, first_peak = with_peak(lambda: autolayout.einsum(equation, *tensors))
    later, later_peak = with_peak(lambda: autolayout.einsum(equation, *tensors))
    assert max(first_peak, later_peak) <= LIMIT + first.nbytes
    assert torch.equal(first, later)
    assert live_strides(first) == live_strides(torch.einsum(equation, *tensors))
    assert_right(first, equation, tensors)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_limit_holds_for_random_calls(dtype):
    rng, limit = random.Random(2), 100_000
    autolayout.configure(mode="frozen", memory_limit=limit)
    for _ in range(12):
        equation, tensors = random_call(rng, dtype, rng.choice((2, 3)), (9, 17, 40, 70), 4, 10**6)
        result, peak = with_peak(lambda e=equation, t=tensors: autolayout.einsum(e, *t))
        assert peak <= limit + result.nbytes, equation
        assert_right(result, equation, tensors)


@pytest.mark.parametrize("mode", ["tune", "frozen", "off"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_limit_holds_where_torch_would_sum_a_float32_copy(dtype, mode):
    x = torch.randn(100, 10, 500).to(dtype)
    autolayout.configure(mode=mode, memory_limit=LIMIT)
    result, peak = with_peak(lambda: autolayout.einsum("abc->b", x))
    assert peak <= LIMIT + result.nbytes
    assert_right(result, "abc->b", [x])


@pytest.mark.parametrize("equation", HUNGRY)
def test_the_limit_holds_in_backward(equation):
    tensors = [x.requires_grad_() for x in operands(equation, torch.float64)]
    autolayout.configure(mode="frozen")
    result = autolayout.einsum(equation, *tensors, memory_limit=LIMIT)
    seed = torch.randn_like(result)
    gradients, peak = with_peak(lambda: torch.autograd.grad(result, tensors, seed))
    assert peak <= LIMIT + sum(x.nbytes for x in gradients)
    expected = torch.autograd.grad(torch.einsum(equation, *tensors), tensors, seed)
    torch.testing.assert_close(gradients, expected)


def test_a_plan_keeps_the_limit_at_the_larger_sizes_of_its_bucket():
    autolayout.configure(memory_limit=LIMIT)
    autolayout.einsum(OUTER, *[torch.randn(300, 18) for _ in range(3)])
    tensors = [torch.randn(500, 31) for _ in range(3)]
    tuned = autolayout.stats().tuned
    result, peak = with_peak(lambda: autolayout.einsum(OUTER, *tensors))
    assert autolayout.stats().tuned == tuned
    assert peak <= LIMIT + result.nbytes
    assert_right(result, OUTER, tensors)


def test_tuning_a_large_outer_product_stays_under_64_mb():
    a, b, c = (torch.randn(20000, 100) for _ in range(3))
    result, peak = with_peak(lambda: autolayout.einsum(OUTER, a, b, c, memory_limit="64 MB"))
    assert peak <= 64_000_000 + result.nbytes
    assert_right(result[::33], OUTER, [a[:, ::33], b, c])


def test_running_out_of_memory_leads_to_smaller_chunks_for_that_call(monkeypatch):
    run, tried = chunks.Chunked._run, []

    def scarce(self, *arguments):
        tried.append(self.peak_bytes)
        if self.peak_bytes > LIMIT // 2:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        run(self, *arguments)

    monkeypatch.setattr(chunks.Chunked, "_run", scarce)
    autolayout.configure(mode="frozen", memory_limit=LIMIT * 2)
    tensors = operands(OUTER)
    assert_right(autolayout.einsum(OUTER, *tensors), OUTER, tensors)
    assert tried[0] > LIMIT // 2 >= tried[-1]
    largest, tried[:] = tried[0], []

    def ample(self, *arguments):
        tried.append(self.peak_bytes)
        run(self, *arguments)

    monkeypatch.setattr(chunks.Chunked, "_run", ample)
    autolayout.einsum(OUTER, *tensors)
    assert tried == [largest]


@pytest.mark.parametrize("mode", ["tune", "frozen", "off"])
def test_an_impossible_limit_is_refused_before_any_chunk_runs(mode, monkeypatch):
    monkeypatch.delattr(chunks.Chunked, "_run")
    autolayout.configure(mode=mode)
    with pytest.raises(MemoryLimitError, match=r"needs \d+ bytes .* limit is 16 bytes"):
        autolayout.einsum(OUTER, *operands(OUTER), memory_limit=16)


@pytest.mark.parametrize("limit", [None, "1GiB"])
def test_a_result_that_cannot_fit_is_refused(limit):
    x = torch.ones(1 << 21)
    with pytest.raises(MemoryLimitError, match=f"needs {4 << 42} bytes"):
        autolayout.einsum("i,j->ij", x, x, memory_limit=limit)


@pytest.mark.parametrize("limit", ["8GiB", "90%"])
def test_a_huge_product_is_planned_for_a_gpu_on_meta_tensors(limit):
    x = torch.empty(65536, 65536, device="meta")
    report = autolayout.explain("ij,jk->ik", x, x, device="cuda", memory_limit=limit)
    if limit == "8GiB":
        assert report.winner == "chunked"
        assert 1 << 30 < report.details["predicted_peak_bytes"] <= 8 << 30
        assert report.details["chunks"] <= 512
    assert report.details["device"] == "cuda"


def test_explain_shows_the_split_and_both_peaks():
    autolayout.configure(mode="frozen")
    report = autolayout.explain(OUTER, *operands(OUTER), memory_limit=LIMIT)
    details = report.details
    assert report.winner == "chunked"
    assert details["split"].keys() <= set("ijkl")
    assert details["chunks"] > 1
    assert details["placement"][0] == "operand 0 on cpu"
    assert details["measured_peak_bytes"] == pytest.approx(details["predicted_peak_bytes"], rel=0.1)
    assert details["moved_bytes"] == 0
