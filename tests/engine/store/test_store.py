import multiprocessing
import stat
from concurrent.futures import ThreadPoolExecutor

import diskcache
import pytest

import autolayout
from autolayout.engine.plan import NATIVE
from autolayout.engine.store.local import database
from tests.engine.store.samples import database_path, plan, restart, spec, sql, store, write_bundle


def test_a_lookup_creates_nothing(cache_dir):
    assert store().get(spec()) is None
    assert store().specs_like(spec()) == store().from_other_machines(spec()) == []
    assert not cache_dir.exists()


def test_a_plan_outlives_the_process_in_a_private_folder():
    store().put(plan())
    restart()
    assert store().get(spec()) == plan()
    assert store().get(spec(1)) is None
    assert stat.S_IMODE(database_path().parent.stat().st_mode) == 0o700


def test_the_database_is_a_diskcache_of_text():
    store().put(plan())
    with diskcache.Cache(database_path().parent) as cache:
        assert [cache[key] for key in cache] == [store().entries()[0].text]


@pytest.mark.parametrize("name", ["with space", "$HOME", "a?b#c%20", "données"])
def test_any_folder_name_works(tmp_path, name):
    autolayout.configure(cache_dir=tmp_path / name)
    store().put(plan())
    restart()
    assert store().get(spec()) == plan()
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_put_replaces_a_plan_of_higher_effort_here_and_in_bundles(tmp_path):
    bundle = write_bundle(tmp_path / "plans.json", [plan(effort="full")])
    autolayout.configure(plans=bundle)
    store().put(plan(effort="quick", choice=NATIVE))
    restart()
    assert store().get(spec()).decision.choice == NATIVE
    autolayout.export_plans(bundle)
    autolayout.configure(cache_dir=tmp_path / "other")
    restart()
    assert store().get(spec()).decision.choice == NATIVE


def test_a_bundle_of_higher_effort_beats_a_later_local_plan(tmp_path):
    bundle = write_bundle(tmp_path / "plans.json", [plan(effort="full")])
    store().put(plan(effort="quick", choice=NATIVE))
    autolayout.configure(plans=bundle)
    assert store().get(spec()).effort == "full"


def test_other_machines_come_most_alike_first():
    others = [spec(threads=8), spec(threads=32), spec(cpu="Other"), spec(torch="2.11")]
    for key in [spec(), spec(1, threads=8), *reversed(others)]:
        store().put(plan(key))
    found = store().from_other_machines(spec())
    assert [other.spec.key for other in found] == [key.key for key in others]


def test_specs_like_finds_only_the_same_target():
    for key in (spec(1), spec(2, threads=1), spec(name="ii->")):
        store().put(plan(key))
    assert {key.key for key in store().specs_like(spec())} == {spec(1).key, spec(2, threads=1).key}


def test_the_size_limit_drops_the_oldest_plans(monkeypatch):
    monkeypatch.setattr(database, "SIZE_LIMIT", 100_000)
    for number in range(200):
        store().put(plan(spec(number)))
    assert database_path().stat().st_size < 130_000
    assert store().get(spec(0)) is None
    assert store().get(spec(199)) is not None


def test_threads_lose_no_plan():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: store().put(plan(spec(number))), range(40)))
    assert sql("SELECT count(*) FROM Cache") == [(40,)]


def _put_ten(first):
    for number in range(first, first + 10):
        store().put(plan(spec(number)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forks_that_start_cold_together_lose_no_plan():
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=_put_ten, args=(10 * n,)) for n in range(8)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 8
    assert len(store().entries()) == 80


def test_the_tuning_lock_is_per_spec_and_leaves_no_file():
    def attempt(key):
        return store().local.while_locked(key, 0.01, lambda: "ran")

    with ThreadPoolExecutor(1) as pool:
        others = store().local.while_locked(
            spec(), 0, lambda: [*pool.map(attempt, [spec(), spec(1)])]
        )
    assert others == [None, "ran"]
    assert list(database_path().parent.iterdir()) == []
