"""What the guard of a plan must know and the plan does not say. It is found once per process."""

from dataclasses import dataclass

from torch import Tensor

from autolayout.functions.effects.introspection import Telling
from autolayout.functions.effects.output_graph import Wiring
from autolayout.functions.effects.python_values import PythonValues
from autolayout.functions.effects.snapshot import Snapshot, rng_states
from autolayout.functions.invocation import Invocation, Made
from autolayout.functions.target import Described, Target
from autolayout.hardware.devices import Backend
from autolayout.spec.containers import leaves, tensors_in
from autolayout.spec.reach import Reach, reach_of
from autolayout.torch_private import next_node_number


@dataclass
class Study:
    """The code of the calls of one spec, and what a plain run of it has shown."""

    telling: Telling
    values: PythonValues
    wiring: Wiring | None = None
    unsafe: str | None = None  # Why compiled code might not raise where the plain call does.
    probed: bool = False


def study_of(target: Target, call: Invocation, described: Described) -> Study:
    # The wiring goes by position, which depends on the order of the keywords.
    key = described.spec, *call.kwargs
    study = target.studies.get(key)
    if study is None:
        reach = _reach(target, call)
        study = Study(Telling.of(reach), PythonValues.of(reach, target.survey.bindings))
        target.studies.remember(key, study)
    return study


def _reach(target: Target, call: Invocation) -> Reach:
    given = [leaf for leaf in leaves(target.in_order(call)) if not isinstance(leaf, Tensor)]
    return reach_of(target.function, *given)


def learn_wiring(study: Study, target: Target, call: Invocation, backend: Backend) -> Made | None:
    """Make the plain call for its graph, and undo it. If that cannot be, it was the real call."""
    snapshot = Snapshot(_reach(target, call).bindings, call, save_values=True)
    rng, first_node = rng_states(backend), next_node_number()
    result = call.apply(target.function)
    study.wiring = Wiring.of(tensors_in(result), call.tensors, first_node)
    if not snapshot.undo():
        return Made(result)
    for each, state in rng.items():
        each.set_rng_state(state)
    return None
