"""What a later Python refuses, imitated on this one."""

import sqlite3

from tests.engine.store.samples import plan, store


def test_plans_reach_the_disk_where_sqlite_takes_only_keywords(monkeypatch, cache_dir):
    connect = sqlite3.connect
    # The signature of Python 3.15.
    monkeypatch.setattr(sqlite3, "connect", lambda database, /, **rest: connect(database, **rest))
    store().put(plan())
    assert (cache_dir / "autolayout-store" / "cache.db").exists()
    assert not store().local.unsaved
