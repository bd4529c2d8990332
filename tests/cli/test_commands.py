"""`--help`, `explain` and `run`."""

import json

import pytest

from tests.engine.store.samples import python, store

SCRIPT = """
import sys, torch, autolayout
from helper import double

@autolayout.dispatch
def f(x):
    return double(x).sum(0)

if __name__ == "__main__":
    x = torch.rand(256, 256).T
    torch.testing.assert_close(f(x), (2 * x).sum(0))
    torch.einsum("ij,jk->ik", x, x)
    print(sys.argv[1:], autolayout.stats().tuned, autolayout.stats().loaded)
"""

HELP = """
import sys
from autolayout.cli import main
for command in ([], ["tune"], ["run"], ["explain"], ["cache"], ["cache", "import"]):
    main([*command, "--help"], standalone_mode=False)
main(["cache", "list"], standalone_mode=False)
assert "torch" not in sys.modules
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setenv("AUTOLAYOUT_EFFORT", "quick")


def test_help_and_listing_do_not_load_torch():
    result = python("-c", HELP)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Usage:") == 6


def test_explain_tunes_and_prints_the_candidates(cli, cli_json):
    arguments = ("explain", "bij,bjk->bik", "8x64x32", "8,32,16", "--dtype", "fp64")
    report = cli_json(*arguments)
    assert report["source"] == "tuned"
    assert "float64" in report["spec"].values()
    text = cli(*arguments).stdout
    assert all(row["candidate"] in text for row in report["candidates"])


def test_plan_only_allocates_and_stores_nothing(cli_json):
    shapes = ("200000x200000", "200000x200000", "200000")
    report = cli_json("explain", "ij,jk,k->i", *shapes, "--plan-only", "--memory-limit", "1GiB")
    assert report["source"] == "untuned"
    assert store().entries() == []


def test_plan_only_needs_no_gpu(cli_json):
    options = ("--plan-only", "--device", "cuda", "--memory-limit", "8GiB")
    report = cli_json("explain", "ij,jk->ik", "65536x65536", "65536x65536", *options)
    assert report["winner"] == "chunked"
    assert report["details"]["predicted_peak_bytes"] <= 8 << 30


@pytest.mark.parametrize(
    "arguments, code, message",
    [
        (["ij,jk", "4x8"], 2, "the equation has 2 operands"),
        (["ij", "4xeight"], 2, "eight"),
        (["ij", "4x8", "--dtype", "real"], 2, "valid: float32"),
        (["ij", "4x8", "--memory-limit", "0.5"], 2, '"50%"'),
        (["ij", "4x8", "--device", "nosuch"], 2, 'no device "nosuch"'),
        (["ij", "4x8", "--strides", "1"], 2, "1 given for 2 dimensions"),
        (["ij->i", "9999999x9999999"], 1, "are free"),
    ],
)
def test_explain_says_what_is_wrong(cli, arguments, code, message):
    assert message in cli("explain", *arguments, code=code).stderr


def test_python_hits_the_plans_that_run_made(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "helper.py").write_text("def double(x):\n    return 2 * x\n")
    options = ("--patch", "--json", "--export", tmp_path / "plans.json")
    result = python("-m", "autolayout", "run", *options, script, "--help", "-x")
    assert result.returncode == 0, result.stderr
    printed, summary = result.stdout.splitlines()
    assert printed == "['--help', '-x'] 2 0"
    assert json.loads(summary)["export"]["plans"] == 2
    assert python(script, AUTOLAYOUT_MODE="strict").stdout == "[] 0 1\n"


@pytest.mark.parametrize(
    "source, code, message",
    [
        ("raise SystemExit(7)", 7, "nothing was exported"),
        ("raise SystemExit('gave up')", 1, "gave up"),
        ("raise ValueError('mine')", 1, "ValueError: mine"),
        ("def broken(:", 1, "SyntaxError"),
    ],
)
def test_run_fails_as_the_script_does(tmp_path, source, code, message):
    (script := tmp_path / "script.py").write_text(source)
    result = python("-m", "autolayout", "run", "--export", tmp_path / "plans.json", script)
    assert (result.returncode, message in result.stderr) == (code, True)
    assert "runpy" not in result.stderr
    assert not (tmp_path / "plans.json").exists()
