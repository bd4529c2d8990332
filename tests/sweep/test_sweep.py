"""A seeded slice of `make sweep`, in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import torch

import autolayout
from autolayout.functions.runtime import guard
from autolayout.functions.strategies import inductor
from tests.sweep.checking import Tally, check
from tests.sweep.layouts import Call

ONCE_WRONG = ["fft.ifft", "slice_scatter", "sin", "kron", "chalf", "empty_like", "nn.LazyConv2d"]


def test_a_slice_matches_the_plain_call(tmp_path):
    file = tmp_path / "results.jsonl"
    file.write_text(json.dumps({"name": "cos", "calls": 7}) + "\n")
    command = [sys.executable, "-m", "tests.sweep", "cos", "addmm", *ONCE_WRONG, "--slice", "12"]
    run = subprocess.run(
        [*command, "--results", file], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    tallies = {row["name"]: row for row in map(json.loads, file.read_text().splitlines())}
    assert tallies.pop("cos") == {"name": "cos", "calls": 7}  # It was not run again.
    winners = {winner for tally in tallies.values() for winner in tally["winners"]}
    assert winners >= {"contiguous", "channels_last", "reordered", "compiled", "packed"}


def test_the_sweep_notices_a_fault(monkeypatch):
    monkeypatch.setattr(guard, "restore_strides", lambda result, *_: result)
    monkeypatch.setattr(inductor, "backend", lambda graph, inputs: graph)
    tally = Tally("exp")
    with autolayout.configure(effort="quick"):
        check(torch.exp, Call((torch.randn(4, 5),), {}), tally)
    assert tally.differences and all(text.startswith("strides") for text in tally.differences)
