"""`explain` for an equation."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from autolayout.contraction.api import (
    can_take_blocks,
    contract,
    einsum,
    read_all,
    runnable,
    signature,
)
from autolayout.contraction.out import can_write_directly
from autolayout.contraction.planning.problem import Home, Operand, Problem
from autolayout.contraction.prepare import Unplanned, prepare
from autolayout.contraction.runtime.bound import Bound
from autolayout.contraction.runtime.chunks import Chunked
from autolayout.contraction.runtime.staged import Staged
from autolayout.engine.plan import NATIVE, Decision, Source
from autolayout.engine.report import Report
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.engine.spec.context import this_machine
from autolayout.hardware import devices
from autolayout.hardware.devices import CPU
from autolayout.targets import kept_memory
from autolayout.torch_api.modes import interception
from autolayout.units import format_bytes

_LISTED_STEPS = 40


def explain_einsum(equation: Any, *operands: Any, **keywords: Any) -> Report:
    valid = einsum.__kwdefaults__ or {}
    if unknown := keywords.keys() - valid.keys():
        raise TypeError(f"einsum has no option {min(unknown)!r}; valid: {', '.join(valid)}")
    text, tensors, options, out = read_all(equation, operands, **keywords)
    in_blocks = can_take_blocks(text, tensors, options, out)
    if signature(text, tensors, options, out) is None and not in_blocks:
        contract(text, tensors, options, out)
        return _left_to_torch(text, interception() or "an operand is not an ordinary dense tensor")
    direct = out if out is not None and can_write_directly(out, tensors) else None
    found = prepare(text, tensors, options, direct, contract, plans_meta=True)
    if isinstance(found, Unplanned):
        contract(text, tensors, options, out, None if in_blocks else found.run)
        return _left_to_torch(text, found.reason)
    bound, report = found.bound, found.report()
    call = functools.partial(
        contract, text, tensors, options, out, runnable(bound, tensors, options)
    )
    measured = {} if tensors[0].is_meta else _measure(call, bound, allocates_result=direct is None)
    if bound.recipe.split and report.winner != "compiled":
        # The plan of a bucket may need chunks only at these sizes, or for these ranks.
        report = replace(report, winner="chunked")
    return replace(report, details={**report.details, **_planned(bound), **measured})


def _left_to_torch(equation: Any, reason: str) -> Report:
    spec = ArgumentSpec("einsum", str(equation), (), this_machine(CPU), str(equation))
    return Report.of(spec, Source.UNTUNED, Decision(NATIVE, reason))


def _planned(bound: Bound) -> dict[str, Any]:
    problem, runner = bound.binder.problem, bound.runner
    steps = list(map(str, runner.steps)) or [f"torch.einsum({problem.equation.name!r})"]
    if len(steps) > _LISTED_STEPS:
        steps = [f"{count} x {name}" for name, count in Counter(steps).most_common()]
    details: dict[str, Any] = {"steps": steps}
    if len(bound.recipe.path) > 1:
        details["path"] = bound.recipe.path
    if isinstance(runner, Staged):
        details["scratch_file_bytes"] = runner.scratch.nbytes()
    if pieces := bound.recipe.pieces:
        details["pieces"] = {problem.equation.as_typed(x): size for x, size in pieces.items()}
    if isinstance(runner, Chunked):
        names = [f"operand {i}" for i in range(len(problem.operands))] + ["result"]
        places = zip(names, problem.wholes, strict=True)
        details["device"] = str(problem.device)
        details["placement"] = [f"{name} {_place(problem, x, runner.split)}" for name, x in places]
        details["split"] = {problem.equation.as_typed(x): n for x, n in runner.split.items()}
        details["chunks"] = runner.count
    return {**details, "predicted_peak_bytes": runner.peak_bytes}


def _place(problem: Problem, whole: Operand, split: dict[str, int]) -> str:
    where = "in a mapped file" if whole.mapped else f"on {whole.device}"
    if whole.grain is not None:
        where = "converted as it is used" if whole.converted else Home.STORED.value
    block = whole.cut(split)
    if problem.home(whole) is Home.LOCAL:
        return where
    if block.shape == whole.shape:
        return f"{where}, kept whole on {problem.device}"
    return f"{where}, streamed in blocks of {format_bytes(block.nbytes())}"


def _measure(call: Callable[[], Tensor], bound: Bound, allocates_result: bool) -> dict[str, Any]:
    problem = bound.binder.problem
    kept_memory.release()  # So that it is allocated, and counted, in this call.
    backend, times = devices.backend_for(problem.device), []
    peak = backend.peak_bytes(lambda: times.append(backend.seconds(call)))
    if peak is not None and allocates_result and problem.result.device == problem.device:
        peak = max(peak - problem.result.nbytes(), 0)
    measured: dict[str, Any] = {"measured_peak_bytes": peak}
    if isinstance(bound.runner, Chunked):
        traffic = bound.runner.traffic
        measured["moved_bytes"] = traffic.nbytes
        measured["transfer_seconds"] = traffic.seconds
        measured["compute_seconds"] = max(times[0] - traffic.seconds, 0.0)
    return measured
