import copy
import functools
import json
import operator

import jsonschema
import pytest

import autolayout
from autolayout.cli.workload.schema import schema
from autolayout.engine.store import records
from autolayout.engine.store.records import FORMAT_VERSION
from tests.engine.store.samples import ROOT, store

FOLDER = ROOT / "cache_schema"
SAMPLES = [FOLDER / f"bundle.v{version}.sample.json" for version in range(1, FORMAT_VERSION + 1)]


def load(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_the_schema_of_a_workload_matches_its_model():
    assert load(FOLDER / "workload.v1.schema.json") == schema()


def places(value, path=()):
    """The path of everything in a record, outside its recipes."""
    if isinstance(value, dict | list) and "recipe" not in path:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from [(*path, key), *places(value[key], (*path, key))]


def test_the_reader_takes_exactly_the_records_that_the_schema_does():
    checker = jsonschema.Draft202012Validator(load(FOLDER / "plan.v1.schema.json"))
    verdicts, absent = [], object()
    for record in load(SAMPLES[0])["plans"]:
        for *path, last in [*places(record), ("extra",), ("machine", "extra"), ("replaces",)]:
            for junk in (absent, None, -1, 2.5, 2**64, 7, "text", "full", [], {}):
                changed = copy.deepcopy(record)
                holder = functools.reduce(operator.getitem, path, changed)
                if junk is not absent:
                    holder[last] = junk
                elif isinstance(holder, list) or last in holder:
                    del holder[last]
                try:
                    taken = bool(records._validated(changed))
                except records.RecordError:
                    taken = False
                assert taken == checker.is_valid(changed), (path, last, junk)
                verdicts.append(taken)
    assert 100 < sum(verdicts) < len(verdicts) - 100


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_the_sample_of_every_version_opens_and_loses_nothing(sample, tmp_path):
    imported = autolayout.import_plans(sample)
    assert (imported.added, imported.refused) == (len(load(sample)["plans"]), [])
    assert {entry.plan().spec.kind for entry in store().entries()} == {"einsum", "dispatch"}
    autolayout.export_plans(tmp_path / "again.json")
    assert load(tmp_path / "again.json")["plans"] == load(sample)["plans"]


def test_the_schemas_accept_the_samples_and_reject_a_wrong_field():
    bundle, plan = load(SAMPLES[0]), load(FOLDER / "plan.v1.schema.json")
    jsonschema.validate(bundle, load(FOLDER / "bundle.v1.schema.json"))
    jsonschema.validate(bundle["plans"][0], plan)
    workload = load(FOLDER / "workload.v1.schema.json")
    jsonschema.validate(load(ROOT / "benchmarks/cases/einsum.json"), workload)
    for wrong, against in (
        ({**bundle["plans"][0], "effort": 3}, plan),
        ([{"shapes": 1}], workload),
    ):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, against)
