"""Faults of the cache, through the public functions: the right value, and one warning."""

import builtins
import contextlib
import errno
import json
import os
import pickle
import shutil
import socket
import sqlite3

import pytest
import torch

import autolayout
from autolayout.engine.store.bundles import sources
from autolayout.engine.store.local import database
from tests.engine.store.samples import (
    database_path,
    edit_rows,
    one_warning,
    resigned,
    restart,
    sql,
    store,
)


def column_sums(x):
    return x.sum(0)


def through_einsum(size):
    a, b = torch.rand(size, size), torch.rand(size, size).T
    report = autolayout.explain("ij,jk->ik", a, b)
    torch.testing.assert_close(
        autolayout.einsum("ij,jk->ik", a, b), torch.einsum("ij,jk->ik", a, b)
    )
    return report.source


def through_dispatch(size):
    x, fast = torch.rand(size, size).T, autolayout.dispatch(column_sums)
    report = autolayout.explain(fast, x)
    torch.testing.assert_close(fast(x), column_sums(x))
    return report.source


@pytest.fixture(params=[through_einsum, through_dispatch])
def call(request):
    """Makes a call, checks its value, and returns where its plan came from."""
    autolayout.configure(effort="quick")
    return lambda size=128: request.param(size)


@pytest.fixture
def warm(call):
    """`call`, as a new process finds things after another has tuned it."""
    assert call() == "tuned"
    restart()
    return call


def is_healed(call):
    restart()
    return call() == "cache"


def with_connections(monkeypatch, change):
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: change(connect, *a, **k))


DAMAGE = {
    "garbage": lambda data: b"not a database" * 500,
    "emptied": lambda data: b"",
    "cut in the header": lambda data: data[:50],
    "cut in half": lambda data: data[: len(data) // 2],
    "pages overwritten": lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_database_is_set_aside_and_rebuilt(warm, damage):
    damaged = DAMAGE[damage](database_path().read_bytes())
    database_path().write_bytes(damaged)
    with one_warning("was set aside"):
        assert warm() == "tuned"
    assert database_path().with_name(database.SET_ASIDE).read_bytes() == damaged
    assert is_healed(warm)


def test_frozen_leaves_a_corrupt_database_alone(warm):
    database_path().write_bytes(b"garbage" * 100)
    with autolayout.configure(mode="frozen"), one_warning("is damaged"):
        assert warm() == "untuned"
    assert database_path().read_bytes() == b"garbage" * 100


def test_appended_bytes_do_no_harm(warm):
    with database_path().open("ab") as file:
        file.write(b"junk" * 1000)
    assert warm() == "cache"


@pytest.mark.parametrize("fault", ["deleted", "damaged"])
def test_a_cache_that_is_lost_under_a_running_process(call, cache_dir, fault):
    call(64)
    shutil.rmtree(cache_dir) if fault == "deleted" else os.truncate(database_path(), 1000)
    with one_warning(fault):
        assert call() == "tuned"
    assert is_healed(call)


def test_a_read_only_cache_serves_its_plans_and_keeps_new_ones_in_memory(warm, monkeypatch):
    # Permissions do not bind root, whom tests often run as.
    with_connections(
        monkeypatch, lambda connect, url, *a, **k: connect(url.replace("=rw", "=ro"), *a, **k)
    )
    assert warm() == "cache"
    with one_warning("readonly"):
        assert [warm(64), warm(32), warm(64)] == ["tuned", "tuned", "cache"]


def test_a_folder_that_cannot_be_made(call, tmp_path):
    (tmp_path / "file").write_text("in the way")
    autolayout.configure(cache_dir=tmp_path / "file" / "cache")
    with one_warning("kept in memory"):
        assert [call(), call()] == ["tuned", "cache"]
    assert autolayout.export_plans(tmp_path / "rescued.json").plans == 1


def test_a_full_disk_loses_no_plan_once_there_is_room(call, monkeypatch):
    def small(connect, *arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 2")
        return connection

    with monkeypatch.context() as patch, one_warning("disk is full"):
        with_connections(patch, small)
        assert call() == "tuned"
    call(64)
    assert is_healed(call)


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_locked_database_loses_no_plan_once_it_is_free(call, monkeypatch, lock):
    monkeypatch.setattr(database, "WAIT_SECONDS", 0.05)
    call(32)
    with contextlib.closing(sqlite3.connect(database_path(), isolation_level=None)) as other:
        other.execute(f"BEGIN {lock}")
        with one_warning("locked"):
            assert call() == "tuned"
    call(64)
    assert is_healed(call)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EBUSY])
def test_stale_handles_and_busy_files(call, cache_dir, monkeypatch, code):
    def failing(real):
        def function(path, *arguments, **options):
            if str(cache_dir) in str(path):
                raise OSError(code, os.strerror(code))
            return real(path, *arguments, **options)

        return function

    for owner, name in [(builtins, "open"), (os, "open"), (os, "rename"), (os, "replace")]:
        monkeypatch.setattr(owner, name, failing(getattr(owner, name)))
    with one_warning(os.strerror(code)):
        assert [call(), call()] == ["tuned", "cache"]


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_rows_are_never_loaded(warm, tmp_path):
    payload = pickle.dumps(MakesAFolder(tmp_path / "ran"))
    sql("UPDATE Cache SET mode = 4, value = ?", payload)
    sql("INSERT INTO Cache (key, raw, mode, value) VALUES (?, 0, 4, ?)", payload, payload)
    with one_warning("damaged plan"):
        assert warm() == "tuned"
        assert len(store().entries()) == 1
    assert not (tmp_path / "ran").exists()
    assert is_healed(warm)


def test_a_row_cannot_reach_a_file(warm, tmp_path):
    (marker := tmp_path / "marker").write_text(sql("SELECT value FROM Cache")[0][0])
    sql("UPDATE Cache SET mode = 3, value = NULL, filename = '../../marker'")
    with one_warning("damaged plan"):
        assert warm() == "tuned"
    assert marker.exists()


def test_foreign_settings_have_no_effect(warm, tmp_path):
    foreign = [("_directory", str(tmp_path / "elsewhere")), ("get", 1), ("disk_x", 1), (b"\0", 1)]
    altered = [("size_limit", 1), ("eviction_policy", "?"), ("size", "x"), ("cull_limit", 99)]
    for row in (*foreign, *altered, ("sqlite_query_only", 1)):
        sql("INSERT OR REPLACE INTO Settings VALUES (?, ?)", *row)
    with one_warning("foreign settings"):
        assert [warm(), warm(64)] == ["cache", "tuned"]
    assert not (tmp_path / "elsewhere").exists()
    assert is_healed(warm)


def test_a_newer_record_is_skipped_and_left_intact(warm):
    edit_rows(lambda record: {**record, "version": 2})
    newer = sql("SELECT value FROM Cache")
    with one_warning("format version is 2"):
        assert warm() == "tuned"
    assert newer[0] in sql("SELECT value FROM Cache")


def test_altered_numbers_are_noticed(warm):
    sql("UPDATE Cache SET value = replace(value, '\"nanoseconds\":', '\"nanoseconds\":1')")
    sql("UPDATE Cache SET value = replace(value, '\"threads\":', '\"threads\":1')")
    with one_warning("altered"):
        assert warm() == "tuned"
    assert is_healed(warm)


def test_a_row_moved_to_another_spec_is_noticed(warm):
    warm(64)
    sql("UPDATE Cache SET value = (SELECT value FROM Cache ORDER BY rowid DESC LIMIT 1)")
    restart()
    with one_warning("another spec"):
        assert warm() == "tuned"


def as_bundle(tmp_path, edit):
    """Move the stored plans, edited and with checksums that hold, to a bundle that is read."""
    path = tmp_path / "plans.json"
    autolayout.export_plans(path)
    data = json.loads(path.read_text())
    path.write_text(json.dumps({**data, "plans": [resigned(edit(p)) for p in data["plans"]]}))
    autolayout.configure(cache_dir=tmp_path / "fresh", plans=path)
    restart()


@pytest.mark.parametrize(
    "choice",
    [
        {"strategy": "os.system", "recipe": {}},
        {"strategy": "lowered", "recipe": {"path": [[7, 9]], "steps": [{"lowering": "?"}]}},
        {"strategy": "reordered", "recipe": {"copies": {"x": [5, 5]}}},
    ],
)
def test_a_forged_plan_does_not_bind(warm, tmp_path, choice):
    as_bundle(tmp_path, lambda record: {**record, "choice": choice})
    with one_warning("cannot be used"):
        assert warm() == "tuned"
    assert is_healed(warm)


@pytest.mark.parametrize("mode, source", [("tune", "tuned"), ("frozen", "untuned")])
def test_a_plan_for_another_torch_is_not_used_as_it_is(warm, tmp_path, mode, source):
    as_bundle(tmp_path, lambda record: {**record, "machine": {**record["machine"], "torch": "2.0"}})
    with autolayout.configure(mode=mode), one_warning("is for torch 2.0"):
        assert warm() == source


def test_a_bad_hint_loses_to_the_plain_call(call, tmp_path):
    call()
    hint = {"strategy": "lowered", "recipe": {"path": [[7, 9]], "steps": [{"lowering": "?"}]}}
    as_bundle(tmp_path, lambda r: {**r, "machine": {**r["machine"], "cpu": "?"}, "choice": hint})
    assert call() == "tuned"
    (ours,) = store().local.entries(repair=False)
    assert ours.plan().decision.choice.recipe != hint["recipe"]


def test_a_compiled_plan_on_a_machine_without_a_compiler(tmp_path, monkeypatch):
    with autolayout.configure(effort="quick"):
        through_dispatch(128)
    as_bundle(
        tmp_path,
        lambda record: {
            **record,
            "effort": "full",
            "choice": {"strategy": "compiled", "recipe": record["choice"]["recipe"]},
            "fallback": record["choice"],
        },
    )
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    with one_warning("no C++ compiler"):
        assert through_dispatch(128) == "cache"


@pytest.mark.parametrize("content", [None, b"", b"{", b'{"version": 9, "plans": []}', b"[1]"])
def test_a_bundle_that_cannot_be_read(call, tmp_path, content):
    if content is not None:
        (tmp_path / "plans.json").write_bytes(content)
    autolayout.configure(plans=tmp_path / "plans.json")
    with one_warning("plans.json"):
        assert [call(), call(64)] == ["tuned", "tuned"]


@pytest.mark.parametrize("listens", [False, True])
def test_an_unreachable_url_costs_one_bounded_wait(call, monkeypatch, listens):
    monkeypatch.setattr(sources, "WAIT_SECONDS", 0.5)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        url = f"http://127.0.0.1:{port.getsockname()[1]}/plans.json"
        monkeypatch.setenv("AUTOLAYOUT_PLANS", url)
        autolayout.configure()
        with one_warning(url):
            assert [call(), call(64)] == ["tuned", "tuned"]
