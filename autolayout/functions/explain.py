"""The report of a dispatched call that has just been made."""

from dataclasses import replace

from torch import nn

from autolayout.engine.dispatcher import Resolution
from autolayout.engine.plan import NATIVE, Cause, Choice, Decision, Passing, Source
from autolayout.engine.report import Report
from autolayout.functions.callee import CallSpec
from autolayout.functions.options import Function
from autolayout.functions.runtime.guard import GuardedRun, after_drop
from autolayout.functions.strategies import compiled, graph, operators, untried
from autolayout.graph.log import GraphLog
from autolayout.operators.log import OperatorLog, line_of, weight_details

_CAPTURING = (graph.NAME, compiled.NAME)


def report_of(
    described: CallSpec, found: Resolution[Function], log: OperatorLog, graphs: GraphLog
) -> Report:
    run, decision = found.bound, found.decision
    has_operators = decision.choice.strategy == operators.NAME
    if isinstance(run, GuardedRun) and run.dropped:
        decision = after_drop(run.dropped)
    elif isinstance(run, GuardedRun) and run.stood_down:
        reason = f"{decision.choice.strategy} stands down for this call, since {run.stood_down}"
        decision = Decision(NATIVE, reason)
    elif decision.choice.strategy in _CAPTURING and graphs.outcome and not graphs.outcome.graphs:
        strategy = decision.choice.strategy
        has_operators = strategy == graph.NAME and bool(log.plans)
        reason = f"{strategy} stands down for this call, since {graphs.outcome.why_no_graph()}"
        decision = Decision(Choice(operators.NAME) if has_operators else NATIVE, reason)
    elif has_operators and not log.plans and decision.cause is Cause.LEFT_ALONE:
        decision = replace(decision, choice=NATIVE)  # This call met nothing to tune.
    report = Report.of(found.spec, found.source, decision)
    weights = log.weights
    if decision.choice.strategy == graph.NAME:
        report.details.update(graphs.details())
        weights = weights | graphs.weights
    elif has_operators and log.plans:
        report.details["operators"] = [line_of(each) for each in log.plans.values()]
    if decision.choice.strategy in _CAPTURING and graphs.refusals():
        report.details["not captured"] = graphs.refusals()
    if "layers" in report.details or "operators" in report.details:
        report.details.update(weight_details(list(weights.values()), _parameter_names(described)))
    was_dropped = any(condition.kind is Passing.GUARD for condition in found.decision.conditions)
    newer = untried(described.callee, found.decision)
    if found.source is Source.CACHE and newer and not was_dropped:
        names = " and ".join(f'"{name}"' for name in newer)
        report.details["older plan"] = f'it predates {names}; the mode "retune" tries them all'
    return report


def _parameter_names(described: CallSpec) -> dict[int, str]:
    modules = described.arguments.modules or [
        value for value in described.call.args if isinstance(value, nn.Module)
    ]
    return {id(x): name for module in modules for name, x in module.named_parameters()}
