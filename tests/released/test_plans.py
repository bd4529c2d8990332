"""The store, the bundle and the saved modules of the release still serve live calls."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import autolayout

HERE = Path(__file__).parent
WINNERS = json.loads((HERE / "winners.json").read_text())
PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::mul")


def has_kernels(name):
    return WINNERS[name]["winner"] == "compiled" or name == "einsum: chunked kernels"


def obstacle(name):
    if name.startswith("dispatch") and sys.version_info[:2] != (3, 11):
        return "its key holds the bytecode of Python 3.11"
    if has_kernels(name) and shutil.which("g++") is None:
        return "needs a C++ compiler"
    return None


@pytest.fixture(scope="module")
def seen(serve):
    return serve(HERE / "serve.py", [name for name in WINNERS if not obstacle(name)])


def einsum_that_ran(name, ran):
    """The strategy, told from the profiler's events and not from the library's own report."""
    if "aten::einsum" in ran:
        return "native"
    products = sum(ran.get(operator, 0) for operator in PRODUCTS)
    if has_kernels(name):
        # Kernels are no operators, and the profiler does not see how often they run.
        return WINNERS[name]["winner"] if products == 0 else "lowered"
    return "chunked" if products > 2 else "lowered"


def dispatch_that_ran(name, ran):
    if "compiled graph" in ran:
        return "compiled"
    if "aten::addcmul" in ran:
        return "fused"
    return "copies" if any(event.startswith("autolayout::copy") for event in ran) else "native"


@pytest.mark.parametrize("name", WINNERS)
@pytest.mark.parametrize("source", ["store", "bundle"])
def test_a_released_plan_serves_its_call(seen, source, name):
    if reason := obstacle(name):
        pytest.skip(reason)
    call, winner = seen[source][name], WINNERS[name]["winner"]
    assert "error" not in call, call["error"]
    assert (call["source"], call["winner"]) == ("cache", winner)
    assert call["plans"] == WINNERS[name]["plans"]
    if name.startswith("einsum"):
        assert einsum_that_ran(name, call["ran"]) == winner
    else:
        copies = winner in ("contiguous", "channels_last", "reordered")
        assert dispatch_that_ran(name, call["ran"]) == ("copies" if copies else winner)


def test_the_machine_is_still_of_the_same_kind(seen):
    """`strict` also takes the plans of a close machine, which `tune` would tune again."""
    assert seen["fit"] == sum(call["plans"] for call in WINNERS.values())


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("default.pt", ["layout=same"]),
        ("options.pt", ["layout=contiguous", "strategies=channels_last", f"memory_limit={2**30}"]),
    ],
)
def test_a_saved_module_loads_with_its_options(file, fields):
    module = torch.load(HERE / file, weights_only=False)
    x = torch.randn(2, 4, 6, 5)
    with autolayout.configure(mode="frozen"):
        torch.testing.assert_close(module(x), module[0](x).relu())
        spec = str(autolayout.explain(module, x).spec)
    assert [field for field in fields if field not in spec] == []
