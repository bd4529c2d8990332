import copy
import itertools
import json
import os
import random
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import autolayout
from autolayout.engine.plan import NATIVE
from autolayout.engine.spec.context import this_machine
from autolayout.engine.store.bundles import format
from tests.engine.store.samples import one_warning, plan, restart, spec, store, write_bundle


@pytest.fixture
def path(tmp_path):
    return write_bundle(tmp_path / "plans.json", [plan(spec(number)) for number in range(3)])


def texts():
    return sorted(entry.text for entry in store().entries())


def records(path):
    return json.loads(path.read_text())["plans"]


def edited(path, edit):
    data = json.loads(path.read_text())
    edit(data)
    path.write_text(json.dumps(data))
    return path


def test_an_import_counts_plans_hints_and_refusals(tmp_path):
    here = this_machine(torch.device("cpu"))
    plans = [plan(spec(machine=here)), plan(spec(1)), plan(spec(2)), plan(spec(name="zz->"))]
    path = write_bundle(tmp_path / "plans.json", plans)
    edited(path, lambda data: data["plans"][3].update(effort="most"))
    with one_warning('plans.json: plan 4 ("zz->"): field "effort"'):
        imported = autolayout.import_plans(path)
    assert (imported.fit, imported.hints, len(imported.refused), imported.added) == (1, 2, 1, 3)
    assert str(imported) == "1 plan for this machine, 2 hints, 1 refused; 3 new"


def test_importing_twice_adds_nothing(path):
    assert [autolayout.import_plans(path).added for _ in range(2)] == [3, 0]


def test_a_bundle_has_a_sorted_line_per_plan(path):
    before = path.read_text().splitlines()
    store().put(plan(spec(name="aa->")))
    exported = autolayout.export_plans(path)
    after = path.read_text().splitlines()
    assert (exported.plans, exported.added) == (4, 1)
    assert after[:4] + after[5:] == before
    assert '"name":"aa->"' in after[4]


def test_bundles_merge_in_any_order_to_the_same_bytes(tmp_path):
    generator = random.Random(0)

    def draw():
        key = spec(generator.randrange(4), threads=generator.choice([1, 2]))
        return plan(key, generator.choice(["quick", "full"]), reason=str(generator.random()))

    parts = [write_bundle(tmp_path / f"{n}.json", [draw() for _ in range(8)]) for n in range(3)]
    results = set()
    for number, (first, *others) in enumerate(itertools.permutations(parts)):
        autolayout.configure(cache_dir=tmp_path / f"cache{number}")
        for part in others:
            autolayout.import_plans(part)
        merged = tmp_path / "merged"
        merged.write_bytes(first.read_bytes())
        autolayout.export_plans(merged)
        results.add(merged.read_bytes())
    assert len(results) == 1


def test_exports_at_the_same_time_lose_nothing(tmp_path):
    def export(number):
        with autolayout.configure(cache_dir=tmp_path / f"cache{number}"):
            store().put(plan(spec(number)))
            autolayout.export_plans(tmp_path / "out" / "plans.json")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(export, range(6)))
    assert len(records(tmp_path / "out" / "plans.json")) == 6
    assert os.listdir(tmp_path / "out") == ["plans.json"]


def test_an_export_keeps_newer_records_notes_permissions_and_links(path, tmp_path):
    newer = {"version": 2, "choice": ["of", "another", "shape"]}
    edited(path, lambda data: data.update(note="for the fleet", plans=[*data["plans"], newer]))
    path.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(path)
    store().put(plan(spec(7)))
    assert autolayout.export_plans(link).plans == 5
    data = json.loads(path.read_text())
    assert (data["plans"][-1], data["note"]) == (newer, "for the fleet")
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "content",
    [b"my notes", b'{"name": "x"}', b"[1, 2]", b'{"version": 2, "plans": []}', b'{"plans": [{"ver'],
)
def test_an_export_never_overwrites_what_it_cannot_merge(tmp_path, content):
    (path := tmp_path / "precious.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"precious\.json.*left as it is"):
        autolayout.export_plans(path)
    assert path.read_bytes() == content


def test_an_export_that_fails_midway_leaves_the_old_bundle(path, monkeypatch):
    before = path.read_bytes()
    store().put(plan(spec(7)))

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ValueError, match="cannot be written: No space left"):
        autolayout.export_plans(path)
    assert path.read_bytes() == before
    assert sorted(os.listdir(path.parent)) == ["cache", "plans.json"]


def test_folders_work_both_ways(tmp_path):
    store().put(plan())
    autolayout.export_plans(f"{tmp_path}/shipped/")
    write_bundle(tmp_path / "shipped" / "more.json", [plan(spec(1))])
    (tmp_path / "shipped" / "README.md").write_text("not a bundle")
    (tmp_path / "shipped" / "broken.json").write_text("{")
    autolayout.configure(cache_dir=tmp_path / "other")
    with one_warning("broken.json"):
        assert autolayout.import_plans(tmp_path / "shipped").added == 2


def test_the_variable_names_several_sources_and_stores_nothing(path, cache_dir, monkeypatch):
    (folder := path.parent / "more").mkdir()
    write_bundle(folder / "a.json", [plan(spec(9), choice=NATIVE)])
    monkeypatch.setenv("AUTOLAYOUT_PLANS", f"{path}, file://{folder}")
    autolayout.configure()
    assert store().get(spec(2)) == plan(spec(2))
    assert store().get(spec(9)).decision.choice == NATIVE
    assert len(store().specs_like(spec(5))) == 4
    assert not cache_dir.exists()


@pytest.mark.parametrize("name", ["ij,jk->ik", 'größe "quoted"'])
def test_a_bundle_to_read_costs_only_the_plans_that_are_used(tmp_path, monkeypatch, name):
    path = write_bundle(tmp_path / "plans.json", [plan(spec(n, name)) for n in range(50)])
    real, checked = format.entry_from_data, []
    monkeypatch.setattr(format, "entry_from_data", lambda data: checked.append(data) or real(data))
    autolayout.configure(plans=path)
    assert store().get(spec(7, name)) == plan(spec(7, name))
    assert len(checked) == 1


def test_an_altered_plan_in_a_bundle_to_read_is_named(path):
    path.write_text(path.read_text().replace("1x64", "9x64"))
    autolayout.configure(plans=path)
    with one_warning('("ij,jk->ik"): field "checksum"'):
        assert [store().get(spec(n)) is None for n in (1, 9, 2)] == [True, True, False]


def test_an_export_reaches_this_processes_readers_of_that_bundle(path, tmp_path):
    with autolayout.configure(cache_dir=tmp_path / "server", plans=path):
        assert store().get(spec(7)) is None
    store().put(plan(spec(7)))
    autolayout.export_plans(path)
    with autolayout.configure(cache_dir=tmp_path / "server", plans=path):
        assert store().get(spec(7)) == plan(spec(7))


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "pretty": lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).encode(),
    "bare list": lambda text: json.dumps(json.loads(text)["plans"]).encode(),
    "single plan": lambda text: json.dumps(json.loads(text)["plans"][0]).encode(),
    "concatenated": lambda text: (text + text).encode(),
    "quoted numbers": lambda text: re.sub(
        r'("version": ?|"threads":)(\d)', r'\1"\2"', text
    ).encode(),
    "utc offset": lambda text: text.replace('Z"', '+00:00"').encode(),
    "fp32": lambda text: text.replace("float32", "fp32").encode(),
    "torch.float32": lambda text: text.replace("float32", "torch.float32").encode(),
    "Float32": lambda text: text.replace("float32", "Float32").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_bundle_as_people_save_it_reads_like_the_clean_one(tmp_path, form):
    path = write_bundle(tmp_path / "plans.json", [plan()])
    path.write_bytes(SAVED[form](path.read_text()))
    with autolayout.configure(plans=path):
        assert store().get(spec()) == plan()
    autolayout.import_plans(path)
    assert store().get(spec()) == plan()


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "is empty"),
        (b'{"format": "autolayout-bundle", "version": 1, "plans": [', "ends too early"),
        (b'{"format": "autolayout-bundle", "version": 1}', '"plans" is missing'),
        (b'{"format": "autolayout-bundle", "version": 1, "plans": 3}', 'field "plans"'),
        (b'{"plans": [], "plans": []}', "appears twice"),
        (b'{"plans": [\n<<<<<<< HEAD\n', "line 2, column 1: not valid JSON: a merge conflict"),
        (b'[{"equation": "ii", "shapes": [[2, 2]]}]', "it is a workload"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x80\x04\x95pickle", "not UTF-8"),
        pytest.param(b"[" * 1_000_000, "64 levels", id="deep list"),
        pytest.param(b'{"a":' * 100_000, "64 levels", id="deep object"),
    ],
)
def test_a_wrong_file_is_named_and_changes_nothing(tmp_path, cache_dir, content, cause):
    (path := tmp_path / "wrong.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"wrong\.json") as error:
        autolayout.import_plans(path)
    assert cause in str(error.value)
    assert not cache_dir.exists()


def test_the_limits_refuse_before_reading(path, monkeypatch):
    monkeypatch.setattr(format, "MAX_PLANS", 2)
    with pytest.raises(ValueError, match="holds 3 plans; the limit is 2"):
        autolayout.import_plans(path)
    os.truncate(path, format.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="larger than the limit of 256 MiB"):
        autolayout.import_plans(path)


def test_wrong_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.json does not exist"):
        autolayout.import_plans(tmp_path / "absent.json")
    with pytest.raises(TypeError, match="path or a URL"):
        autolayout.export_plans(None)
    with pytest.raises(ValueError, match="Protocol not known"):
        autolayout.import_plans("nosuch://plans.json")


JUNK = [None, True, -1, 0, 2, 1e300, 10**30, "", "x", "\ud800", [], [[]], {}, {"a": 1}]


def mutate_value(data, generator):
    places = []

    def walk(value):
        if isinstance(value, dict | list):
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                places.append((value, key))
                walk(value[key])

    data = json.loads(data)
    walk(data)
    owner, key = generator.choice(places)
    if generator.random() < 0.25:
        del owner[key]
    else:
        owner[key] = copy.deepcopy(generator.choice(JUNK))
    return json.dumps(data).encode()


def mutate_bytes(data, generator):
    at, length = generator.randrange(len(data)), generator.choice([0, 1, 1, 5, len(data)])
    insert = generator.choice([b"", generator.randbytes(1), b"9", b'"', data[at : at + 30]])
    return data[:at] + insert + data[at + length :]


@pytest.mark.parametrize("mutate", [mutate_value, mutate_bytes])
def test_no_mutation_crashes_or_yields_a_plan_that_was_not_there(path, tmp_path, mutate):
    clean, generator, outcomes = path.read_bytes(), random.Random(1), set()
    originals = {entry.text for entry in format.parse_bundle(clean, "").check().entries}
    for number in range(200):
        path.write_bytes(mutate(clean, generator))
        restart()
        autolayout.configure(cache_dir=tmp_path / f"cache{number}", plans=[])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", autolayout.AutolayoutWarning)
            try:
                outcomes.add(autolayout.import_plans(path).added)
            except ValueError as error:
                assert "plans.json" in str(error)
                assert texts() == []
            imported = texts()
            with autolayout.configure(cache_dir=tmp_path / "empty", plans=path):
                # Read line by line, a bundle with broken syntax still yields its whole lines.
                assert set(imported) <= set(texts()) <= originals
    assert 2 in outcomes
