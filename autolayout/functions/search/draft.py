"""A candidate of `dispatch` during tuning. Its first run shows what its plan must say."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from autolayout.errors import UnfitPlanError
from autolayout.functions.effects.output_graph import Wiring
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.recipe import Output
from autolayout.functions.runtime import outputs as results
from autolayout.functions.runtime.copies import Order
from autolayout.functions.runtime.guard import Copies, CopyStep, Objection, Route
from autolayout.spec.containers import tensors_in
from autolayout.torch_private import next_node_number


@dataclass
class Contender:
    name: str
    strategy: str
    function: Function
    copies: dict[str, Order] = field(default_factory=dict)
    steps: tuple[CopyStep, ...] = ()
    static_for: str | None = None
    objection: Objection | None = None
    draws_for: str | None = None
    # Learnt by running it.
    outputs: tuple[Output, ...] | None = None
    copied_bytes: int = 0
    peak_bytes: int | None = None
    checked: bool = False

    def route(self, wiring: Wiring | None) -> Route:
        compiled = self.strategy == "compiled"
        return Route(
            self.function,
            self.steps,
            self.outputs or (),
            compiled,
            self.objection,
            wiring,
            bool(self.draws_for),
        )

    def learning(
        self, plain: list[Tensor], layout: str, wiring: Wiring | None
    ) -> Callable[..., Any]:
        """The function for a first run, which sets `outputs` and `copied_bytes`."""

        def run(*args: Any, **kwargs: Any) -> Any:
            call = Invocation(args, kwargs)
            first_node = next_node_number()
            copies = Copies(call, self.steps)
            result = copies.call.apply(self.function)
            if copies.written():
                raise UnfitPlanError("it writes to its copy")
            outputs = tensors_in(result)
            shares = results.sharing(outputs, call.tensors, copies.tensors)
            self.outputs = results.describe(outputs, shares, plain, layout)
            if misfit := results.misfit(outputs, shares, self.outputs, any_order=True):
                raise UnfitPlanError(misfit)
            addresses = [tensor.data_ptr() for tensor in outputs]
            result = self.route(wiring).finish(call, copies, result, outputs, first_node)
            pairs = zip(tensors_in(result), addresses, strict=True)
            restored = [new for new, old in pairs if new.data_ptr() != old]
            self.copied_bytes = sum(tensor.nbytes for tensor in (*copies.tensors, *restored))
            return result

        return run


def label(strategy: str, copies: dict[str, Order]) -> str:
    """Such as `contiguous(x, y)` or `reordered(x:1,0)`."""
    parts = [
        f"{name}:{','.join(map(str, order))}" if strategy == "reordered" else name
        for name, order in copies.items()
    ]
    return f"{strategy}({', '.join(parts)})"
