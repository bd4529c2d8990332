"""`autolayout cache` on the kernel folder."""

from pathlib import Path

import autolayout
from autolayout.targets.cpu.kernels import toolchain
from tests.contraction.like_torch import run_script
from tests.marks import needs_compiler
from tests.targets.cpu.kernels.calls import launches

pytestmark = needs_compiler


def test_a_folder_built_from_a_bundle_serves_without_a_compiler(cli, tmp_path):
    launches()
    autolayout.export_plans(tmp_path / "plans.json")
    stage = {
        "AUTOLAYOUT_CACHE_DIR": str(tmp_path / "empty"),
        "AUTOLAYOUT_PLANS": str(tmp_path / "plans.json"),
        "AUTOLAYOUT_KERNELS": str(tmp_path / "image"),
        "AUTOLAYOUT_MODE": "strict",
    }
    run_script("from autolayout.cli import main; main(['cache', 'build'])", **stage)
    script = """
        from tests.targets.cpu.kernels.calls import launches
        torch.set_num_threads(1)
        assert launches() and launches(5, 8, 300) and launches(8, 5, 512)
    """
    run_script(script, **stage, CXX="none")


def test_build_prune_clear_and_path(cli, cli_json):
    launches()
    folder = Path(cli("cache", "path", "--kernels").stdout.strip())
    (folder / "notes.txt").write_text("mine")
    assert cli_json("cache", "clear", "--kernels")["freed_bytes"] > 1000
    built = cli_json("cache", "build")
    assert built["plans"] == 1 and built["built"] == built["kernels"] > 0
    assert cli_json("cache", "build")["built"] == 0
    (folder / f"{'0' * 32}-{'0' * 32}.so").write_text("damaged")
    assert cli_json("cache", "prune", "--kernels", "--max-size", "0", "--dry-run")["kept"] == 0
    pruned = cli_json("cache", "prune", "--kernels", "--older-than", "1")
    assert (pruned["removed"], pruned["damaged"], pruned["kept"]) == (0, 1, built["kernels"])
    assert (
        cli_json("cache", "prune", "--kernels", "--older-than", "0")["removed"] == built["kernels"]
    )
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    assert len(cli_json("cache", "list")) == 1
    assert "--older-than" in cli("cache", "prune", "--kernels", "ij", code=2).stderr


def test_build_fails_without_a_compiler(cli, monkeypatch):
    launches()
    cli("cache", "clear", "--kernels")
    monkeypatch.setattr(toolchain, "functions", {})
    monkeypatch.setenv("CXX", "none")
    assert "no C++ compiler (CXX names none)" in cli("cache", "build", code=1).stderr
