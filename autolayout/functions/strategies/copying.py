"""The strategies that run the function on copies of its arguments, in other stride orders."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from autolayout.engine.plan import Skip
from autolayout.engine.spec.arguments import HAS_NAMES, extras_of
from autolayout.engine.spec.containers import tensors_in
from autolayout.errors import UnfitPlanError
from autolayout.functions.callee import CallSpec
from autolayout.functions.effects.facts import facts_of, values_digest
from autolayout.functions.effects.path import Path
from autolayout.functions.effects.probe import Probe
from autolayout.functions.invocation import Invocation
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.copies import CopyStep
from autolayout.functions.runtime.guard import Route
from autolayout.functions.runtime.outputs import other_form
from autolayout.functions.strategies.strategy import Evidence, Proposal, Strategy
from autolayout.support.interrupts import suppress
from autolayout.support.strides import Order, is_dense_in, span
from autolayout.units import format_bytes

Orders = dict[str, Order]  # By the argument's name in the spec.

_MAX_SINGLES = 4
_MAX_INFLATION = 4
_SMALL_BYTES = 1 << 20


def strategy(
    name: str, orders: Callable[[dict[str, Tensor]], Iterable[Orders]], shows_orders: bool = False
) -> Strategy:
    """The strategy that tries each set of copies which `orders` yields for the tensor arguments."""

    def proposal(described: CallSpec, evidence: Evidence, copies: Orders) -> Proposal:
        tensors, refusal = described.arguments.tensors, None
        parts = [f"{x}:{','.join(map(str, copies[x]))}" if shows_orders else x for x in copies]
        if evidence.hint is None and described.callee.options.allows("native"):
            for big in filter(lambda x: _inflates(tensors[x]), reversed(copies)):
                refusal = f"a copy would inflate {big} to {format_bytes(tensors[big].nbytes)}"
        recipe = Recipe(copies, branches=evidence.findings.branches)
        if evidence.findings.has_state or evidence.findings.is_fragile:
            recipe = replace(recipe, draws_for=values_digest(described), path={})
        else:
            recipe = replace(recipe, path=evidence.findings.path.stored())
        return Proposal(f"{name}({', '.join(parts)})", recipe, refusal)

    def propose(described: CallSpec, evidence: Evidence) -> list[Proposal]:
        if reason := evidence.findings.layout_matters:
            return [Proposal(name, refusal=reason)]
        tensors = {x: t for x, t in described.arguments.tensors.items() if t.numel() > 1}
        sets = orders(tensors) if evidence.hint is None else [evidence.hint.copies]
        proposals = [proposal(described, evidence, copies) for copies in sets]
        return proposals or [Proposal(name, refusal=Skip.NOTHING_TO_COPY)]

    return Strategy(name, propose, _bind, copies=True)


def _inflates(tensor: Tensor) -> bool:
    return tensor.nbytes > _SMALL_BYTES and tensor.numel() > _MAX_INFLATION * span(tensor)


def _bind(described: CallSpec, recipe: Recipe) -> Route:
    callee, named, facts = described.callee, described.arguments.tensors, facts_of(described)
    if any(x not in named or named[x].dim() != len(order) for x, order in recipe.copies.items()):
        raise UnfitPlanError("it copies an argument that this call does not have")
    positions = {id(tensor): index for index, tensor in enumerate(described.call.tensors)}
    steps = tuple(CopyStep(x, positions[id(named[x])], order) for x, order in recipe.copies.items())
    bindings = callee.code_facts.bindings

    def obstacle(call: Invocation) -> str | None:
        """How the function could tell the copies from the arguments."""
        for tensor in call.tensors:
            if (tensor.__dict__ or HAS_NAMES) and (extras := extras_of(tensor)):
                return f"an argument has {extras}"
        if recipe.draws_for and recipe.draws_for != facts.values.digest(callee.in_order(call)):
            return "a Python value has changed, and a run on another path could not be stopped"
        copied = [call.tensors[step.position] for step in steps]
        if facts.graph is not None and any(tensor.is_inference() for tensor in copied):
            return "backward could save the copy of an inference tensor, but not the tensor"
        return facts.introspection.obstacle(call, copied, bindings, recipe.branches)

    if (key := repr(recipe)) not in facts.paths:
        facts.paths[key] = _path(described, recipe)
    return Route(callee.function, steps, obstacle, facts.paths[key])


def _path(described: CallSpec, recipe: Recipe) -> Path | None:
    """A plan of 0.1.0 has none, and a rehearsal finds it. None if a run cannot be stopped."""
    if recipe.path is not None:
        return None if recipe.draws_for else Path(recipe.path)
    function = described.callee.function
    probe = Probe(function, described.call, described.backend, rehearsal=True)
    with suppress(Exception):
        outputs, findings = tensors_in(probe.run(function)), probe.findings
        draws_anew = findings.draws and not recipe.draws_for
        is_safe = not (
            findings.effect or findings.layout_matters or findings.delicate or draws_anew
        )
        if is_safe and not other_form(outputs, recipe.outputs or ()):
            return None if findings.has_state or findings.is_fragile else findings.path
    return Path.nowhere()


def contiguous(tensors: dict[str, Tensor]) -> Iterator[Orders]:
    """Row-major copies."""
    return _all_then_each(tensors, {name: tuple(range(t.dim())) for name, t in tensors.items()})


def channels_last(tensors: dict[str, Tensor]) -> Iterator[Orders]:
    """Copies of images and volumes with the channels innermost."""
    wanted = {x: (0, *range(2, t.dim()), 1) for x, t in tensors.items() if t.dim() in (4, 5)}
    return _all_then_each(tensors, wanted)


def reordered(tensors: dict[str, Tensor]) -> Iterator[Orders]:
    """Copies with another dimension innermost, and column-major ones."""
    wide = {name: t for name, t in tensors.items() if sum(size > 1 for size in t.shape) > 1}
    for name in _largest_first(wide):
        tensor = wide[name]
        dims = [dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1]
        for inner in reversed(dims[:-1]):
            order = (*(dim for dim in range(tensor.dim()) if dim != inner), inner)
            if not is_dense_in(tensor, order):
                yield {name: order}
    yield from _all_then_each(wide, {name: tuple(range(t.dim()))[::-1] for name, t in wide.items()})


def _largest_first(tensors: dict[str, Tensor]) -> list[str]:
    return sorted(tensors, key=lambda name: -tensors[name].numel())[:_MAX_SINGLES]


def _all_then_each(tensors: dict[str, Tensor], orders: Orders) -> Iterator[Orders]:
    """All the copies that would move something, and then each of the largest alone."""
    needed = {name: o for name, o in orders.items() if not is_dense_in(tensors[name], o)}
    if needed:
        yield needed
    if len(needed) > 1:
        for name in _largest_first({name: tensors[name] for name in needed}):
            yield {name: needed[name]}
