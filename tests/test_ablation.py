"""The ablation benchmark has a case for all that it must judge, and compares the right times."""

import torch

from benchmarks.ablation import graphs, operators
from benchmarks.ablation.setups import without_compiler
from benchmarks.cases.operators import CASES


def test_every_strategy_of_every_operator_has_a_case():
    assert operators.uncovered() == []


def test_a_strategy_without_a_case_is_found(monkeypatch):
    monkeypatch.setattr(operators, "TABLE", {"mm": operators.TABLE["mm"]})
    monkeypatch.delitem(CASES["mm"], "int64")
    assert operators.uncovered() == [("mm", "float64")]


def test_a_gain_is_over_the_best_other_candidate():
    gains = dict(operators.gains_of({"plain": 8.0, "packed": 2.0, "onednn": 4.0}, "case"))
    assert gains == {"packed": (2, 4, "onednn", "case"), "onednn": (0.5, 2, "packed", "case")}


@torch.no_grad()
def test_a_block_is_read_and_run_without_each_fusion_that_it_meets():
    variants = graphs.Variants("minilm_query")
    fused = {
        name: [" + ".join(layer.fused) for layer in captured.graph.layers()]
        for name, captured in variants.graphs.items()
    }
    assert fused[graphs.WHOLE] == ["3 projections", "linear + add", "linear + gelu", "linear + add"]
    assert fused["residual"] == ["3 projections", "linear", "linear + gelu", "linear"]
    assert fused["joined siblings"][:3] == ["linear"] * 3
    assert {"activation", "norm kernel", "attention kernel"} <= fused.keys()
    assert not {"batch norm", "padding", "pool kernel"} & fused.keys()
    with without_compiler():
        assert variants.times(list(fused), seconds=0.01).keys() == fused.keys()
