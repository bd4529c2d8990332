"""Tuning a graph, and what its stored plan is good for."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import autolayout
from autolayout.engine.tuning import race
from autolayout.errors import UnfitPlanError
from autolayout.graph.log import GraphLog
from autolayout.graph.recipe import KernelName, Recipe, kernels_of
from tests.graph.forcing import Net, batch_norm, forced, programs_run
from tests.marks import needs_compiler
from tests.operators.forcing import assert_same


def network():
    layers = [nn.Conv2d(16, 32, 3, padding=1), batch_norm(32), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(2), nn.Linear(144, 64), nn.Softmax(-1)).eval()


def test_explain_lists_the_layers():
    model, x = network().append(nn.Mish()).eval(), torch.randn(2, 16, 24, 24)
    fast = autolayout.dispatch(model, strategies=["graph"])
    report = autolayout.explain(fast, x)
    first, second, left = report.details["layers"]
    assert first.startswith("conv2d + batch_norm + relu, 32x16x3x3: ") and first.endswith("x")
    assert second.startswith("linear, 64x144: ") and left == "left to torch: mish"
    assert_same(fast(x), model(x), tolerance=5e-5)
    assert report.winner == "graph"


def test_explain_says_what_broke_a_capture():
    def branching(m, x):
        y = m.layer(x)
        return m.layer(y) if y.sum() > 0 else m.layer(-y)

    fast = autolayout.dispatch(Net(branching, layer=nn.Linear(8, 8)), strategies=["graph"])
    (where,) = autolayout.explain(fast, torch.randn(3, 8)).details["graph breaks"]
    assert "at branching:" in where


@pytest.mark.parametrize("faster", ["graph", "native"])
def test_torch_compile_races_the_graph_against_the_plain_one(faster, prefer):
    prefer(faster)
    model, x, log = network(), torch.randn(2, 16, 24, 24), GraphLog()
    compiled = torch.compile(model, backend="autolayout")
    with autolayout.configure(effort="quick"), programs_run() as ran:
        assert_same(compiled(x), model(x), tolerance=5e-5)
        ran.clear()
        assert_same(log.record(lambda: compiled(x)), model(x), tolerance=5e-5)
    (found,) = log.plans.values()
    timed = {trial.strategy: trial.status for trial in found.decision.trials if trial.seconds}
    assert timed == {"graph": "lost", "native": "lost", faster: "won"}
    assert len(ran) == (faster == "graph")


def test_torch_compile_keeps_strides_that_a_fake_kernel_gets_wrong(monkeypatch):
    monkeypatch.setattr(race.Race, "_better", lambda self, holder, other, margin: other or holder)
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Tanh()).eval()
    x = torch.randn(5, 3, 16).transpose(0, 1)
    found = torch.compile(model, backend="autolayout")(x)
    torch.testing.assert_close(found, model(x), check_stride=True)


class TokensAsImage(nn.Module):
    """At a batch of 1, torch's convolution gives other strides here than its fake kernel."""

    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(8, 16), nn.Conv2d(16, 16, 3)

    def forward(self, x):
        return self.conv(self.linear(x).permute(0, 2, 1).reshape(len(x), 16, 12, 12))


@pytest.mark.parametrize("batches", [(1, 2, 1), (2, 1, 4, 1)])
def test_a_graph_gets_the_plain_strides_where_a_fake_kernel_is_wrong(batches):
    model = TokensAsImage().eval()
    fast = autolayout.dispatch(model, strategies=["graph"])
    for batch in batches:
        x = torch.randn(batch, 144, 8)
        assert_same(fast(x), model(x), tolerance=5e-5)
        assert fast(x).stride() == model(x).stride()
        assert autolayout.explain(fast, x).winner == "graph"


def test_without_a_compiler_it_runs_libraries(tmp_path):
    model, x = network(), torch.randn(2, 16, 24, 24)
    with autolayout.configure(effort="quick", kernels=tmp_path / "none"):
        fast = autolayout.dispatch(model, strategies=["graph"])
        lines = autolayout.explain(fast, x).details["layers"]
        assert_same(fast(x), model(x), tolerance=5e-5)
    assert not any(name in line for line in lines for name in ("packed", "winograd"))


def test_a_limit_without_room_for_the_arena_leaves_the_graph_as_captured():
    model, x = network(), torch.randn(64, 16, 24, 24)
    with forced() as ran, autolayout.configure(memory_limit="1MiB"):
        assert_same(torch.compile(model, backend="autolayout")(x), model(x), tolerance=5e-5)
    assert not ran


SERVER = """
import json, sys, torch, autolayout
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 40)).eval()
fast = autolayout.dispatch(model, strategies=["graph"])
with torch.no_grad():
    for rows in map(int, sys.argv[1:]):
        x = torch.randn(rows, 64)
        torch.testing.assert_close(fast(x), model(x))
    layers = autolayout.explain(fast, x).details["layers"]
stats = autolayout.stats()
print(json.dumps([stats.tuned, stats.compiling_seconds, layers]))
"""


@needs_compiler
def test_a_bundle_and_built_kernels_serve_a_bucket_without_a_compiler(tmp_path, monkeypatch):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-W", "error::UserWarning", *arguments], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    tuned, _, layers = json.loads(run("-c", SERVER, "300"))
    run("-m", "autolayout", "cache", "export", bundle := str(tmp_path / "plans.json"))
    for name, value in {"PLANS": bundle, "CACHE_DIR": "new", "KERNELS": "built"}.items():
        monkeypatch.setenv(f"AUTOLAYOUT_{name}", str(tmp_path / value))
    run("-m", "autolayout", "cache", "build")
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("AUTOLAYOUT_MODE", "strict")
    assert tuned and json.loads(run("-c", SERVER, "300", "333")) == [0, 0, layers]


def test_no_stored_text_names_a_kernel():
    choice = Recipe(compiled=True, kernels=(KernelName("../../evil"),)).choice()
    with pytest.raises(UnfitPlanError, match="unknown kernel"):
        kernels_of(choice)
