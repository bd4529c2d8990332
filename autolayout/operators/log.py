"""What a thread's operators did during a call: for the probe, and for `explain`."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from autolayout.engine.dispatcher import Resolution
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.operators.entry import Binding, Call, Observer, observers
from autolayout.support.observing import observed
from autolayout.targets import weights
from autolayout.torch_api.tensors import storage_id
from autolayout.units import format_seconds

T = TypeVar("T")


class OperatorLog:
    def __init__(self) -> None:
        self.plans: dict[ArgumentSpec, Resolution[Any]] = {}
        self.has_met_any = False
        self.weights: dict[int, Tensor] = {}

    def record(self, work: Callable[[], T]) -> T:
        return observed(observers, self._observe, work)

    def _observe(
        self, outer: Observer | None, call: Call, tensors: list[Tensor], binding: Binding
    ) -> Any:
        self.has_met_any |= binding.has_candidates or binding.found is not None
        if binding.found is not None:
            self.plans[binding.found.spec] = binding.found
            for at in call.operator.weight_positions:
                if (parameter := weights.parameter_of(call.args[at])) is not None:
                    self.weights[storage_id(parameter)] = parameter
        following = outer or observers.get(None)
        return following(call, tensors, binding) if following else binding.run(call, tensors)


def weight_details(parameters: list[Tensor], names: dict[int, str]) -> dict[str, Any]:
    details: dict[str, Any] = {"kept_bytes": sum(map(weights.kept_bytes, parameters))}
    passed_over = dict.fromkeys(
        f"{names.get(id(x)) or 'a weight of ' + 'x'.join(map(str, x.shape))}: {why}"
        for x in parameters
        if (why := weights.why_passed_over(x))
    )
    return details | ({"weights passed over": list(passed_over)} if passed_over else {})


def line_of(found: Resolution[Any]) -> str:
    """Such as `aten.mm 64x1024, 768x768: packed, 1.2 ms, 1.80x`."""
    fields, decision = dict(found.spec.fields), found.decision
    sizes = [
        fields.get(name.removesuffix("sizes") + "shape", value)
        for name, value in fields.items()
        if name.endswith(".sizes")
    ]
    won = decision.winning_trial()
    outcome = f"{decision.choice.strategy}, since {decision.why}"
    if found.bound is None and decision.choice.strategy != "native":
        outcome = f"native, since its plan's {decision.choice.strategy} does not suit this call"
    elif won is not None and won.seconds and won.strategy == decision.choice.strategy:
        outcome = f"{won.name}, {format_seconds(won.seconds)}, {decision.gain():.2f}x"
    return f"{found.spec.name} {', '.join(sizes)}: {outcome}"
