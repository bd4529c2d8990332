import json
import subprocess
import sys

import pytest

SCRIPT = """\
import sys, torch
x = torch.randn(3, 64, 64, 64, generator=torch.Generator().manual_seed(0))
for _ in range(3):
    best = x.argmax(0)
y = x.permute(3, 1, 2, 0).contiguous()
print("sum", int(best.sum()), sys.argv[1:])
"""


@pytest.fixture
def command(tmp_path, quiet_children):
    (tmp_path / "[b]script.py").write_text(SCRIPT)

    def run(*arguments, code=0):
        line = [sys.executable, "-m", "autolayout", *arguments]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done

    return run


def test_profile_names_the_line_and_ends_with_the_line_to_add(command):
    lines = command("profile", "[b]script.py", "--flag").stdout.splitlines()
    assert lines[0].endswith("['--flag']") and sum(x.startswith("sum") for x in lines) == 1
    assert lines[3].split()[:3] == ["[b]script.py:4", "argmax", "3"]
    assert "3x64x64x64 contiguous" in lines[3] and "permuted" in lines[4] and "3 MiB" in lines[4]
    assert lines[-1].strip() == "import autolayout; autolayout.patch(operators=True)"


def test_profile_as_json_keeps_the_scripts_output_apart_and_its_exit_code(command, tmp_path):
    (tmp_path / "failing.py").write_text(SCRIPT + "sys.exit(3)")
    done = command("profile", "--json", "failing.py", code=3)
    row = json.loads(done.stdout)["rows"][0]
    assert (row["line"], row["operator"], row["calls"]) == (4, "argmax", 3) and "sum" in done.stderr
    assert row["candidate"] != "native" and 0 < row["saved_seconds"] < row["seconds"]


def test_run_tunes_operators_whose_plans_are_listed_and_built(command, tmp_path, monkeypatch):
    summary = command("run", "--operators", "--json", "[b]script.py").stdout.splitlines()[-1]
    assert json.loads(summary)["operators"] == 2
    assert "aten.argmax" in command("cache", "list").stdout
    monkeypatch.setenv("AUTOLAYOUT_KERNELS", str(tmp_path / "fresh"))
    assert json.loads(command("cache", "build", "--json").stdout)["built"] >= 2
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("AUTOLAYOUT_MODE", "strict")
    served = "import autolayout; autolayout.patch(operators=True)\n" + SCRIPT
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", served], check=True)


def test_profile_finds_chains_and_the_contractions_of_numpy(command, tmp_path):
    (tmp_path / "science.py").write_text(
        "import numpy as np, torch\n"
        "def kernel(x):\n"
        "    return (-(x[:, None] - x).square()).exp().sum(1)\n"
        "kernel(torch.rand(2000))\n"
        "np.einsum('ij,jk,kl->il', *np.ones((3, 70, 70)))\n"
    )
    rows = json.loads(command("profile", "--json", "science.py").stdout)["rows"]
    found = {(x["line"], x["operator"]): x["add"] for x in rows if x["saved_seconds"] > 0}
    assert found[2, "elementwise in kernel"] == "@autolayout.dispatch"
    assert found[5, "numpy.einsum"] == "import autolayout; autolayout.patch(numpy=True)"
