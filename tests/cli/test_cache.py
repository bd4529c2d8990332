import json
import sqlite3
from dataclasses import replace

import pytest
import torch

from autolayout.engine.plan import Condition, Passing, Plan
from autolayout.engine.spec.context import this_machine
from autolayout.engine.store.local import database
from tests.engine.store.samples import database_path, plan, spec, sql, store, write_bundle

HOSTILE = "[bold red]x[/] :smile: \x1b]0;title\x07\x1b[31m\u202e"


@pytest.fixture
def stored():
    here = this_machine(torch.device("cpu"))
    keys = [
        spec(name="b i, b j -> i j", machine=here),
        spec(name="old->", machine=here, torch="2.0"),
        spec(name="far->", machine=here, cpu="Another CPU"),
    ]
    for key in keys:
        store().put(plan(key))


def names(cli_json):
    return [row["name"] for row in cli_json("cache", "list")]


def test_looking_at_an_empty_store_creates_nothing(cli, cli_json, cache_dir):
    assert "no plans" in cli("cache", "list").stdout
    assert cli_json("cache", "list") == []
    assert cli_json("cache", "prune")["kept"] == cli_json("cache", "clear")["freed_bytes"] == 0
    assert cli("cache", "path").stdout == f"{cache_dir}\n"
    assert not cache_dir.exists()


def test_the_option_beats_the_variable(cli_json, tmp_path):
    assert cli_json("cache", "path", "--cache-dir", tmp_path)["cache_dir"] == str(tmp_path)


def test_a_wrong_variable_lists_the_valid_values(cli, monkeypatch):
    monkeypatch.setenv("AUTOLAYOUT_MODE", "fast")
    assert "'frozen'" in cli("cache", "list", code=2).stderr


def test_list_and_show_give_equations_as_typed(cli, cli_json, stored):
    assert "b i, b j -> i j" in cli("cache", "list").stdout
    (row,) = cli_json("cache", "list", "bi,bj")
    assert (row["winner"], row["gain"]) == ("lowered", 2.0)
    shown = cli("cache", "show", row["id"]).stdout
    assert all(part in shown for part in ("b i, b j -> i j", "x.sizes", "gemm", "2 ms"))
    assert cli_json("cache", "show", "far")[0]["machine"]["cpu"] == "Another CPU"
    assert "no plan matches" in cli("cache", "show", "zzz", code=1).stderr


def test_list_has_dtypes_apart_from_sizes_and_marks_provisional_plans(cli):
    key = replace(spec(), fields=(("x.dtype", "float32"), ("x.sizes", "8x16")))
    store().put(
        Plan(key, "normal", plan().decision.under(Condition(Passing.BUSY, "a busy moment")))
    )
    header, row = [
        x for x in cli("cache", "list").stdout.splitlines() if "dtype" in x or "8x16" in x
    ]
    assert (row.index("float32"), row.index("8x16")) == (
        header.index("dtype"),
        header.index("sizes"),
    )
    assert "normal, provisional" in row
    assert "a busy moment" in cli("cache", "show", "ij").stdout


def test_a_long_list_has_every_plan(cli, tmp_path):
    path = write_bundle(tmp_path / "plans.json", [plan(spec(n)) for n in range(600)])
    assert cli("cache", "list", "--bundle", path).stdout.count("ij,jk->ik") == 600


@pytest.mark.parametrize("command", [["list"], ["show", "bold"], ["list", "--json"]])
def test_names_print_as_plain_text(cli, command):
    store().put(plan(spec(name=HOSTILE, cpu=HOSTILE), reason=HOSTILE))
    text = cli("cache", *command).stdout
    assert "[bold red]x[/] :smile:" in text
    assert text.replace("\n", "").isprintable()


def test_a_refusal_prints_as_plain_text(cli, tmp_path):
    path = tmp_path / "plans.json"
    path.write_text(json.dumps([{"name": HOSTILE, "checksum": "", HOSTILE: 1}]))
    assert cli("cache", "import", path, code=1).output.replace("\n", "").isprintable()


def test_export_clear_import(cli, cli_json, stored, tmp_path):
    before = cli_json("cache", "list")
    assert cli_json("cache", "export", tmp_path / "plans.json")["plans"] == 3
    cli("cache", "clear")
    assert names(cli_json) == []
    result = cli("cache", "import", tmp_path / "plans.json")
    assert result.stdout == "1 plan for this machine, 2 hints, 0 refused; 3 new\n"
    assert cli_json("cache", "list") == before


def test_a_failed_import_changes_nothing(cli, cli_json, tmp_path):
    good = write_bundle(tmp_path / "good.json", [plan(spec(1)), plan(spec(2))])
    (altered := tmp_path / "altered.json").write_text(good.read_text().replace("1x64", "9x64"))
    (wrong := tmp_path / "wrong.json").write_text("{")
    assert "wrong.json: line 1" in cli("cache", "import", good, wrong, code=2).stderr
    assert "checksum" in cli("cache", "import", "--strict", altered, code=1).stderr
    assert names(cli_json) == []
    report = cli_json("cache", "import", altered)
    assert (report["added"], len(report["refused"])) == (1, 1)


def test_an_import_that_cannot_be_stored_fails(cli, tmp_path):
    path = write_bundle(tmp_path / "plans.json", [plan()])
    assert "not stored" in cli("cache", "import", path, "--cache-dir", path / "x", code=1).stderr


def test_a_locked_store_is_not_exported_as_empty(cli, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "WAIT_SECONDS", 0.02)
    other = sqlite3.connect(database_path(), isolation_level=None)
    other.execute("BEGIN EXCLUSIVE")
    for command in (["export", tmp_path / "plans.json"], ["prune"], ["list"]):
        assert "locked" in cli("cache", *command, code=1).stderr
    other.close()
    assert not (tmp_path / "plans.json").exists()


@pytest.mark.parametrize(
    "options, left",
    [
        ([], ["b i, b j -> i j", "far->", "old->"]),
        (["old"], ["b i, b j -> i j", "far->"]),
        (["--other-torch"], ["b i, b j -> i j", "far->"]),
        (["--other-machines"], ["b i, b j -> i j", "old->"]),
        (["old", "--other-machines"], ["b i, b j -> i j", "far->", "old->"]),
        (["--older-than", "1"], ["b i, b j -> i j", "far->", "old->"]),
        (["--older-than", "0"], []),
        (["--older-than", "0", "--dry-run"], ["b i, b j -> i j", "far->", "old->"]),
        (["--max-size", "1KB"], ["far->"]),
    ],
)
def test_prune(cli, cli_json, stored, options, left):
    cli("cache", "prune", *options)
    assert names(cli_json) == left


def test_prune_removes_damage_and_keeps_newer_records(cli_json, stored):
    sql("UPDATE Cache SET value = 'junk' WHERE rowid = 1")
    sql("""UPDATE Cache SET value = '{"version": 2}' WHERE rowid = 2""")
    assert cli_json("cache", "prune", "--older-than", "0")["damaged"] == 1
    assert sql("SELECT value FROM Cache") == [('{"version": 2}',)]


def test_clear_removes_only_our_files(cli, stored, cache_dir):
    theirs = [cache_dir / name for name in ("cache.db", "plans.json", "autolayout-store/notes.txt")]
    for path in theirs:
        path.write_text("mine")
    cli("cache", "clear")
    assert {path for path in cache_dir.rglob("*") if path.is_file()} == set(theirs)
