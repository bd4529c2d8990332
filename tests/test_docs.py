"""The snippets of the docs, the public docstrings and the examples all run."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

import autolayout

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = [getattr(autolayout, name) for name in autolayout.__all__] + [autolayout.compat.einsum]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_script(script, *arguments, cwd):
    done = subprocess.run(
        [sys.executable, script, *arguments], cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOLAYOUT_EFFORT", "quick")
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(snippets(page)))
    run_script(script, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "public",
    [x for x in PUBLIC if ">>>" in x.__doc__],
    ids=lambda x: f"{x.__module__}.{x.__name__}",
)
def test_docstring_examples(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(public.__doc__, {}, public.__name__, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda x: x.name)
def test_example_runs(example, tmp_path):
    output = run_script(example, "--small", cwd=tmp_path)
    assert output.strip()
    if example.name == "demo.py":
        first, second = output.split("Second process")
        assert "tuned 4, loaded 0" in first
        assert "tuned 0, loaded 4" in second
