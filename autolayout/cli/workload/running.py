"""Tuning one case of a workload."""

import time
from dataclasses import dataclass

import torch

import autolayout
from autolayout.cli.timings import Timings
from autolayout.cli.workload.case import Case
from autolayout.cli.workload.operands import autocast_of, call_options, make_operands, threads_of
from autolayout.dispatcher import BUSY, forget_tuning_counts
from autolayout.errors import summary
from autolayout.plan import Trial
from autolayout.report import Report
from autolayout.tuning.noise import noise_like

_BUSY_SECONDS = 600.0


@dataclass(frozen=True)
class Outcome:
    """What became of a case. `source` is a report's, or `"failed"`."""

    number: int
    name: str
    equation: str
    source: str
    reason: str
    winner: str | None = None
    plain_seconds: float | None = None
    winner_seconds: float | None = None
    gain: float | None = None
    tuning_seconds: float = 0.0


def tune_case(number: int, case: Case) -> Outcome:
    """Give a case its plans. One that fails must not cost the cases after it theirs."""
    before = autolayout.stats().tuning_seconds
    forget_tuning_counts()
    try:
        with threads_of(case):
            report = explain_case(case)
    except Exception as error:
        return Outcome(number, case.name, case.equation, "failed", summary(error))
    if report.reason == BUSY:
        return Outcome(number, case.name, case.equation, "failed", BUSY)
    trials = (
        Trial(row["candidate"], row["strategy"], row["status"], row["seconds"])
        for row in report.rows()
    )
    timings = Timings.of(trials, report.winner)
    return Outcome(
        number,
        case.name,
        case.equation,
        report.source,
        report.reason,
        report.winner,
        timings.plain,
        timings.winner,
        timings.gain,
        autolayout.stats().tuning_seconds - before,
    )


def explain_case(case: Case) -> Report:
    """Make the case's call, and its backward calls, as the current mode would."""
    operands, options = make_operands(case), call_options(case)
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        with autocast_of(case):
            report = autolayout.explain(case.equation, *operands, **options)
        if report.reason != BUSY or time.monotonic() > deadline:
            break
        time.sleep(1.0)
    if any(case.gradients()):
        with autocast_of(case):
            result = autolayout.einsum(case.equation, *operands, **options)
        wanted = [operand for operand in operands if operand.requires_grad]
        for gradient in _usual_gradients(result):
            torch.autograd.grad(result, wanted, gradient, retain_graph=True)
    return report


def _usual_gradients(result: torch.Tensor) -> list[torch.Tensor]:
    """Backward has a spec for each layout of the gradient: the result's, row-major, a sum's."""
    like_result = noise_like(torch.empty_like(result), seed=0)
    gradients = (like_result, like_result.contiguous(), result.new_ones(()).expand(result.shape))
    return list({gradient.stride(): gradient for gradient in gradients}.values())
