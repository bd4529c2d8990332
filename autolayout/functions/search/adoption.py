"""Takes over a neighbour's `graph` or `operators`, which tune themselves for new sizes."""

from autolayout.engine.plan import Choice, Decision
from autolayout.engine.spec.containers import tensors_in
from autolayout.functions.callee import CallSpec
from autolayout.functions.recipe import Recipe, needs_reordering
from autolayout.functions.runtime.outputs import describe_outputs, sharing
from autolayout.functions.search.reference import Checker
from autolayout.functions.strategies.strategy import Strategy
from autolayout.support.interrupts import suppress


def adopt(
    described: CallSpec, checker: Checker, strategy: Strategy, is_pure: bool
) -> Decision | None:
    """Check the strategy against the plain call, and time nothing. None if it needs a race.

    `is_pure`: the call moves no state and needs no gradients. The checked run then is the call.
    The probe's is no reference, since some operators give other strides while they are watched.
    """
    with suppress(Exception):  # The race will meet the error again, and report it.
        function = strategy.bind(described, Recipe()).function
        reference = checker.plain_reference()
        checker.sandbox.rewind()
        made, layout = checker.step(function), described.callee.options.layout
        ours, plain = tensors_in(made.result), tensors_in(reference.step.result)
        outputs = describe_outputs(ours, sharing(ours, checker.call.tensors), plain, layout)
        if needs_reordering(outputs) or checker.difference(made, reference):
            return None
        if checker.on_noise and checker.recheck(function, checker.on_noise):
            return None
        if is_pure:
            described.call.made.append(made.result)
        return Decision(Choice(strategy.name), "the winner, checked once").after_neighbour()
    return None
