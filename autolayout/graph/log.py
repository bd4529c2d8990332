"""What a thread's captured graphs did during a call, for `explain`."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from autolayout.capture import outcome
from autolayout.engine.recipes import parse_recipe
from autolayout.graph import backend, nodes
from autolayout.graph.backend import Captured
from autolayout.graph.recipe import AS_CAPTURED, BY_TORCH, Recipe
from autolayout.support.observing import observed
from autolayout.torch_api.tensors import storage_id
from autolayout.units import format_seconds

T = TypeVar("T")


class GraphLog:
    def __init__(self) -> None:
        self.plans: dict[Captured, Any] = {}
        self.weights: dict[int, Tensor] = {}
        self.outcome: outcome.Outcome | None = None  # Of the last call of a capture.

    def record(self, work: Callable[[], T]) -> T:
        def with_graphs() -> T:
            return observed(backend.observers, self._observe, work)

        return observed(outcome.observers, self._note, with_graphs)

    def _note(self, outer: Any, last: outcome.Outcome) -> None:
        self.outcome = last
        if outer is not None:
            outer(last)

    def _observe(self, outer: Any, captured: Captured, found: Any, args: tuple[Any, ...]) -> None:
        self.plans[captured] = found
        for node in captured.graph.nodes if captured.graph else ():
            if type(node.op) is nodes.Input and node.constant:
                self.weights[storage_id(args[node.op.position])] = args[node.op.position]
        if outer is not None:
            outer(captured, found, args)

    def leaves_more_to_tune(self) -> bool:
        """Whether it ran no layers, and operators of torch's between its nests."""
        graphs = [x.graph for x in self.plans if x.graph]
        has_others = any(type(node.op) is nodes.Opaque for x in graphs for node in x.nodes)
        return has_others and not any(x.has_layers() for x in graphs)

    def why_idle(self) -> str:
        reasons = [x.reason or x.broken_by for x in self.plans]
        return next(
            filter(None, [*self.refusals(), *reasons]),
            "Dynamo captured no layers, and nothing to fuse",
        )

    def refusals(self) -> list[str]:
        """Why code ran as it is in the last call, though Dynamo might have captured it."""
        return list(self.outcome.refusals) if self.outcome else []

    def details(self) -> dict[str, Any]:
        layers, breaks = list[str](), list[str]()
        for captured, found in self.plans.items():
            breaks += filter(None, [captured.broken_by])
            if captured.graph is None or found is None or found.bound is None:
                why = captured.reason or (found.decision.why if found else "it has no plan")
                how = (
                    "with the channels last"
                    if captured.has_work and not captured.graph
                    else "as captured"
                )
                layers.append(f"a graph runs {how}, with tuned operators: {why}")
            else:
                layers += _lines(captured.graph, found)
        unsaved = self.outcome and self.outcome.why_unsaved
        found = {"layers": layers, "graph breaks": breaks, "not saved": unsaved}
        return {name: value for name, value in found.items() if value or name == "layers"}


def _lines(graph: nodes.Graph, found: Any) -> list[str]:
    """Such as `conv2d + relu, 64x3x7x7: packed, channels last, 1.2 ms, 2.10x`."""
    choices = parse_recipe(Recipe, found.decision.choice).layers
    lines = []
    for node, choice, method in zip(graph.layers(), choices, found.bound.methods, strict=True):
        layout = "channels last" if node.op.settings else "rows"
        size = f"({choice.size})" * bool(choice.size and method == choice.method)
        parts = (
            [BY_TORCH + size, "as captured"] if method == AS_CAPTURED else [method + size, layout]
        )
        if choice.nanoseconds:  # A short layer is not timed.
            parts.append(format_seconds(choice.nanoseconds / 1e9))
            parts.append(f"{choice.plain_nanoseconds / max(choice.nanoseconds, 1):.2f}x")
        shape = "x".join(map(str, node.inputs[1].form.shape))
        lines.append(f"{' + '.join(node.fused)}, {shape}: {', '.join(parts)}")
    how = "recurrence" if parse_recipe(Recipe, found.decision.choice).compiled else BY_TORCH
    lines += [f"{x.fused[0]}: {how}" for x in graph.nodes if type(x.op) is nodes.Recurrent]
    if fused := sorted({x.fused[0] for x in graph.nodes if type(x.op) is nodes.Fused}):
        has_nests = any(getattr(x, "name", "") == "nest" for x in found.bound.kernels())
        lines.append(f"{'fused into nests' if has_nests else BY_TORCH}: {', '.join(fused)}")
    others = sorted({x.fused[0] for x in graph.nodes if type(x.op) is nodes.Opaque and x.fused})
    return lines + [f"left to torch: {', '.join(others)}"] * bool(others)
