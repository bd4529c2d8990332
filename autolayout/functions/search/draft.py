"""A candidate of `dispatch` during tuning. Its first run shows what its plan must say."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from autolayout.engine.spec.containers import tensors_in
from autolayout.errors import UnfitPlanError
from autolayout.functions.effects.output_graph import OutputGraph
from autolayout.functions.effects.path import Stopped
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.copies import Copies
from autolayout.functions.runtime.guard import Route
from autolayout.functions.runtime.outputs import describe_outputs, misfit_of, sharing
from autolayout.functions.strategies.strategy import Strategy
from autolayout.torch_api.tensors import next_node_number


@dataclass(eq=False)
class Draft:
    name: str
    strategy: Strategy
    recipe: Recipe
    route: Route
    copied_bytes: int = 0
    is_checked: bool = False

    def learning(self, plain: list[Tensor], layout: str, graph: OutputGraph | None) -> Function:
        """The function for a first run, which completes `route` and sets `copied_bytes`."""

        def run(*args: Any, **kwargs: Any) -> Any:
            call = Invocation(args, kwargs)
            first_node = next_node_number()
            copies = Copies(call, self.route.steps)
            try:
                result = self.route.start(copies)
            except Stopped:
                raise UnfitPlanError("it takes another path on copies") from None
            if copies.written():
                raise UnfitPlanError("it writes to its copy")
            outputs = tensors_in(result)
            shares = sharing(outputs, call.tensors, copies.tensors)
            expected = describe_outputs(outputs, shares, plain, layout)
            if fault := misfit_of(outputs, shares, expected, any_order=True):
                raise UnfitPlanError(fault)
            self.route = replace(self.route, outputs=expected, graph=graph)
            addresses = [tensor.data_ptr() for tensor in outputs]
            result = self.route.finish(call, copies, result, outputs, first_node)
            pairs = zip(tensors_in(result), addresses, strict=True)
            restored = [new for new, old in pairs if new.data_ptr() != old]
            self.copied_bytes = sum(tensor.nbytes for tensor in (*copies.tensors, *restored))
            return result

        return run
