"""What each of two ranks does for test_ranks.py. It writes every scenario's outcome to a file."""

import datetime
import json
import random
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import autolayout
from autolayout.contraction import ranks
from autolayout.contraction.runtime import binding, chunks
from autolayout.targets import kept_memory
from tests.contraction.random_calls import assert_right, live_strides, random_call
from tests.contraction.splits import with_peak

MATMUL, OUTER = "ij,jk->ik", "ij,ik,il->jkl"
LIMIT = 600_000
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def einsum(*arguments, **options):
    return autolayout.einsum(*arguments, group=dist.group.WORLD, **options)


def gathered(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def matrices(grad=False):
    return [torch.randn(shape, requires_grad=grad) for shape in ((40, 30), (30, 20))]


def tall():
    return [torch.randn(1500, 30) for _ in range(3)]


@scenario
def results_are_whole_and_equal_on_every_rank(rank, folder):
    rng = random.Random(0)
    floats = (torch.float32, torch.float16, torch.bfloat16, torch.complex64)
    for dtype in (*floats, torch.int64):
        for _ in range(8):
            equation, tensors = random_call(rng, dtype, max_volume=3000)
            result, expected = einsum(equation, *tensors), torch.einsum(equation, *tensors)
            assert result.dtype == expected.dtype
            assert_right(result, equation, tensors)
            assert torch.equal(*gathered(result.resolve_conj().clone())), equation
    for dtype in (torch.bool, torch.uint8, torch.int8, torch.int16):
        a, b = torch.randint(2, (2, 9)).to(dtype)
        assert torch.equal(einsum("i,j->ji", a, b), torch.einsum("i,j->ji", a, b))


@scenario
def one_rank_tunes_and_each_computes_half(rank, folder):
    tensors, tuned = tall(), autolayout.stats().tuned
    with autolayout.configure(mode="tune"):
        report = autolayout.explain(OUTER, *tensors, group=dist.group.WORLD)
        with mock.patch.object(
            chunks.Chunked, "_run", autospec=True, side_effect=chunks.Chunked._run
        ) as run:
            result = einsum(OUTER, *tensors)
    assert_right(result, OUTER, tensors)
    assert live_strides(result) == live_strides(torch.einsum(OUTER, *tensors))
    assert gathered(autolayout.stats().tuned - tuned) == [1, 0]
    ours, theirs = gathered((report.details["split"], report.details["steps"]))
    assert ours == theirs
    count = report.details["chunks"]
    assert gathered(run.call_args.args[1]) == [range(count // 2), range(count // 2, count)]


@scenario
def gradients_of_two_orders_are_whole(rank, folder):
    tensors = [torch.randn(9, 9, dtype=torch.float64, requires_grad=True) for _ in range(3)]

    def gradients(contract):
        loss = contract("ij,jk,kl->il", *tensors).square().sum()
        first = torch.autograd.grad(loss, tensors, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), tensors)

    torch.testing.assert_close(gradients(einsum), gradients(torch.einsum))


@scenario
def half_precision_parts_add_up_in_float32(rank, folder):
    x = torch.tensor([256, 1, -256, 1]).bfloat16()  # The first rank's 257 is no bfloat16.
    with mock.patch.object(ranks, "shared_among", lambda call, *_: dict.fromkeys(call.sizes, 1)):
        assert einsum("i,i->", x, torch.ones_like(x)).item() == 2


@scenario
def the_smallest_limit_holds_on_every_rank(rank, folder):
    tensors = tall()
    limit = LIMIT if rank else "none"
    held, all_reduce = [], dist.all_reduce

    def adding(sent, *rest):
        """Gloo's thread takes as much again as is sent, which the profiler sees only at times."""
        held.append(sum(arena.nbytes for arena in kept_memory._kept) + 2 * sent.nbytes)
        all_reduce(sent, *rest)

    with mock.patch.object(dist, "all_reduce", adding):
        result, peak = with_peak(lambda: einsum(OUTER, *tensors, memory_limit=limit))
    assert peak <= LIMIT + result.nbytes and max(held) <= LIMIT
    assert_right(result, OUTER, tensors)


@scenario
def ranks_that_would_cut_differently_cut_alike(rank, folder):
    tensors, fitted = tall(), binding.Binder.fitted

    def tighter(self, recipe, allowed, *rest):
        return fitted(self, recipe, allowed // (5 if rank else 1) if allowed else None, *rest)

    with mock.patch.object(binding.Binder, "fitted", tighter):
        assert_right(einsum(OUTER, *tensors, memory_limit=LIMIT), OUTER, tensors)


@scenario
def files_go_in_and_come_out(rank, folder):
    a, b = torch.randn(2000, 100), torch.randn(100, 70)
    if rank == 0:
        np.save(folder / "a.npy", a.numpy())
    dist.barrier()
    mapped = np.load(folder / "a.npy", mmap_mode="r")
    out = np.lib.format.open_memmap(folder / f"out{rank}.npy", "w+", np.float32, (2000, 70))
    out[:] = 7
    einsum(MATMUL, mapped, b, out=out, memory_limit=LIMIT)
    assert_right(torch.from_numpy(np.load(folder / f"out{rank}.npy")), MATMUL, [a, b])
    dist.barrier()
    with pytest.raises(RuntimeError, match="a file of its own"):
        einsum(MATMUL, mapped, b, out=np.load(folder / "out0.npy", mmap_mode="r+"))


@scenario
def every_disagreement_is_an_error_on_both(rank, folder):
    a, b = matrices()
    for arguments, options in [
        (("ij,jk->ki", a, b), {}),
        ((MATMUL, a[:7], b), {}),
        ((MATMUL, a.double(), b.double()), {}),
        ((MATMUL, a.T.contiguous().T, b), {}),
        ((MATMUL, a.clone().requires_grad_(), b), {}),
        ((MATMUL, a + 1, b), {}),
        (("ij->ji", a), {}),
        ((MATMUL, a, b), {"layout": "any"}),
        ((MATMUL, a, b), {"strategies": ["native"]}),
        ((MATMUL, a, b), {"out": torch.empty(40, 20)}),
    ]:
        with pytest.raises(RuntimeError, match="disagree"):
            einsum(*arguments, **options) if rank else einsum(MATMUL, a, b)
    assert_right(einsum(MATMUL, a * (1 + 1e-7 * rank), b), MATMUL, [a, b])


@scenario
def a_bad_argument_on_one_rank_is_an_error_on_both(rank, folder):
    a, b = matrices()
    for failing in (0, 1):
        for options in ({"layout": "round"}, {"memory_limit": 0.5}, {"out": 3}, {"device": "gpu"}):
            with pytest.raises((RuntimeError, ValueError, TypeError)):
                einsum(MATMUL, a, b, **options if rank == failing else {})
        with pytest.raises(RuntimeError, match="needs"):
            einsum(OUTER, *tall(), memory_limit=16 if rank == failing else None)
        with pytest.raises((RuntimeError, AttributeError, TypeError)):
            einsum(MATMUL, a, None if rank == failing else b)


@scenario
def a_failure_on_one_rank_is_an_error_on_both(rank, folder):
    a, b = matrices(grad=True)
    places = [
        "prepare.make_binder",
        "runtime.binding.Binder.chunked",
        "runtime.chunks.Chunked._run",
    ]
    for failing in (0, 1):
        for place in places:
            result = einsum(MATMUL, a, b)
            broken = mock.patch(f"autolayout.contraction.{place}", side_effect=OSError("broken"))
            for call in (lambda: einsum(MATMUL, a, b), result.sum().backward):
                if rank == failing:
                    with broken, pytest.raises(OSError, match="broken"):
                        call()
                else:
                    with pytest.raises(RuntimeError, match=f"rank {failing}.*broken"):
                        call()


@scenario
def a_missing_plan_is_an_error_on_both(rank, folder):
    with autolayout.configure(mode="strict"), pytest.raises(RuntimeError, match="no plan"):
        einsum(MATMUL, *matrices())


@scenario
def running_out_of_memory_on_one_rank_shrinks_the_chunks_of_both(rank, folder):
    tensors, run, counts = tall(), chunks.Chunked._run, []

    def scarce(self, *arguments):
        counts.append(self.count)
        if rank and len(counts) == 1:
            raise torch.OutOfMemoryError
        run(self, *arguments)

    with mock.patch.object(chunks.Chunked, "_run", scarce):
        assert_right(einsum(OUTER, *tensors), OUTER, tensors)
    assert gathered(counts) == [counts, counts]
    assert counts[0] < counts[1]


@scenario
def trouble_in_backward_is_an_error_on_both(rank, folder):
    a, b = matrices(grad=True)
    with pytest.raises(RuntimeError, match="disagree on the values"):
        einsum(MATMUL, a, b).backward(torch.full((40, 20), 1.0 + rank))
    result = einsum(MATMUL, a, b)
    with pytest.raises(RuntimeError, match="different einsum calls"):
        result.sum().backward() if rank else einsum(MATMUL, a, b)
    result = einsum(MATMUL, a, b)
    if rank:
        a.detach().mul_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


@scenario
def the_incoming_gradient_may_lie_differently(rank, folder):
    a, b = matrices(grad=True)
    seed = torch.randn(40, 20)
    einsum(MATMUL, a, b).backward(seed.T.contiguous().T if rank else seed)
    assert_right(a.grad, "ik,jk->ij", [seed, b])
    assert_right(b.grad, "ij,ik->jk", [a, seed])


def main(rank, folder):
    dist.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=60),
    )
    autolayout.configure(effort="quick", mode="frozen")
    outcomes = {}
    for name, function in SCENARIOS.items():
        torch.manual_seed(0)
        try:
            function(rank, folder)
            # A collective that one rank skipped would be paired with this one.
            assert gathered(name) == [name, name]
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            break  # The ranks are out of step.
    (folder / f"outcomes{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
