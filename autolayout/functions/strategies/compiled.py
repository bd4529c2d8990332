"""The function through `torch.compile`.

The sizes that were tuned get a static compilation, and all other sizes of the bucket share one
dynamic compilation. Both hold the Python values that were checked as constants, and a call with
other values is the plain one. So which code runs depends on the plan and the call alone.
"""

import time
from typing import TYPE_CHECKING, Any

from autolayout.capture.outcome import lost_in_fork, too_long
from autolayout.engine.plan import Condition, Passing
from autolayout.engine.spec.identity import digest
from autolayout.engine.spec.modules import own_forward
from autolayout.engine.statistics import ledger
from autolayout.errors import UnfitPlanError
from autolayout.functions.callee import Callee, CallSpec
from autolayout.functions.effects.facts import SpecFacts, facts_of, values_digest
from autolayout.functions.effects.findings import Findings
from autolayout.functions.effects.probe import Probe
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.guard import Route
from autolayout.functions.strategies.strategy import Evidence, Proposal
from autolayout.support.tables import BoundedTable
from autolayout.targets.lookup import on_host, target_for
from autolayout.torch_api.features import INDUCTOR
from autolayout.torch_api.modules import module_parts

if TYPE_CHECKING:
    from autolayout.capture.capture import Terms

NAME = "compiled"
_MAX_UNASKED_COMPILES = 8  # Per function and process.
# Of a compilation that nobody has asked for. Each takes Inductor up to a tenth of a second.
_MAX_OPERATORS = 500
_WORTH_SECONDS = {"normal": 3e-4, "full": 5e-5}
_STARTING_SECONDS, _CALLS = 4.0, 4000  # Of a process.
# Compiled code calls the same library kernels for these, so there is nothing to fuse.
_LIBRARY_CALLS = frozenset(
    {"mm", "bmm", "addmm", "matmul", "linear", "convolution", "conv2d", "_unsafe_view"}
)
_VALUES_FOLLOW = " with values "  # In a recipe's `static_for`, after the layouts.


def _unavailable(described: CallSpec) -> str | None:
    failure = described.callee.compile_failure or lost_in_fork()
    return failure or target_for(described.device).inductor_obstacle() or INDUCTOR.obstacle()


def works(described: CallSpec) -> bool:
    """Whether compiling is worth another try, where it once was not possible."""
    # The second question imports Inductor, which takes seconds.
    return target_for(described.device).can_compile() and not _unavailable(described)


def propose(described: CallSpec, evidence: Evidence) -> list[Proposal]:
    if not described.callee.options.names(NAME) and (reason := _unwanted(described, evidence)):
        return [Proposal(NAME, refusal=reason)]
    if reason := _unavailable(described):
        return [Proposal(NAME, refusal=reason, condition=Condition(Passing.COMPILER, reason))]
    if not described.plain_fits():  # One dynamic compilation serves trials of several sizes.
        return [Proposal(NAME)]
    static_for = exact_layouts(described) + _VALUES_FOLLOW + values_digest(described)
    return [Proposal(NAME, Recipe(static_for=static_for))]


def _unwanted(described: CallSpec, evidence: Evidence) -> str | None:
    """Why the function is compiled only if `strategies` says so, if it is."""
    if evidence.effort == "quick":
        return 'the effort is "quick"'
    if evidence.needs_grad:
        return "gradients are needed, and compiled code has no double backward"
    if reason := _may_drop_errors(evidence.findings):
        return reason
    if evidence.findings.operator_calls > _MAX_OPERATORS:
        return too_long(_MAX_OPERATORS)
    sources = [entry.source for entry in list(described.callee.compiled.values())]
    if sources.count(source_of(described)) >= _MAX_UNASKED_COMPILES:
        return f"the function was compiled {_MAX_UNASKED_COMPILES} times already"
    if evidence.hint is not None or not described.plain_fits():
        return None
    if evidence.findings.operators <= _LIBRARY_CALLS:
        return "there is nothing to fuse"
    is_short = evidence.best_seconds < _WORTH_SECONDS[evidence.effort]
    if is_short or unrepaid(described, evidence.effort, evidence.best_seconds):
        return "the call is too short to gain from compiling"
    return None


def unrepaid(described: CallSpec, effort: str, saved_seconds: float) -> str | None:
    """Why saving so much of each call is not worth the start of Inductor in each process."""
    is_free = effort == "full" or described.callee.options.names(NAME) or not described.plain_fits()
    if is_free or not on_host(described.device) or saved_seconds * _CALLS >= _STARTING_SECONDS:
        return None
    return f"it saves too little to repay Inductor's start within {_CALLS:,} calls"


def _may_drop_errors(findings: Findings) -> str | None:
    return findings.unsafe and (
        f"it calls {findings.unsafe}, which may raise for a bad index or value "
        "where compiled code would not"
    )


def exact_layouts(described: CallSpec) -> str:
    """What a static compilation of this call is good for."""
    return digest([(tuple(t.shape), t.stride()) for t in described.arguments.tensors.values()])


def bind(described: CallSpec, recipe: Recipe) -> Route:
    """Plans of 0.1.0 do not say which Python values they were checked on, and get more guards."""
    if reason := _unavailable(described):
        raise UnfitPlanError(reason)
    callee, facts = described.callee, facts_of(described)
    layouts, _, checked = (recipe.static_for or "").partition(_VALUES_FOLLOW)
    # Only a trial has no outputs yet, and what has trials may run twice.
    terms = _terms(described, is_trial=recipe.outputs is None)
    variant = _variant(described, layouts, checked)
    if not (checked or described.plain_fits()):
        return Route(_for_any_values(callee, facts, variant, terms), any_order=True)
    unsafe = None if checked or callee.options.names(NAME) else _unsafe(described)

    def obstacle(call: Invocation) -> str | None:
        if reason := unsafe or lost_in_fork():
            return reason
        if any(tensor.is_conj() or tensor.is_neg() for tensor in call.tensors):
            return "an argument has its conjugate or negative bit set"
        values = facts.values.digest(callee.in_order(call))
        # Where the plan names no values, the first that this process meets take their place.
        variant.values = variant.values or checked or values
        if values != variant.values:
            return "a number or another Python value differs from those that it was compiled for"
        return None

    return Route(variant.capture.bound(terms), obstacle=obstacle, any_order=True)


def for_other_sizes(described: CallSpec, recipe: Recipe) -> Function:
    """Its first run compiles what a live call of another size would otherwise wait for."""
    checked = (recipe.static_for or "").partition(_VALUES_FOLLOW)[2]
    return _variant(described, "", checked).capture.bound(_terms(described, is_trial=True))


def _unsafe(described: CallSpec) -> str | None:
    """Why the function would not be compiled unasked today. It is rehearsed to find out."""
    facts, function = facts_of(described), described.callee.function
    if not facts.probed:
        probe = Probe(function, described.call, described.backend, rehearsal=True)
        probe.run(function)
        facts.unsafe, facts.probed = _may_drop_errors(probe.findings), True
    return facts.unsafe


def _variant(described: CallSpec, layouts: str, values: str) -> "Compiled":
    """The compiled function for a call. It compiles when it is first run."""
    callee, static = described.callee, layouts == exact_layouts(described)
    # Dynamo does not notice a hook or a `forward` that is added or exchanged later.
    modules = [module for root in described.arguments.modules for module in root.modules()]
    parts = [part for m in modules for part in (module_parts(m)[3], own_forward(m))]
    key = described.spec, static and layouts, values, *(x for x in parts if x not in (None, ()))
    return callee.compiled.get(key) or callee.compiled.remember(
        key, Compiled(callee.function, source_of(described), dynamic=not static)
    )


def _for_any_values(
    callee: Callee, facts: SpecFacts, first: "Compiled", terms: "Terms"
) -> Function:
    """Compiles again for other Python values, for a call whose plain form does not fit."""
    variants: BoundedTable[Compiled] = BoundedTable(_MAX_UNASKED_COMPILES)

    def run(*args: Any, **kwargs: Any) -> Any:
        values = facts.values.digest(callee.in_order(Invocation(args, kwargs)))
        first.values = first.values or values
        found = first if values == first.values else variants.get(values)
        if found is None:
            found = Compiled(callee.function, first.source, first.dynamic)
            variants.remember(values, found)
        return found.capture.call(terms, args, kwargs)

    return run


def source_of(described: CallSpec) -> str:
    """Tells apart the modules that share a `forward`, as all `nn.Sequential`s do."""
    return dict(described.spec.fields)["source"]


def _terms(described: CallSpec, is_trial: bool) -> "Terms":
    from autolayout.capture.capture import Terms

    insists = not described.plain_fits()
    limit = None if insists or described.callee.options.names(NAME) else _MAX_OPERATORS
    return Terms(described.spec, limit, "always" if is_trial else "safely", insists)


def _backend(graph: Any, examples: list[Any]) -> Function:
    from autolayout.functions.strategies import inductor

    start = time.perf_counter()
    compiled = inductor.backend(graph, examples)
    ledger.compiling_seconds += time.perf_counter() - start
    return compiled


class Compiled:
    def __init__(self, function: Function, source: str, dynamic: bool) -> None:
        from autolayout.capture.capture import Capture

        self.source = source
        self.dynamic = dynamic
        self.values: str | None = None  # The digest of the Python values that it runs for.
        self.capture = Capture(function, _backend, dynamic)
