"""Tuning a `dispatch` call: the real call under the probe, then, if it may run again, a race."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import (
    NATIVE,
    Cause,
    Choice,
    Condition,
    Decision,
    Passing,
    Skip,
    Status,
    Trial,
)
from autolayout.engine.provisional import OUT_OF_MEMORY
from autolayout.engine.recipes import parse_recipe
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.engine.spec.containers import leaves, tensors_in
from autolayout.engine.tuning.budget import Budget
from autolayout.engine.tuning.peaks import result_bytes
from autolayout.engine.tuning.timing import Candidate
from autolayout.errors import UnfitPlanError, summary, warn_once
from autolayout.functions.callee import CallSpec
from autolayout.functions.effects.facts import facts_of
from autolayout.functions.effects.findings import Findings
from autolayout.functions.effects.output_graph import OutputGraph
from autolayout.functions.effects.probe import Probe
from autolayout.functions.effects.shrinking import shrinkings
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.required_copies import (
    OnCopies,
    contiguous_steps,
    is_stride_error,
    rest_of,
)
from autolayout.functions.search.adoption import adopt
from autolayout.functions.search.backward import Backward
from autolayout.functions.search.candidates import Candidates, Draft
from autolayout.functions.search.nearby import (
    is_unguarded_graph,
    keeps_losing,
    likely_winners,
    winners_of,
    without_integers,
)
from autolayout.functions.search.reference import Checker
from autolayout.functions.search.room import Room, ShrunkenRoom
from autolayout.functions.search.stride_errors import ON_COPIES, start_on_copies
from autolayout.functions.strategies import (
    NATIVE_STRATEGY,
    compiled,
    graph,
    operators,
    strategies_of,
)
from autolayout.functions.strategies.copying import Orders
from autolayout.functions.strategies.strategy import Evidence, Proposal, Strategy
from autolayout.hardware.memory import is_out_of_memory
from autolayout.operators import interception
from autolayout.operators.log import OperatorLog
from autolayout.support.interrupts import finishing, own, suppress
from autolayout.targets.lookup import target_for
from autolayout.torch_api.features import OPERATORS
from autolayout.torch_api.tensors import is_ordinary_tensor, next_node_number
from autolayout.units import format_bytes

_OPERATORS = Choice(operators.NAME)
_SET_UP = Condition(Passing.STATE, "the change may be a one-time set-up")
_REMEDY = "It is tuned once a call changes nothing; if every call does, dispatch only its pure part"

# By effort, a race may cost so many plain calls, and so many seconds more.
_ALLOWANCES = {"quick": (8, 0.06), "normal": (11, 0.11), "full": (60, 2.0)}
_SHRUNKEN_SECONDS = 1.0
_ENTRY_SHARE = 0.6  # Of the budget. The rest is for telling the close ones apart.
# No copy is faster than this, with its guard; a shorter call cannot gain from one.
_COPY_SECONDS = 1.5e-5


class Tuner:
    candidates: Candidates

    def __init__(
        self, described: CallSpec, effort: str, hints: Sequence[Choice], nearby: Nearby
    ) -> None:
        self.room = Room(described)
        self._described = described
        self._callee = described.callee
        self._strategies = strategies_of(described.callee)
        options = described.callee.options
        self._has_operators = options.allows(operators.NAME) and not OPERATORS.obstacle()
        self._effort = effort
        neighbours = [] if hints else list(nearby)
        winners = likely_winners(nearby) if neighbours else []
        # Only a race measures a candidate's memory, so nothing is adopted under a limit.
        first = self._strategies.get(winners[0].strategy) if winners else None
        self._to_adopt = first if first and first.tunes and described.allowed is None else None
        # A size of 1 may hide strides that the function cannot take. It also changes the strides
        # that torch's kernels give, and Dynamo captures anew for it.
        self._alike = [
            x.decision for x in neighbours if _strides(x.spec) == _strides(described.spec)
        ]
        if not options.allows("native"):  # The user wants the others tried.
            neighbours, winners = [], []
        self._likely, self._hints = winners, hints or winners
        self._losing = {
            x for x, strategy in self._strategies.items() if keeps_losing(strategy, neighbours)
        } - {"native"}
        self._graph_has_won = any(
            x.strategy == graph.NAME for each in neighbours for x in winners_of(each.decision)
        )
        self._has_graph = self._keeps_state = False
        self._tried: list[Orders] = []

    def decide(self) -> Decision:
        """Each small position in a cache is a spec of its own, and takes the graph of the first."""
        key, known = without_integers(self._described.spec), self._callee.graphs_with_state
        if (decision := known.get(key)) and self._described.allowed is None:
            return decision
        decision = self._decide()
        if self._keeps_state and is_unguarded_graph(decision.choice) and not decision.conditions:
            is_raced = decision.cause is not Cause.LEFT_ALONE
            known.remember(
                key, replace(decision, trials=()).after_neighbour() if is_raced else decision
            )
        return decision

    def _decide(self) -> Decision:
        described, callee, call = self._described, self._callee, self._described.call
        if described.opaque:
            reason = f"it takes a {described.opaque}, which a spec cannot see into"
            is_step = graph.may_step(described, self._effort, None) or self._is_fusable_step()
            return _as_step(self._left_alone(reason, True), is_step)
        if described.allowed is not None and described.plain_need is None:
            message = f"the memory of {callee.name} cannot be predicted, so it is not limited"
            warn_once(("unpredictable", described.spec.target), message)
        if not described.plain_fits():
            return self._decide_on_shrunken_inputs()
        if self._needs_only_programs():
            reason = "the winner, with each of its graphs checked once"
            return Decision(Choice(graph.NAME), reason).after_neighbour()
        if self._losing and (decision := self._without_a_race()):
            return decision
        strided = bool(contiguous_steps(call))
        if callee.options.contiguous_only and strided and (decision := start_on_copies(described)):
            return decision
        probe = Probe(callee.function, call, described.backend)
        if obstacle := probe.obstacle():
            return self._left_alone(obstacle, True)
        first_node, findings = next_node_number(), probe.findings
        try:
            result = self._probed(probe)
        except own(RuntimeError) as error:
            may_go_on = strided and is_stride_error(error) and not findings.effect
            if not may_go_on or (rest := rest_of(callee, call)) is None:
                raise
            if findings.buffers:
                call.made.append(rest.apply(OnCopies(callee)))
            return Decision(ON_COPIES, "the plain call fails on these strides")
        has_graph = any(tensor.requires_grad for tensor in tensors_in(result))
        self._keeps_state = findings.keeps_state and not has_graph
        if findings.effect or findings.has_state:
            call.made.append(result)
        if findings.has_grave_effect or (findings.effect and findings.is_fragile):
            return self._after_effect(findings)
        if findings.has_state and findings.branches:
            reason = "values steer it, and each trial would have other random numbers or buffers"
            return self._left_alone(reason, findings.has_long_operators)
        if findings.is_fragile and findings.branches:
            findings.layout_matters = "values steer it, and a run could not be stopped midway"
        # A float, such as a dropout rate, can steer the function as a tensor's value can.
        findings.branches |= described.arguments.has_varying_numbers
        if findings.draws and findings.branches:
            findings.layout_matters = "it draws random numbers, which depend on the layout"
        checker = Checker(described, probe, Backward.of(result, call, first_node))
        held = result_bytes(result)
        is_pure = not (has_graph or findings.has_state or findings.effect)
        del result
        decide = functools.partial(self._decide_at_full_size, checker, held, has_graph, is_pure)
        return finishing(decide, checker.sandbox.give_back)

    def _is_fusable_step(self) -> bool:
        """For a call that takes an object, such as the state of a simulation. It makes the call."""
        described, call = self._described, self._described.call
        has_arrays = any(issubclass(type(x), np.ndarray) for x in leaves((call.args, call.kwargs)))
        is_usual = not has_arrays and all(map(is_ordinary_tensor, call.tensors))
        if not (
            is_usual and described.allowed is None and graph.may_apply(described, self._effort)
        ):
            return False
        probe = Probe(self._callee.function, call, described.backend)
        call.made.append(self._probed(probe))
        return graph.may_step(described, self._effort, probe.findings)

    def _needs_only_programs(self) -> bool:
        """Whether a neighbour's `graph` has a capture that was checked, and serves these sizes.

        Its new programs are checked as they first run. That spares the probe, which takes as long
        as ten calls of a small model. A graph with gradients has no program.
        """
        is_graph = self._to_adopt is not None and self._to_adopt.name == graph.NAME
        was_checked = any(is_unguarded_graph(each.choice) for each in self._alike)
        return (
            is_graph
            and was_checked
            and not torch.is_grad_enabled()
            and not graph.obstacle(self._described)
        )

    def _after_effect(self, findings: Findings, is_long: bool = False) -> Decision:
        is_long |= findings.has_long_operators
        is_step = self._keeps_state and graph.may_step(self._described, self._effort, findings)
        remedy = f". {_REMEDY}" * (findings.may_be_set_up and not is_step)
        decision = self._left_alone(f"{findings.effect or ''}{remedy}", is_long)
        decision = decision.under(_SET_UP) if findings.may_be_set_up else decision
        return _as_step(decision, is_step)

    def _probed(self, probe: Probe) -> Any:
        """The real call. If it must not be repeated, it has to be what later calls will be."""
        function = self._callee.function
        if not self._has_operators:
            return probe.run(function)
        interception.install()
        log, first_node = OperatorLog(), next_node_number()
        cover = operators.cover_for(self._described)
        probe.cover = cover.noting if self._to_adopt or self._is_served() else cover
        result = log.record(lambda: probe.run(function))
        probe.findings.has_long_operators = log.has_met_any
        if log.has_met_any and (probe.findings.effect or probe.findings.has_state):
            interception.cover_backward(result, first_node, cover)
        return result

    def _is_served(self) -> bool:
        """A model in eval mode will most likely get a graph, and need no plans of operators."""
        modules = self._described.arguments.modules
        is_evaluating = (
            bool(modules) and not any(x.training for x in modules) and not torch.is_grad_enabled()
        )
        return is_evaluating and graph.may_apply(self._described, self._effort)

    def _left_alone(self, reason: str, may_have_long_operators: bool) -> Decision:
        """Operators are pure, so they are tuned in any function."""
        gets_operators = self._has_operators and may_have_long_operators
        return Decision(_OPERATORS if gets_operators else NATIVE, reason, cause=Cause.LEFT_ALONE)

    def _without_a_race(self) -> Decision | None:
        """The plain call, if all that could enter keeps losing. Nothing has to run for that."""
        anything = Evidence(Findings(has_long_operators=True), self._effort, False, math.inf, None)
        for name, strategy in self._strategies.items():
            if name not in self._losing and strategy is not NATIVE_STRATEGY:
                proposals = strategy.propose(self._described, anything)
                may_enter = any(proposal.refusal is None for proposal in proposals)
                if may_enter or strategy.compiles or strategy.tunes:
                    return None
        # Only a run shows a call's memory, and whether it takes these strides.
        is_strided = bool(contiguous_steps(self._described.call))
        takes_strides = any(map(_ran_plain, self._alike))
        if self._described.allowed is not None or (is_strided and not takes_strides):
            return None
        trials = [
            Trial(name, name, Status.SKIPPED, reason=Skip.KEEPS_LOSING)
            for name in sorted(self._losing)
        ]
        trials.insert(0, Trial("native", "native", Status.WON))
        return Decision(NATIVE, "nothing else is worth a trial", tuple(trials)).after_neighbour()

    def _decide_at_full_size(
        self, checker: Checker, held: int, has_graph: bool, is_pure: bool
    ) -> Decision:
        described, need = self._described, self._described.plain_need
        is_long = checker.probe.findings.has_long_operators
        self.room = Room(described, held)
        if need is not None and not self.room.has_space_for(need + held):
            self.room.wanted_bytes += held
            reason = (
                f"the limit of {format_bytes(described.allowed or 0)} leaves no room for trials"
            )
            return Decision(self._with_memory(Recipe(), need).choice("native"), reason)
        try:
            if seen := checker.trial_effect():
                return self._after_effect(seen, is_long)
            if has_graph:
                facts_of(described).graph = checker.read_graph()
        except own(Exception) as error:
            decision = self._left_alone(f"it fails in a trial ({summary(error)})", is_long)
            return decision.under(OUT_OF_MEMORY) if is_out_of_memory(error) else decision
        if self._to_adopt and (adopted := adopt(described, checker, self._to_adopt, is_pure)):
            return adopted
        calls, seconds = _ALLOWANCES[self._effort]
        self.candidates = Candidates(described, checker, budget := Budget(seconds))
        race = self.candidates.race
        if self.candidates.reference is None:
            return self._left_alone("it fails when it is run again", is_long).under(
                *race.conditions
            )
        # The warm-up may have paid for lazy set-up, so the budget rests on a proper sample.
        race.time_newcomers()
        plain = race.best_seconds()
        budget.seconds += calls * plain + max(budget.spent() - 3 * plain, 0.0)
        for hint in self._hints:
            if strategy := self._strategies.get(hint.strategy):
                self._enter_all(strategy, hint)
        if not self._hints:
            for name in sorted(self._losing):
                race.exclude(name, name, Skip.KEEPS_LOSING)
            self._race([x for name, x in self._strategies.items() if name not in self._losing])
        verdict = self.candidates.decide()
        if self._effort == "full" and verdict.winner and verdict.winner.is_compiled:
            with suppress(Exception):  # A call of another size would then be the plain one.
                checker.step(compiled.for_other_sizes(described, verdict.winner.payload.recipe))
        decision = verdict.decision(self._choice_of)
        return decision.after_neighbour() if self._likely else decision

    def _decide_on_shrunken_inputs(self) -> Decision:
        described, function = self._described, self._callee.function
        why = "its arguments cannot be shrunk for a trial"
        for shrinking in shrinkings(function, described.call, described.allowed or 0):
            small, first_node = shrinking.apply(described.call), next_node_number()
            probe = Probe(function, small, described.backend, rehearsal=True)
            try:
                result = probe.run(function)
                checker = Checker(described, probe, Backward.of(result, small, first_node))
                if checker.backward:
                    checker.graph = OutputGraph.of(tensors_in(result), small.tensors, first_node)
                del result
            except own(Exception) as error:
                why = f"it fails on shrunken arguments ({summary(error)})"
                continue
            self.room = ShrunkenRoom(described, checker, shrinking)
            return finishing(
                functools.partial(self._race_shrunken, checker), checker.sandbox.give_back
            )
        raise described.too_large(why)

    def _race_shrunken(self, checker: Checker) -> Decision:
        described = self._described
        seen = checker.probe.findings
        if effect := seen.effect or (checker.trial_effect() or seen).effect:
            raise described.too_large(f"no other candidate can be checked, since {effect}")
        self.candidates = Candidates(described, checker, Budget(_SHRUNKEN_SECONDS))
        if self.candidates.reference is None:
            raise described.too_large("it fails on shrunken arguments")
        self._admit(self.candidates.plain)
        self._race([strategy for strategy in self._strategies.values() if not strategy.copies])
        verdict = self.candidates.decide()
        if verdict.winner is None:
            others = [f"{t.name}: {t.reason}" for t in verdict.trials if t.name != "native"]
            raise described.too_large("; ".join(["no other candidate fits", *others]))
        reason = "the fastest that fits the memory limit, checked and timed on shrunken arguments"
        return replace(verdict.decision(self._choice_of), reason=reason)

    def _race(self, strategies: list[Strategy]) -> None:
        """Compiling is dear, so it comes last, when the time to beat is known."""
        for compiles in (False, True):
            for strategy in strategies:
                if strategy.compiles == compiles:
                    self._enter_all(strategy)
            self.candidates.race.run(seconds=self.candidates.budget.left() / 2, rounds=3)
            if not compiles:
                self._combine_leaders()

    def _combine_leaders(self) -> None:
        """Copies of different arguments that each gain may gain more together."""
        ahead = itertools.takewhile(lambda c: not c.is_plain, self.candidates.race.standings())
        leaders = [each.payload for each in ahead if each.payload.recipe.copies]
        merged = {x: order for each in leaders[::-1] for x, order in each.recipe.copies.items()}
        names = {leader.strategy.name for leader in leaders}
        strategy = self._strategies.get(names.pop() if len(names) == 1 else "reordered")
        if merged and strategy and self.candidates.budget.left() > 0:
            self._enter_all(strategy, Recipe(merged).choice(strategy.name))

    def _enter_all(self, strategy: Strategy, hint: Choice | None = None) -> None:
        """Enter a strategy's candidates or, given a hint, only that one."""
        race, checker = self.candidates.race, self.candidates.checker
        findings, needs_grad = checker.probe.findings, bool(checker.backward)
        try:
            hinted = None if hint is None else parse_recipe(Recipe, hint)
            evidence = Evidence(findings, self._effort, needs_grad, race.best_seconds(), hinted)
            for proposal in strategy.propose(self._described, evidence):
                if proposal.recipe.copies not in self._tried:
                    self._enter(strategy, proposal, is_hinted=hint is not None)
        except UnfitPlanError as error:
            race.exclude(strategy.name, strategy.name, str(error), Status.REJECTED)

    def _enter(self, strategy: Strategy, proposal: Proposal, is_hinted: bool) -> None:
        race, budget, recipe = self.candidates.race, self.candidates.budget, proposal.recipe
        if recipe.copies:
            self._tried.append(recipe.copies)
        if proposal.condition is not None:
            race.conditions.add(proposal.condition)
        if (reason := proposal.refusal) is None:
            draft = Draft(proposal.name, strategy, recipe, strategy.bind(self._described, recipe))
            reason = draft.route.obstacle and draft.route.obstacle(self._described.call)
            reason = reason or self.room.refusal(draft)
            reason = reason or (self._hopeless(recipe) if recipe.copies and not is_hinted else None)
        is_named = self._callee.options.names(strategy.name) or strategy.is_own
        if self._has_graph and not (reason or is_named):
            reason = "the graph has chosen the layouts and kernels already"
        if reason:
            race.exclude(proposal.name, strategy.name, reason)
            return
        if (strategy.compiles or strategy.tunes) and race.standings():
            # It must get a fair timing, whatever is left.
            budget.seconds = max(budget.seconds, budget.spent() + 6 * race.best_seconds())
        before = race.best_seconds() if race.standings() else math.inf
        if strategy.name != graph.NAME or strategy.is_own:
            candidate = self.candidates.enter(draft)
        else:
            candidate = self._enter_graph(draft)
        if candidate and strategy.compiles and not is_hinted:
            saved = before - race.best_seconds()
            race.check(candidate, lambda: compiled.unrepaid(self._described, self._effort, saved))
        if candidate in race.standings():
            self._admit(candidate)

    def _enter_graph(self, draft: Draft) -> Candidate[Draft] | None:
        """A graph with layers that gains has all that operators and compiling could add.

        A gain in another bucket counts too, so that a server does not stop to compile.
        """
        from autolayout.graph.log import GraphLog

        log, race = GraphLog(), self.candidates.race
        candidate = self.candidates.enter(draft, log.record)
        if candidate and not self._callee.options.names(graph.NAME):
            if not any(captured.has_work for captured in log.plans):
                race.reject(candidate, log.why_idle())
                return None
            is_served = all(x.graph for x in log.plans if x.has_work)
            leads = self._graph_has_won or race.standings()[0] is candidate
            self._has_graph = is_served and leads
            self._has_graph &= not log.leaves_more_to_tune()
        return candidate

    def _admit(self, candidate: Candidate[Draft]) -> None:
        self.candidates.race.check(candidate, lambda: self.room.excess(candidate))

    def _hopeless(self, recipe: Recipe) -> str | None:
        """Where the plain call may not win, one candidate must enter, and need not beat it."""
        race, budget = self.candidates.race, self.candidates.budget
        is_forced = not self._callee.options.allows("native")
        if is_forced and len(race.standings()) < 2:
            return None
        if budget.spent() > budget.seconds * _ENTRY_SHARE:
            return Skip.BUDGET_SPENT
        tensors = [self._described.arguments.tensors[name] for name in recipe.copies]
        if not is_forced and sum(map(_most_at_stake, tensors)) < race.best_seconds():
            return "the arguments are too small to matter to so long a call"
        nbytes = sum(tensor.nbytes for tensor in tensors)
        rate = (
            target_for(self._described.device).rates(torch.uint8, torch.get_num_threads()).elements
        )
        if not is_forced and _COPY_SECONDS + nbytes / rate > race.best_seconds():
            return "the copy alone would take longer than the best call"
        return None

    def _choice_of(self, candidate: Candidate[Draft]) -> Choice:
        draft, branches = candidate.payload, self.candidates.checker.probe.findings.branches
        recipe = draft.recipe
        if not candidate.is_plain:
            recipe = replace(recipe, outputs=draft.route.outputs, branches=branches)
        return self._with_memory(recipe, candidate.peak_bytes).choice(candidate.strategy)

    def _with_memory(self, recipe: Recipe, peak_bytes: int | None) -> Recipe:
        """Under a limit, a plan says how much it needs, and at which sizes."""
        tensors = self._described.arguments.tensors.values()
        if self._described.plain_need is None or not tensors:
            return recipe
        return replace(recipe, peak_bytes=peak_bytes, elements=tuple(t.numel() for t in tensors))


def _as_step(left_alone: Decision, is_step: bool) -> Decision:
    """A whole capture has a call's effects once, and its graph is checked by itself."""
    if not is_step:
        return left_alone
    return replace(left_alone, choice=Recipe(is_step=True).choice(graph.NAME))


def _strides(spec: ArgumentSpec) -> set[tuple[str, str]]:
    return {field for field in spec.fields if field[0].endswith(".strides")}


def _most_at_stake(tensor: Tensor) -> float:
    """The longest call in which the layout of a tensor may count.

    Token ids and masks are read a few times. An image hands its layout on, through a whole network.
    """
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return max(tensor.numel() * 2e-6, 5e-4)
    return math.inf if tensor.dim() > 3 else max(tensor.numel() * 2e-5, 5e-3)


def _ran_plain(decision: Decision) -> bool:
    return any(
        x.strategy == "native" and x.status in (Status.WON, Status.LOST) for x in decision.trials
    )
