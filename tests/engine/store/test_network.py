"""A cache folder on a network file system, by way of a mount table that says so."""

import errno
import json
import os
import tempfile
from types import SimpleNamespace

import psutil
import pytest

import autolayout
from autolayout.engine.store import maintenance, network
from autolayout.support.files import folders
from tests.engine.store.samples import database_path, one_warning, plan, restart, spec, store


def mount(point, kind):
    return SimpleNamespace(mountpoint=str(point), fstype=kind, opts="rw")


@pytest.fixture
def on_node(tmp_path, cache_dir, monkeypatch):
    mounts = [mount("/", "ext4"), mount(cache_dir, "autofs"), mount(cache_dir, "nfs4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(network, "_CHEAP_SECONDS", 1e9)

    def move(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
        restart()
        return store()

    return move


def shared_plans():
    return json.loads(store().shared.path.read_text())["plans"]


def test_the_database_is_on_the_node_and_plans_reach_the_others(on_node, tmp_path, cache_dir):
    first = on_node("a")
    first.put(plan())
    assert database_path().is_relative_to(tmp_path / "a")
    second = on_node("b")
    assert second.get(spec()) == plan()
    second.put(plan(spec(1)))
    assert first.get(spec(1)) == plan(spec(1))
    assert not list(cache_dir.rglob("*.db"))


def test_an_unchanged_bundle_is_not_read_again(on_node, monkeypatch):
    on_node("a").put(plan())
    on_node("b").get(spec())
    monkeypatch.setattr(network, "read_bytes", lambda *_: pytest.fail("it was read"))
    assert on_node("b").get(spec()) == plan()


def test_a_costly_sync_is_put_off_but_not_dropped(on_node, monkeypatch):
    monkeypatch.setattr(network, "_CHEAP_SECONDS", 0)
    monkeypatch.setattr(network, "_REST_FACTOR", 1e9)
    node = on_node("a")
    node.put(plan())
    node.put(plan(spec(1)))
    assert len(shared_plans()) == 1
    node.shared.push(now=True)
    assert len(shared_plans()) == 2


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EBUSY])
def test_a_failing_server_costs_one_warning_and_no_plan(on_node, monkeypatch, code):
    node = on_node("a")
    node.put(plan())

    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, one_warning(os.strerror(code)):
        patch.setattr(os, "replace", fail)
        node.put(plan(spec(1)))
        node.put(plan(spec(2)))
    assert node.get(spec(1)) == plan(spec(1))
    node.put(plan(spec(3)))
    assert len(shared_plans()) == 4


def test_a_damaged_bundle_is_set_aside_and_rebuilt(on_node):
    node = on_node("a")
    node.put(plan())
    node.shared.path.write_text('{"plans": [')
    with one_warning("set aside"):
        assert on_node("a").get(spec()) == plan()
    assert len(shared_plans()) == 1


def test_a_newer_bundle_is_left_intact(on_node):
    node = on_node("a")
    node.put(plan())
    node.shared.path.write_text('{"version": 2, "plans": []}')
    with one_warning("version is 2"):
        on_node("a").put(plan(spec(1)))
    assert node.shared.path.read_text() == '{"version": 2, "plans": []}'
    store().shared.unsent.clear()


def test_prune_and_clear_reach_the_bundle(on_node, cache_dir):
    node = on_node("a")
    node.put(plan())
    node.put(plan(spec(1)))
    maintenance.prune(node, lambda entries: entries[:1])
    assert len(on_node("a").entries()) == len(on_node("b").entries()) == 1
    maintenance.clear(store())
    assert store().entries() == list(cache_dir.iterdir()) == []


def test_only_the_deepest_mount_counts(monkeypatch):
    mounts = [mount("/", "ext4"), mount("/net", "lustre"), mount("/net/scratch", "xfs")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    found = {path: folders.on_network(path) for path in ("/net/a", "/net/scratch/a", "/network")}
    assert found == {"/net/a": True, "/net/scratch/a": False, "/network": False}


def test_without_a_node_folder_plans_stay_in_memory(monkeypatch):
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount("/", "nfs")])
    autolayout.configure()
    with one_warning("no private temporary folder"):
        store().put(plan())
    assert store().get(spec()) == plan()
