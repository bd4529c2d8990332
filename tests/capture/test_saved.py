"""A later process loads a graph from the kernel folder, unless what it has read has changed."""

import json
import os
import subprocess
import sys

import pytest
import torch

import autolayout
from tests.capture.running import Whole

SERVER = """
import json, sys, warnings, torch, autolayout, model
torch.manual_seed(0)
net = model.Net(json.load(open("config.json"))).eval()
fast = autolayout.dispatch(net, strategies=["graph"])
with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
    for rows in (3, 3, 5, 7, 6, 40):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(fast(x), net(x))
    winner = autolayout.explain(fast, x).winner
print(json.dumps([winner, "torch._dynamo" in sys.modules, [str(x.message) for x in caught]]))
"""
FILES = {
    "server.py": SERVER,
    "config.json": '{"scale": 2.0, "token": "a-secret-token"}',
    "library/__init__.py": '__version__ = "1.0"\ndef squash(x): return x.tanh()\n',
    "model.py": """
import library
from torch import nn
class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.first, self.last = config, nn.Linear(8, 16), nn.Linear(16, 4)
    def forward(self, x):
        scale = self.config["scale"] if self.config["token"] else 1
        return self.last(library.squash(self.first(x))) * scale + 1
""",
}


@pytest.fixture
def serve(tmp_path, quiet_children):
    """Runs the server. Returns whether it has imported Dynamo, and its warnings."""
    (tmp_path / "library").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def run(**variables):
        command = [sys.executable, "-B", "server.py"]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        winner, has_captured, caught = json.loads(done.stdout)
        assert winner == "graph"
        return has_captured, caught

    return run


def test_a_later_process_captures_only_after_a_change(serve, tmp_path):
    def edit(name, old, new):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))

    assert serve()[0]
    edit("model.py", "import library", "# A comment moves each line.\nimport library")
    assert not serve(AUTOLAYOUT_MODE="strict")[0]
    saved = list((tmp_path / "kernels").glob("*.pickle"))
    assert saved and not any(b"a-secret" in path.read_bytes() for path in saved)
    for change in [
        ("model.py", "+ 1", "+ 2"),
        ("library/__init__.py", "tanh", "sigmoid"),
        ("library/__init__.py", "1.0", "1.1"),
        ("config.json", "2.0", "3.0"),
    ]:
        edit(*change)
        assert serve()[0], change
    assert not serve()[0]


def double(x):
    return x * 2


def test_a_damaged_graph_is_captured_again(tmp_path):
    x = torch.ones(3)
    Whole(double)(x)
    (path,) = (tmp_path / "kernels").glob("*.pickle")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.warns(autolayout.AutolayoutWarning, match="damaged graph"):
        assert torch.equal((second := Whole(double))(x), x * 2) and second.has_traced
    assert torch.equal((third := Whole(double))(x), x * 2) and not third.has_traced


def test_a_graph_that_others_could_have_written_is_not_loaded(tmp_path):
    Whole(double)(x := torch.ones(3))
    next((tmp_path / "kernels").glob("*.pickle")).chmod(0o666)
    with pytest.warns(autolayout.AutolayoutWarning, match="others can write"):
        (second := Whole(double))(x)
    assert second.has_traced


def test_frozen_saves_nothing(tmp_path):
    with autolayout.configure(mode="frozen"):
        Whole(double)(torch.ones(3))
    assert not list(tmp_path.glob("kernels/*.pickle"))


@pytest.mark.parametrize("other", [torch.ones(3).double(), torch.ones(3, 2).T, torch.ones(6)[::2]])
def test_another_tensor_needs_another_capture(other):
    Whole(double)(torch.ones(3))
    assert torch.equal((second := Whole(double))(other), other * 2) and second.has_traced
