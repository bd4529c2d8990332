"""The snippets of the docs, the docstrings and the examples all run."""

import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "autolayout").rglob("*.py"))
    if " >>> " in path.read_text()
]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_script(script, *arguments, cwd):
    done = subprocess.run(
        [sys.executable, script, *arguments], cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


# The effort "quick" never captures. These pages run at the default, and must show a graph.
ABOUT_CAPTURES = {
    "models.md": r"^ +graph +(won|lost) +\d",
    "generation.md": r"in_place|mkl|onednn",
    "simulations.md": r"(fused into nests|torch): add, mul",
}


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    captures = page.name in ABOUT_CAPTURES
    monkeypatch.setenv("AUTOLAYOUT_EFFORT", "normal" if captures else "quick")
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(snippets(page)))
    output = run_script(script, cwd=tmp_path)
    assert not captures or re.search(ABOUT_CAPTURES[page.name], output, re.MULTILINE), output


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_the_tree_of_the_architecture_names_every_folder_and_top_level_module():
    text = (ROOT / "docs/architecture.md").read_text()
    table = text.partition("## The tree")[2].partition("\n## ")[0]
    package = ROOT / "autolayout"
    names = {f"{path.parent.name}/" for path in package.glob("*/**/__init__.py")}
    names |= {path.stem for path in package.glob("[a-z]*.py")}
    first_column = "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
    assert names <= set(re.findall(r"`(.*?)`", table))
    assert set(re.findall(r"`(.*?)`", first_column)) <= names | {"autolayout/"}
    assert len(list(package.glob("*.py"))) <= 10


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


# Each example also compares its result with the plain call's.
SHOWS = {
    "bigger_than_memory.py": r"chunked \(tuned\).*in a mapped file",
    "demo.py": r"shapes of request.* 0 plans loaded.*Second process.* [1-9]\d* plans loaded",
    "layouts.py": r"\(tuned\).*won.*\(tuned\).*won",
    "model.py": r"forward: \w+ \(tuned\).*XLNet's einsums: [1-9]\d* tuned",
    "server.py": r"ready after.*50 lengths",
    "similarity.py": r"^\w+: the fastest that fits the memory limit.*rejected",
    "tune_export_serve.py": r"holds [23] plans.*server: 0 tuned, 2 loaded, 1 untuned",
}


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda x: x.name)
def test_an_example_shows_what_it_is_about(example, tmp_path, quiet_children):
    output = run_script(example, "--small", cwd=tmp_path)
    assert re.search(SHOWS[example.name], output, re.DOTALL), output
