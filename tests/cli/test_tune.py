import json
import socket

import pytest
import torch

import autolayout
from autolayout.cli.workload import running
from autolayout.engine import dispatcher
from tests.engine.store.samples import python, restart, store

PRODUCT = {"name": "product", "equation": "ij,jk->ik", "shapes": [[128, 128], [128, 128]]}
DOTS = {"equation": "b i, b i -> b", "shapes": [[512, 64], [512, 64]], "strides": [[1, 512], None]}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setenv("AUTOLAYOUT_EFFORT", "quick")


def sources(report):
    return [case["source"] for case in report["cases"]]


def test_tune_ends_with_the_gains_and_a_server_finds_the_plans(cli, workload, tmp_path):
    bundle = tmp_path / "plans.json"
    text = cli("tune", workload([PRODUCT, DOTS]), "--export", bundle).stdout
    rows = [line for line in text.splitlines() if line.startswith(("product", "b i, b i -> b"))]
    assert [row[-1] for row in rows] == ["x", "x"]
    assert "holds 2 plans" in text
    autolayout.configure(cache_dir=tmp_path / "server", plans=bundle, mode="strict")
    report = autolayout.explain("bi,bi->b", torch.rand(64, 512).T, torch.rand(512, 64))
    assert report.source == "cache"


def test_tune_resumes_where_it_was_interrupted(cli, cli_json, workload, monkeypatch):
    path, real = workload([PRODUCT, DOTS]), running.make_operands

    def interrupted(case):
        if case.name != "product":
            raise KeyboardInterrupt
        return real(case)

    with monkeypatch.context() as patch:
        patch.setattr(running, "make_operands", interrupted)
        cli("tune", path, code=1)
    restart()
    report = cli_json("tune", path)
    assert sources(report) == ["cache", "tuned"]
    assert all(case["gain"] >= 1 for case in report["cases"])
    restart()
    assert sources(cli_json("tune", path, "--retune")) == ["tuned", "tuned"]


def test_the_cap_on_tunings_does_not_cut_a_workload_short(cli_json, workload, monkeypatch):
    real = dispatcher._Lookup.__init__

    def with_a_cap_of_one(self, call, settings):
        call.max_tunings = 1
        real(self, call, settings)

    monkeypatch.setattr(dispatcher._Lookup, "__init__", with_a_cap_of_one)
    path = workload([{**PRODUCT, "shapes": [[rows, 64], [64, 64]]} for rows in (32, 64, 128)])
    assert sources(cli_json("tune", path)) == ["tuned"] * 3


def test_tune_tunes_where_the_variable_says_frozen(cli_json, workload, monkeypatch):
    monkeypatch.setenv("AUTOLAYOUT_MODE", "frozen")
    assert sources(cli_json("tune", workload(PRODUCT))) == ["tuned"]


def test_the_default_effort_is_full(cli, workload, monkeypatch):
    monkeypatch.delenv("AUTOLAYOUT_EFFORT")
    cli("tune", workload({**PRODUCT, "strategies": ["native", "lowered"]}))
    assert [entry.effort for entry in store().entries()] == ["full"]


def test_a_failing_case_costs_the_others_nothing(cli_json, workload, tmp_path):
    huge = {"equation": "ij->i", "shapes": [[2**24, 2**24]]}
    path = workload([{**PRODUCT, "device": "nosuch"}, huge, PRODUCT])
    report = cli_json("tune", path, "--export", tmp_path / "plans.json", code=1)
    assert sources(report) == ["failed", "failed", "tuned"]
    assert 'no device "nosuch"' in report["cases"][0]["reason"]
    assert "are free" in report["cases"][1]["reason"]
    assert report["export"]["plans"] == 1


def test_the_context_of_a_case_reaches_its_spec(cli, workload):
    threads = torch.get_num_threads()
    cli("tune", workload({**PRODUCT, "threads": threads + 1, "autocast": "bf16"}))
    assert torch.get_num_threads() == threads
    torch.set_num_threads(threads + 1)
    try:
        with autolayout.configure(mode="strict"), torch.autocast("cpu"):
            report = autolayout.explain("ij,jk->ik", torch.rand(128, 128), torch.rand(128, 128))
    finally:
        torch.set_num_threads(threads)
    assert report.source == "cache"
    assert {entry.spec.machine.threads for entry in store().entries()} == {threads + 1}


@pytest.mark.parametrize("loss", [torch.sum, lambda result: result.square().sum()])
def test_a_case_with_gradients_covers_backward(cli, workload, loss):
    cli("tune", workload({**PRODUCT, "requires_grad": True}))
    restart()
    autolayout.configure(mode="strict")
    a, b = (torch.rand(128, 128, requires_grad=True) for _ in range(2))
    ours = torch.autograd.grad(loss(autolayout.einsum("ij,jk->ik", a, b)), (a, b))
    torch.testing.assert_close(ours, torch.autograd.grad(loss(a @ b), (a, b)), rtol=1e-4, atol=0)


def test_a_wrong_destination_stops_tune_before_it_starts(cli, workload, cache_dir):
    path = workload([PRODUCT])
    assert "not a bundle" in cli("tune", path, "--export", path, code=2).stderr
    assert json.loads(path.read_text()) == [PRODUCT]
    assert not cache_dir.exists()


def test_tune_fails_if_its_plans_would_be_lost(cli, workload, tmp_path):
    path = workload([PRODUCT])
    assert "not stored" in cli("tune", path, "--cache-dir", path / "x", code=1).stderr
    cli("tune", path, "--cache-dir", path / "x", "--export", tmp_path / "plans.json")


def test_a_name_prints_as_plain_text(cli, workload):
    text = cli("tune", workload({**PRODUCT, "name": "[/red] \x1b[2J"})).output
    assert text.count("[/red] \\x1b[2J") == 2
    assert "\x1b" not in text


def test_stray_rank_variables_start_no_collective(cli_json, workload, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert sources(cli_json("tune", workload([PRODUCT, DOTS]))) == ["tuned", "tuned"]


OWN_CACHE_PER_RANK = """
import os
from autolayout.engine import dispatcher
from autolayout.cli import main
os.environ["AUTOLAYOUT_CACHE_DIR"] += os.environ["RANK"]
main()
"""


def test_under_torchrun_the_ranks_split_the_cases_and_merge(
    cli_json, workload, tmp_path, cache_dir
):
    (script := tmp_path / "rank.py").write_text(OWN_CACHE_PER_RANK)
    path = workload([PRODUCT, DOTS, {**PRODUCT, "dtype": "fp64"}])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    result = python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", script),
        *("tune", path, "--json", "--export", tmp_path / "plans.json"),
        GLOO_SOCKET_IFNAME=loopback,
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (sources(report), report["export"]["plans"]) == (["tuned"] * 3, 3)
    assert "rank 0 [2/2]" in result.stderr
    assert "rank 1 [1/1]" in result.stderr
    assert len(cli_json("cache", "list", "--cache-dir", f"{cache_dir}1")) == 3
