"""Makes a graph's plan from its layers' times."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from autolayout.engine.neighbours import ANY_DISTANCE, Nearby
from autolayout.engine.plan import NATIVE, Choice, Condition, Decision, Passing, Status, Trial
from autolayout.engine.spec.containers import tensors_in
from autolayout.engine.tuning.budget import Budget
from autolayout.engine.tuning.check import Distance
from autolayout.engine.tuning.float32 import in_float32, is_as_close
from autolayout.engine.tuning.race import MARGIN, Race
from autolayout.engine.tuning.timing import Candidate
from autolayout.errors import DeclinedError, UnfitPlanError, summary
from autolayout.graph import nodes
from autolayout.graph.call import GraphCall
from autolayout.graph.nodes import Node, UnsupportedError
from autolayout.graph.recipe import NAME, SOURCES, Recipe, kernels_of, names_of
from autolayout.graph.runs import runs_of, writes_parts
from autolayout.graph.search.layer_times import LayerTimes, Option
from autolayout.graph.search.layouts import on_captured_side
from autolayout.hardware.allocation import trim_heap
from autolayout.hardware.devices import backend_for
from autolayout.hardware.memory import is_out_of_memory
from autolayout.layers.convolution import copy_margin
from autolayout.program.windows import channels_last
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.support.interrupts import own
from autolayout.support.strides import follows, memory_order
from autolayout.targets.lookup import HOST, on_host, target_for
from autolayout.torch_api.dispatcher import without_autocast

_TRANSPOSING = 2.0  # Times as long as a straight copy.
_FROM_MEMORY = 3.0  # Likewise.
_IN_BANDS = 0.55  # At least this remains of a time that was measured with data in memory.
_ROUNDING = 1e-3  # In norm.
# The search has judged a plan's precision. Another bucket's check looks for a wrong program, and a
# run in float32 would make its request wait for as long as ten calls.
_ADOPTED_ROUNDINGS = 8


def decide(call: GraphCall, nearby: Nearby) -> Decision:
    guide = nearby.guide(ANY_DISTANCE)
    if guide is not None and guide.choice.strategy == NAME:
        with contextlib.suppress(UnfitPlanError):
            if _checked(call, guide.choice, _ADOPTED_ROUNDINGS) is None:
                return replace(guide, reason="the winner", trials=()).after_neighbour()
    times = LayerTimes(call)
    with without_autocast():
        options = {node: times.options(node) for node in call.graph.layers()}
    trials, fallback = [Trial(NAME, NAME, Status.WON)], None
    try:
        choice = _recipe(call, times, options, compiled=False).choice()
        if call.may_compile:
            recipe = _with_kernels(call, _recipe(call, times, options, compiled=True))
            choice, fallback = recipe.choice(), choice
    except UnsupportedError as error:
        return Decision(NATIVE, str(error))
    except UnfitPlanError as error:
        times.conditions.add(Condition(Passing.COMPILER, "kernels could not be built"))
        trials.append(Trial("compiled", NAME, Status.SKIPPED, reason=summary(error)))
    trim_heap()  # Else the trials' memory would add to that of the copies of weights.
    conditions = tuple(sorted(times.conditions, key=str))
    reason = "the fastest layers, with the copies between them"
    decision = Decision(choice, reason, tuple(trials), fallback, conditions)
    if not call.is_inner or (call.graph.is_step and call.graph.fuses):
        return _raced(call, decision)
    fault = _checked(call, choice)
    return decision if fault is None else Decision(NATIVE, f"its program failed a check: {fault}")


def _recipe(
    call: GraphCall, times: LayerTimes, options: dict[Node, list[Option]], compiled: bool
) -> Recipe:
    able = [node for node in options if any(writes_parts(x.choice.method) for x in options[node])]
    runs = runs_of(call.graph, times.sizes, able if compiled else ())

    def best(node: Node) -> Option:
        usable = [x for x in options[node][:-1] if compiled or not x.is_compiled]
        if compiled and any(x.is_in_place for x in usable):
            margin = copy_margin(math.prod(node.inputs[1].shape))
            usable = [replace(x, seconds=x.seconds * margin) if x.keeps_copy else x for x in usable]
        if node in runs:
            saved = _FROM_MEMORY * times.copying(node)
            usable = [_in_bands(x, saved) if writes_parts(x.choice.method) else x for x in usable]
        return min(usable or options[node], key=lambda option: option.seconds)

    def copy_seconds(node: Node) -> float:
        rank = len(node.form.shape) if node.form else 0
        if rank < 3 or times.captured_order(node) == channels_last(rank):
            return 0.0
        return _TRANSPOSING * math.prod(times.shape(node)) * times.seconds_per_element

    both = {x: (best(x).seconds, options[x][-1].seconds) for x in options if x.op.settings}
    captured = on_captured_side(call.graph, both, copy_seconds)
    layers = [(options[node][-1] if node in captured else best(node)).choice for node in options]
    return Recipe(tuple(layers), compiled)


def _in_bands(option: Option, saved: float) -> Option:
    return replace(option, seconds=max(option.seconds - saved, option.seconds * _IN_BANDS))


def _with_kernels(call: GraphCall, recipe: Recipe) -> Recipe:
    """It loads them. On the host, it also names those that only other sizes need."""
    if not on_host(call.device):
        target_for(call.device).load(call.program(recipe).kernels())
        return recipe
    names = []
    for node in call.graph.nodes:
        if type(node.op) in SOURCES:
            names.append((SOURCES[type(node.op)], 0, 0, "", ""))
        elif type(node.op) in nodes.ATTENTIONS and type(node.shape[-1]) is int:
            names.append(("attention", node.shape[-1], 0, "", ""))
    kernels = call.program(recipe).kernels() | HOST.named_kernels(names)
    recipe = replace(recipe, kernels=names_of(kernels))
    HOST.load(kernels_of(recipe.choice()))
    return recipe


def _rivals(call: GraphCall, choice: Choice) -> tuple[Callable[[], Any], Callable[[], Any]] | None:
    """Two ways to run a graph: as it was captured, and by `choice`, if that has a program.

    Their runs are part of the real call, and share its random numbers: see `graph.once`.
    """
    if (program := call.bind(choice)) is None:
        return None

    @torch.no_grad()
    def plain() -> Any:
        return _without_writes(call, call.plain)

    @torch.no_grad()
    def ours() -> Any:
        return _without_writes(call, lambda *args: program(args))

    return plain, ours


def _without_writes(call: GraphCall, run: Callable[..., Any]) -> Any:
    """It runs on copies of the inputs that it writes to, and those then count as results."""
    args, written = list(call.args), call.graph.written
    for at in written:
        args[at] = torch.empty_strided(
            args[at].shape, args[at].stride(), dtype=args[at].dtype, device=call.device
        ).copy_(args[at])
    return (*run(*args), *(args[at] for at in written))


def _checked(call: GraphCall, choice: Choice, roundings: int = 1) -> str | None:
    """How a choice differs from the graph as it was captured. If not at all, it makes the call."""
    if call.is_trial or (rivals := _rivals(call, choice)) is None:
        return None
    try:
        plain, ours = (run() for run in rivals)
    except DeclinedError:  # These values say nothing about the plan.
        return None
    if (fault := _fault(call, plain, ours, roundings)) is None and not call.graph.written:
        call.made = ours
    return fault


def _raced(call: GraphCall, decision: Decision) -> Decision:
    """Under `torch.compile` and for a step, no `dispatch` checks and times the whole."""
    if (rivals := _rivals(call, decision.choice)) is None:
        return decision
    plain, ours = rivals
    race: Race[Choice] = Race(backend_for(call.device).seconds, Budget(0.1), on_host(call.device))
    try:
        made = plain(), ours()
    except DeclinedError:  # These values say nothing about the plan.
        return decision
    race.enter(Candidate("native", "native", NATIVE, plain, True))
    race.enter(candidate := Candidate(NAME, NAME, decision.choice, ours))
    race.check(candidate, lambda: _fault(call, *made))
    race.run_final()
    verdict = race.decide(MARGIN).decision(lambda each: each.payload)
    return replace(verdict, fallback=decision.fallback).under(*decision.conditions)


def _fault(call: GraphCall, plain: Any, ours: Any, roundings: int = 1) -> str | None:
    """Results that differ by more `roundings` of 16 bits are both compared with float32's."""
    halves = [x for x in HALF_DTYPES if any(node.dtype == x for node in call.graph.nodes)]
    rounding = max([_ROUNDING, *(roundings * torch.finfo(dtype).eps for dtype in halves)])
    exact = functools.cache(lambda: _in_float32(call) if halves else [])
    for at, (want, got) in enumerate(zip(tensors_in(plain), tensors_in(ours), strict=True)):
        is_inexact = want.is_floating_point() or want.is_complex()
        is_far = is_inexact and want.numel() and Distance.of(got, want).norm > rounding
        if is_far and not (exact() and is_as_close(got, want, exact()[at])):
            return "its values differ"
        if not follows(got, memory_order(want)):  # Torch's fake kernels do not always tell.
            return "its strides differ"
    return None


def _in_float32(call: GraphCall) -> list[torch.Tensor]:
    """The results of the graph as it was captured. None, if one of its operators needs 16 bits."""
    try:
        with torch.no_grad(), in_float32():
            return tensors_in(_without_writes(call, call.plain))
    except own(Exception) as error:
        if is_out_of_memory(error):
            raise
        return []
