"""Plans of earlier releases name strategies, and whole operators, that are no longer tuned."""

import torch
from click.testing import CliRunner

import autolayout
from autolayout.cli import main
from autolayout.operators.log import OperatorLog, line_of
from autolayout.operators.rules.moved_axis import moved_axis
from autolayout.operators.table import TABLE
from autolayout.support.tables import forget_bindings
from tests.marks import needs_compiler


@needs_compiler
def test_such_a_plan_is_found_and_gives_the_plain_result(prefer, monkeypatch):
    x = torch.randn(300, 200)
    prefer("moved_axis")
    with monkeypatch.context() as earlier, autolayout.patch(operators=True):
        earlier.setitem(vars(TABLE["max.dim"]), "strategies", (moved_axis(has_indices=True),))
        x.max(0)
    forget_bindings()
    with autolayout.configure(mode="strict"), autolayout.patch(operators=True):
        got = (log := OperatorLog()).record(lambda: x.max(0))
    (found,) = log.plans.values()
    assert (found.source, found.decision.choice.strategy) == ("cache", "moved_axis")
    assert ": native, since" in line_of(found) and all(map(torch.equal, got, x.max(0)))
    for gone in (None, "max.dim"):
        monkeypatch.delitem(TABLE, gone, raising=False)
        for command in ("list", "build"):
            done = CliRunner().invoke(main, ["cache", command])
            assert done.exit_code == 0 and not done.stderr, done.output
