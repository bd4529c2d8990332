import json
import os
import random

import pytest
import torch

from autolayout.cli.workload import case as limits
from autolayout.cli.workload.case import Case, read_workload
from autolayout.cli.workload.running import make_operands
from tests.engine.store.samples import ROOT

CASE = {"name": "größe", "equation": "ij,jk->ik", "shapes": [[4, 8], [8, 2]], "dtype": "float32"}
TEXT = json.dumps([CASE], indent=1, ensure_ascii=False)

SAVED = {
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 without a mark": TEXT.encode("utf-16-le"),
    "single case": json.dumps(CASE).encode(),
    "wrapped": json.dumps({"$schema": "workload.v1.schema.json", "cases": [CASE]}).encode(),
    "capital keys": TEXT.replace('"equation"', '"Equation"').encode(),
    "notes and nulls": json.dumps({**CASE, "_why": 1, "comment": "x", "threads": None}).encode(),
    "typed shapes": json.dumps({**CASE, "shapes": ["4x8", ["8", 2.0]]}).encode(),
    **{
        name: TEXT.replace("float32", name).encode()
        for name in ("fp32", "torch.float32", "Float32")
    },
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, form):
    (path := tmp_path / "work.json").write_bytes(SAVED[form])
    assert read_workload(path) == [Case(**CASE)]


def test_json_lines(tmp_path):
    (path := tmp_path / "work.jsonl").write_text(f"{json.dumps(CASE)}\n" * 2)
    assert read_workload(path) == [Case(**CASE)] * 2


def test_the_benchmarks_cases_read():
    path = ROOT / "benchmarks/cases/einsum.json"
    assert [case.name for case in read_workload(path)] == [
        case["name"] for case in json.loads(path.read_text())
    ]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"dtype": "float33"}, 'field "dtype": unknown dtype "float33"; valid: float32'),
        ({"shapes": None}, 'the field "shapes" is missing'),
        ({"shapes": None, "shape": [[4]]}, 'unknown field "shape"; did you mean "shapes"?'),
        ({"shapes": [[4, 8]]}, 'field "shapes": 1 given, but the equation has 2'),
        ({"shapes": [[4, 8], [9, 2]]}, """field "shapes[1]": label 'j' has size 8"""),
        ({"shapes": [[4, 8], [8]]}, 'field "shapes[1]": operand 1 has 1 dimensions'),
        ({"equation": "ii->i", "shapes": [[1, 3]]}, "\"shapes[0]\": label 'i' is repeated"),
        ({"equation": "ij,jk- >ik"}, 'field "equation"'),
        ({"shapes": [[4, -8], [8, 2]]}, 'field "shapes[0][1]"'),
        ({"shapes": [[4, 8.5], [8, 2]]}, 'field "shapes[0][1]"'),
        ({"shapes": [[True, 8], [8, 2]]}, 'field "shapes[0][0]"'),
        ({"equation": "ij,j2->i"}, """field "equation": operand 1 has the label '2'"""),
        ({"equation": "ij,jk->iz"}, "output label 'z' is in no operand"),
        ({"strides": [[8, 1]]}, 'field "strides": 1 given for 2 operands'),
        ({"strides": [None, [1]]}, 'field "strides[1]": 1 given for 2 dimensions'),
        ({"memory_limit": 0.8}, 'write "80%"'),
        ({"memory_limit": [1]}, 'field "memory_limit"'),
        ({"threads": 0}, 'field "threads"'),
        ({"autocast": "float64"}, 'field "autocast"'),
        ({"device": "cuda 0"}, 'field "device"'),
        ({"dtype": "int64", "requires_grad": True}, "int64 has no gradients"),
    ],
)
def test_a_fault_names_the_file_the_case_and_the_field(cli, workload, cache_dir, change, message):
    result = cli("tune", workload([CASE, {**CASE, **change}]), code=2)
    assert 'work.json: case 2 ("größe"): ' in result.stderr
    assert message in result.stderr
    assert not cache_dir.exists()


@pytest.mark.parametrize(
    "content, message",
    [
        (b"[]", "holds no cases"),
        (b"[3]", "case 1: should be an object"),
        (b'[{"equation": "i",\n}]', "remove the comma"),
        (b"[{'equation': 'i'}]", "double quotes"),
        (b'{"plans": []}', "is a bundle"),
        ('[{"name": "größe"}]'.encode("cp1252"), "save it as UTF-8"),
        pytest.param(b"[" * 100_000, "64 levels", id="deep"),
        pytest.param(b"[" + b"9" * 10_000 + b"]", "work.json", id="long number"),
        pytest.param(b"[" + b"0," * limits.MAX_CASES + b"0]", "limit is 20,000", id="many"),
    ],
)
def test_a_file_that_is_no_workload(cli, tmp_path, content, message):
    (path := tmp_path / "work.json").write_bytes(content)
    assert message in cli("tune", path, code=2).stderr


def test_a_missing_or_oversized_file(cli, workload, tmp_path):
    assert "absent.json does not exist" in cli("tune", tmp_path / "absent.json", code=2).stderr
    assert "directory" in cli("tune", tmp_path, code=2).stderr
    os.truncate(path := workload([CASE]), limits.MAX_BYTES + 1)
    assert "limit of 16 MiB" in cli("tune", path, code=2).stderr


def test_any_value_in_any_field_is_read_or_refused_by_name(workload):
    junk = [None, True, -1, 2.5, 10**400, "", "x", "\ud800", [], [None], [[1e30]], {}, {"a": []}]
    generator, refusals = random.Random(0), 0
    for _ in range(400):
        change = {generator.choice(list(Case.model_fields)): generator.choice(junk)}
        try:
            read_workload(workload([{**CASE, **change}]))
        except ValueError as error:
            assert "work.json: case 1" in str(error)
            assert next(iter(change)) in str(error), change
            refusals += 1
    assert refusals > 100


@pytest.mark.parametrize("dtype", ["bf16", "complex64", "int64", "bool"])
def test_operands_have_the_cases_layout_and_the_same_values_each_time(dtype):
    case = Case(
        equation="ij,ij,,k",
        shapes=[[4, 8], [4, 8], [], [0]],
        strides=[[0, 2], None, [], None],
        dtype=dtype,
    )
    state = torch.get_rng_state()
    operands = make_operands(case)
    assert [operand.stride() for operand in operands] == [(0, 2), (8, 1), (), (1,)]
    assert {operand.dtype for operand in operands} == {getattr(torch, case.dtype)}
    assert all(map(torch.equal, operands, make_operands(case)))
    assert torch.equal(torch.get_rng_state(), state)


def test_operands_that_need_gradients_are_leaves():
    operands = make_operands(Case(**CASE, requires_grad=[True, False]))
    assert [(o.requires_grad, o.is_leaf) for o in operands] == [(True, True), (False, True)]
