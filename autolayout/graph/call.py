"""One call of a captured graph, as the dispatcher sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from autolayout.engine.call import Call
from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import Choice, Decision
from autolayout.engine.provisional import is_deciding
from autolayout.engine.recipes import parse_recipe
from autolayout.engine.spec.argument_spec import FUSED, GRAPH, ArgumentSpec
from autolayout.engine.spec.context import context_fields, convolution_fields, this_machine
from autolayout.engine.spec.identity import digest
from autolayout.engine.spec.tensors import tensor_fields
from autolayout.errors import UnfitPlanError, UnknownNameError
from autolayout.graph import nodes
from autolayout.graph.nodes import Graph, Node
from autolayout.graph.recipe import AS_CAPTURED, BY_TORCH, NAME, SOURCES, Recipe, kernels_of
from autolayout.graph.runtime.binder import Binder, Binders
from autolayout.graph.runtime.bound import BoundGraph
from autolayout.graph.sizes import Open
from autolayout.layers.chain import WAVES
from autolayout.layers.convolution import Layer
from autolayout.settings import Settings
from autolayout.targets.lookup import HOST, on_host, target_for
from autolayout.targets.weights import Policy
from autolayout.torch_api.cover import Cover


def hash_of(graph: Graph) -> str:
    """Of all that a plan decides, and of the kinds of kernel. It is the same for any capture."""
    layers = [(x.op, x.inputs[1].form.shape, _absent(x)) for x in graph.layers()]
    kinds = set(map(_kind_of, graph.nodes))
    others = sorted(x.__name__ for x in (*SOURCES, *nodes.ATTENTIONS) if x in kinds)
    if graph.is_step:  # A single token must not take the choices for a prompt.
        others += [str([type(size) is Open for size in x.shape]) for x in graph.layers()]
    dtypes = [(x.op.dtype, x.inputs[1].dtype) for x in graph.layers()]
    is_float32 = all(pair == (torch.float32, torch.float32) for pair in dtypes)
    return digest(repr((layers, others) if is_float32 else (layers, others, dtypes)))


# The next two describe a graph as the release 0.1.0 read it, so that its plans are found.
def _absent(layer: Node) -> list[bool]:
    *rest, residual = [x is None for x in layer.inputs]
    return [*rest, residual or layer.op.is_gated]


def _kind_of(node: Node) -> type:
    kind = type(node.op)
    if kind is nodes.Chain and all(step.name in WAVES for step in node.op.steps):
        return nodes.Opaque
    was_chain = kind in (nodes.WrittenNorm, nodes.Rotary) or (
        kind is nodes.Layer and node.op.is_gated
    )
    return nodes.Chain if was_chain else kind


class GraphCall(Call[BoundGraph | None, Recipe]):
    def __init__(
        self,
        binders: Binders,
        source: str,
        plain: Callable[..., Any],
        args: Sequence[Any],
        in_spec: Sequence[int],
        steady: frozenset[int],
        cover: Cover,
        settings: Settings,
        search: Callable[["GraphCall", Nearby], Decision],
    ) -> None:
        self._search = search
        self.is_trial = cover.is_inner and is_deciding()  # The dispatched call is checked whole.
        self.made: Any = None  # The call's result, if the check of its plan has computed that.
        graph, self._binders = binders.graph, binders
        self.device = device = graph.device
        self.graph, self.plain, self.args, self.steady = graph, plain, args, steady
        self.cover, self.settings, self.is_inner = cover, settings, cover.is_inner
        self.may_compile = settings.effort != "quick"
        self.policy = Policy.of(settings, cover.room)
        self.allowed = self.policy.limit
        fields = [
            field
            for number, at in enumerate(in_spec)
            for field in tensor_fields(f"input{number}", args[at], False)[:-1]
        ]
        fields += *context_fields(device)[1:], *convolution_fields(device)
        if graph.fuses:
            fields.append((FUSED, digest([node.fused for node in graph.nodes])[:16]))
        name = f"graph {source[:8]}"
        self.spec = ArgumentSpec(GRAPH, source, tuple(fields), this_machine(device), name)

    def has_compiler(self) -> bool:
        return target_for(self.device).can_compile()

    def parse(self, choice: Choice) -> Recipe:
        recipe = parse_recipe(Recipe, choice)
        methods = {layer.method for layer in recipe.layers} - {BY_TORCH, AS_CAPTURED}
        if choice.strategy not in ("native", NAME) or not methods <= HOST.lowerings[Layer].keys():
            raise UnknownNameError("it names an unknown strategy or method")
        return recipe

    def program(self, recipe: Recipe) -> BoundGraph:
        """Raises `UnsupportedError`. Its kernels are not loaded yet."""
        return self._binders.get(recipe, self.steady, self.policy).bind(self.args)

    def binder_of(self, choice: Choice) -> Binder | None:
        """None for the graph as it was captured."""
        recipe = self.read(choice)
        if choice.strategy == "native":
            return None
        if len(recipe.layers) != len(self.graph.layers()):
            raise UnfitPlanError("it is for other layers")
        return self._binders.get(recipe, self.steady, self.policy)

    def bind(self, choice: Choice) -> BoundGraph | None:
        if (binder := self.binder_of(choice)) is None:
            return None
        more = kernels_of(choice) if on_host(self.device) else frozenset()
        return binder.ready(self.args, more)  # No other size compiles.

    def tuning_seconds(self, effort: str, call_seconds: float, nearby: Nearby) -> float:
        return 30 * call_seconds + (0.1 if nearby.others else 2.0)

    def tune(self, effort: str, hints: Sequence[Choice], nearby: Nearby) -> Decision:
        return self._search(self, nearby)
