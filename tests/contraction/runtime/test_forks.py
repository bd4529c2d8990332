"""A forked child works wherever it would with torch, whatever threads we have started."""

import sys

import pytest

from tests.contraction.like_torch import run_script
from tests.marks import needs_compiler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

IN_A_CHILD = """
import multiprocessing
torch.set_num_threads(2)

def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(30)
    code = child.exitcode
    child.kill()
    assert code == 0, "the child hangs" if code is None else "the child fails"

def parallel_work():
    assert torch.ones(1 << 20).abs().sum() == 1 << 20
"""


@needs_compiler
def test_kernels_and_torch_run_in_a_child_and_again_in_the_parent():
    run_script(
        IN_A_CHILD
        + """
a, b = torch.ones(30000, 3, 3), torch.ones(30000, 3)
def call(n=30000):
    assert (autolayout.einsum("bij,bj->bi", a[:n], b[:n], strategies="compiled") == 3).all()
call()
for work in (call, lambda: call(29999), parallel_work):
    in_a_child(work)
    call()
"""
    )


def test_torch_runs_in_a_child_after_dispatch_has_tuned():
    run_script(
        IN_A_CHILD
        + """
fast = autolayout.dispatch(lambda x: x[:4].sum(), strategies=["contiguous"])
fast(torch.empty(1024, 1024).T)
in_a_child(parallel_work)
"""
    )
