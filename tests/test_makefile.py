"""How `make` sets up `.venv`, with stand-ins for Python that install nothing."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(shutil.which("make") is None, reason="needs make")

ROOT = Path(__file__).parents[1]
PYTHON = """#!{real}
import pathlib, shutil, sys

sys.version_info = {version}
option, subject, *rest = sys.argv[1:]
if option == "-c":
    exec(subject)
elif subject == "venv":
    if "--clear" in rest:
        shutil.rmtree(rest[-1], ignore_errors=True)
    python = pathlib.Path(rest[-1], "bin", "python")
    python.parent.mkdir(parents=True, exist_ok=True)
    if not python.is_symlink():
        python.symlink_to(pathlib.Path(__file__).resolve())
else:
    print("pip of", "%d.%d" % sys.version_info[:2], *rest)
"""


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for minor in (9, 11, 12, 15):
        python = tmp_path / f"python3.{minor}"
        python.write_text(PYTHON.format(real=sys.executable, version=(3, minor, 0)))
        python.chmod(0o755)
    (tmp_path / "python3").symlink_to("python3.11")

    def run(*arguments):
        return subprocess.run(
            ["make", "-s", ".venv/.dev", *arguments],
            cwd=tmp_path,
            env={"PATH": f"{tmp_path}:/usr/bin:/bin:{Path(shutil.which('make')).parent}"},
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize("version", ["3.9", "3.15"])
def test_a_python_without_the_pinned_torch_is_named_before_anything_changes(make, version):
    make()
    refused = make(f"PYTHON=python{version}")
    assert refused.returncode != 0
    assert f"is Python {version}" in refused.stderr
    assert "PYTHON=" in refused.stderr
    assert (refused.stdout, make().stdout) == ("", "")


def test_what_a_failed_set_up_left_is_not_reused(make, tmp_path):
    subprocess.run(["./python3.9", "-m", "venv", ".venv"], cwd=tmp_path, check=True)
    assert make().stdout.count("pip of 3.11") == 3


def test_the_python_that_was_asked_for_is_used_and_kept(make):
    make()
    assert make("PYTHON=python3.12").stdout.count("pip of 3.12") == 3
    assert (make("PYTHON=python3.12").stdout, make().stdout) == ("", "")


def test_a_venv_whose_python_is_gone_is_made_again(make, tmp_path):
    make("PYTHON=python3.12")
    (tmp_path / "python3.12").unlink()
    assert make().stdout.count("pip of 3.11") == 3


def test_new_requirements_go_into_the_same_venv(make, tmp_path):
    make("PYTHON=python3.12")
    assert make("--what-if=pyproject.toml").stdout.count("pip of 3.12") == 3


def test_the_download_of_torch_is_not_silent(make):
    (install,) = [line for line in make().stdout.splitlines() if line.endswith(" torch")]
    assert "-q" not in install.split()
