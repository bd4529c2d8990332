"""Tune in one place and serve in another, through the public functions."""

import json

import jsonschema
import pytest
import torch

import autolayout
from autolayout.engine.tuning.race import Race
from tests.engine.store.samples import ROOT


def explain(a, b):
    return autolayout.explain("bij,bjk->bik", a, b)


@pytest.fixture
def operands():
    autolayout.configure(effort="quick")
    return torch.rand(32, 64, 64).permute(2, 0, 1), torch.rand(64, 64, 8)


def test_a_strict_server_gives_the_builders_bits_and_times_nothing(operands, tmp_path, monkeypatch):
    built = autolayout.einsum("bij,bjk->bik", *operands)
    autolayout.export_plans(tmp_path / "plans.json")
    assert str(tmp_path) not in (tmp_path / "plans.json").read_text()
    monkeypatch.setattr(Race, "enter", lambda *_: pytest.fail("a candidate was timed"))
    autolayout.configure(
        cache_dir=tmp_path / "server", mode="strict", plans=tmp_path / "plans.json"
    )
    assert torch.equal(autolayout.einsum("bij,bjk->bik", *operands), built)
    with pytest.raises(autolayout.PlanMissError, match="dtype is float64 here and float32 there"):
        explain(*(operand.double() for operand in operands))
    assert not (tmp_path / "server").exists()


def test_an_import_reaches_calls_that_already_missed(operands, tmp_path):
    explain(*operands)
    autolayout.export_plans(tmp_path / "plans.json")
    autolayout.configure(cache_dir=tmp_path / "server", mode="frozen")
    assert explain(*operands).source == "untuned"
    assert autolayout.import_plans(tmp_path / "plans.json").fit == 1
    assert explain(*operands).source == "cache"


def test_a_frozen_block_finds_what_was_tuned_since_the_last_one(operands):
    sources = []
    for mode in ("frozen", "tune", "frozen"):
        with autolayout.configure(mode=mode):
            sources.append(explain(*operands).source)
    assert sources == ["untuned", "tuned", "cache"]


def test_every_plan_of_a_bundle_matches_the_schema(operands, tmp_path):
    explain(*operands)
    autolayout.dispatch(torch.matmul)(*operands)
    autolayout.export_plans(tmp_path / "plans.json")
    data = json.loads((tmp_path / "plans.json").read_text())
    jsonschema.validate(data, json.loads((ROOT / "cache_schema/bundle.v1.schema.json").read_text()))
    assert [record["kind"] for record in data["plans"]] == ["dispatch", "einsum", "operator"]
