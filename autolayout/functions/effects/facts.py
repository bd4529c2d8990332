"""What the guard of a plan must know and the plan does not say. It is found once per process."""

import functools
from dataclasses import dataclass, field

from autolayout.engine.spec.containers import tensors_in
from autolayout.engine.spec.reach import reach_of
from autolayout.functions.callee import CallSpec
from autolayout.functions.effects.introspection import Introspection
from autolayout.functions.effects.output_graph import OutputGraph
from autolayout.functions.effects.path import Path
from autolayout.functions.effects.probe import Probe
from autolayout.functions.effects.python_values import PythonValues
from autolayout.functions.invocation import Invocation
from autolayout.support.interrupts import finishing, suppress
from autolayout.torch_api.tensors import next_node_number


@dataclass
class SpecFacts:
    """The code of the calls of one spec, and what a plain run of it has shown."""

    introspection: Introspection
    values: PythonValues
    graph: OutputGraph | None = None
    unsafe: str | None = None  # Why compiled code might not raise where the plain call does.
    probed: bool = False
    # For plans on copies, by their recipes: the path so far, or None where a run has state.
    paths: dict[str, Path | None] = field(default_factory=dict)


def facts_of(described: CallSpec) -> SpecFacts:
    callee = described.callee
    # The graph goes by position, which depends on the order of the keywords.
    key = described.spec, *described.call.kwargs
    facts = callee.spec_facts.get(key)
    if facts is None:
        in_order = Invocation(tuple(callee.in_order(described.call)), {})
        reach = reach_of(callee.function, *in_order.others)
        values = PythonValues.of(reach, callee.code_facts.bindings)
        facts = callee.spec_facts.remember(key, SpecFacts(Introspection.of(reach), values))
    return facts


def values_digest(described: CallSpec) -> str:
    """Equal for calls that read equal Python values."""
    return facts_of(described).values.digest(described.callee.in_order(described.call))


def learn_graph(described: CallSpec) -> None:
    """Make the plain call in a sandbox for its graph, if a rehearsal shows that it has no effect.

    Under the probe itself, some of torch's operators save other tensors.
    """
    call, function = described.call, described.callee.function
    probe = Probe(function, call, described.backend, rehearsal=True)
    with suppress(Exception):  # The real call will raise it.
        probe.run(function)
        if (sandbox := probe.sandbox) is not None and not probe.findings.effect:
            first_node = next_node_number()
            run = functools.partial(sandbox.drawing, lambda: probe.call.apply(function))
            outputs = tensors_in(finishing(run, sandbox.give_back))
            facts_of(described).graph = OutputGraph.of(outputs, call.tensors, first_node)
