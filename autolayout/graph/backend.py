"""What Dynamo calls with each graph that it has captured, and what then runs in its place."""

import contextlib
import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from autolayout.engine.dispatcher import Resolution, resolve
from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import Decision
from autolayout.engine.signatures import SignatureTable
from autolayout.engine.spec.context import context_signature
from autolayout.errors import DeclinedError, PlanMissError
from autolayout.graph import gradients, nodes, once
from autolayout.graph.call import GraphCall, hash_of
from autolayout.graph.nodes import Graph, UnsupportedError
from autolayout.graph.reading.fusion import fuse
from autolayout.graph.reading.reader import Reader
from autolayout.graph.runtime.bound import BoundGraph
from autolayout.operators.interception import covered
from autolayout.settings import Settings, current
from autolayout.targets.weights import Policy, may_copy
from autolayout.torch_api.cover import Cover, active, cover_of
from autolayout.torch_api.dispatcher import onednn_enabled
from autolayout.torch_api.dynamo import break_of, is_module_state
from autolayout.torch_api.features import GRAPHS
from autolayout.torch_api.modes import interception
from autolayout.torch_api.tensors import tensor_guard

_MAX_SHAPES = 512

# By thread: what is told of each captured graph as it runs, and of its plan.
observers: dict[int, Callable[["Captured", Any, tuple[Any, ...]], None]] = {}


def backend(module: fx.GraphModule, examples: list[Any], **keywords: Any) -> Callable[..., Any]:
    """The entry point of `torch.compile(model, backend="autolayout")`.

    Torch hands on `mode` and `options` as keywords. They are Inductor's, and change nothing here.
    """
    function = module.forward if GRAPHS.obstacle() else Captured(module, examples).run

    def run(*args: Any) -> Any:
        cover = active() or cover_of(is_inner=False)
        return covered(function, cover)(*args)

    return run


class _Binding(NamedTuple):
    run: Callable[..., Any]  # Takes the arguments. Without a result, the graph is still to run.
    found: Resolution[BoundGraph | None] | None
    steady: frozenset[int]


class Captured:
    """One graph. Under a cover, `run` takes its place."""

    def __init__(
        self, module: fx.GraphModule, examples: list[Any], is_dispatched: bool = False
    ) -> None:
        """Only `dispatch` checks and times a graph with gradients, and guards its weights."""
        self.plain = module.forward
        self.broken_by = break_of(module)
        self.graph: Graph | None = None
        self.reason: str | None = None  # Why it has no program.
        self.has_work = False
        self._restricted: Callable[..., Any] | None = None  # `plain`, if it has effects.
        unguarded = () if is_dispatched else enumerate(examples)
        self._weights = [at for at, x in unguarded if _is_dense_weight(x)]
        self._forms = [_form(examples[at]) for at in self._weights]
        self._are_unchanged = tensor_guard([examples[at] for at in self._weights])
        try:
            if gradients.are_needed(module):
                self.reason = "gradients are needed"
                if is_dispatched and (changed := gradients.with_channels_last(module)):
                    self.plain, self.has_work = changed.forward, True
                return
            graph = Reader(module, examples).read()
        except UnsupportedError as error:
            self.reason = str(error)
            return
        fuse(graph)
        self.graph, self._source = graph, hash_of(graph)
        self.has_work = bool(graph.layers())
        inputs = [node for node in graph.nodes if type(node.op) is nodes.Input]
        weights = {node.op.position for node in inputs if node.constant}
        self._varying = [at for at in range(len(examples)) if at not in weights]
        copied = [x.inputs[1] for x in graph.layers()] + [
            x for x in graph.nodes if type(x.op) is nodes.Folded
        ]
        self._copied = sorted({source.op.position for x in copied for source in x.constant.sources})
        self._restricted = once.restrict(module, graph)
        self._bindings: SignatureTable[_Binding] = SignatureTable(_MAX_SHAPES)

    def run(self, *args: Any) -> Any:
        if (restricted := self._restricted) is None:
            return self._run(args, self.plain)
        return once.in_one_call(lambda: self._run(args, restricted))

    def _run(self, args: tuple[Any, ...], plain: Callable[..., Any]) -> Any:
        cover, settings, binding = active(), current(), None
        is_on = self._has_its_weights(args) and settings.mode != "off" and not interception()
        if self.graph is not None and cover and is_on:
            with _without_gradients():
                binding = self._binding(args, cover, settings)
                result = binding.run(args)
            if result is not None and self.graph.grad_after is not None:
                torch.set_grad_enabled(self.graph.grad_after)
        if observers and (observe := observers.get(threading.get_ident())):
            observe(self, binding and binding.found, args)
        if binding is not None and result is not None:
            return result
        if cover and binding and binding.found and binding.found.bound:
            # Its program has declined, and its operators have no plans.
            return cover_of(cover.is_inner, False, cover.room).run(lambda: plain(*args))
        return plain(*args)

    def _has_its_weights(self, args: tuple[Any, ...]) -> bool:
        """Dynamo does not notice that a weight's `data` was given another shape or dtype."""
        weights = [args[at] for at in self._weights]
        if self._are_unchanged(*weights):
            return True
        if list(map(_form, weights)) == self._forms:
            self._are_unchanged = tensor_guard(weights)
            return True
        return False

    def _binding(self, args: tuple[Any, ...], cover: Cover, settings: Settings) -> _Binding:
        given = [args[at] for at in self._varying]
        layouts = [(x.shape, x.stride()) if isinstance(x, Tensor) else x for x in given]
        key = settings, cover, context_signature(), onednn_enabled(), *layouts
        policy = Policy.of(settings, cover.room)
        steady = frozenset([at for at in self._copied if may_copy(args[at], policy)])
        if (binding := self._bindings.get(key)) is not None and binding.steady == steady:
            return binding
        assert self.graph is not None
        if settings.mode == "lazy":  # Whoever has paid for a capture wants its gain.
            settings = replace(settings, mode="tune")
        plain = self._restricted or self.plain
        call = GraphCall(self.graph, self._source, plain, args, steady, cover, settings, _search)
        try:
            found = resolve(call, settings)
        except PlanMissError:
            if cover.is_asked_for:
                raise
            return self._bindings.remember(key, _Binding(lambda args: None, None, steady))
        run = functools.partial(_result, found.bound)
        kept = self._bindings.bind(key, run, found.uses, None, lambda x: _Binding(x, found, steady))
        return kept if call.made is None else kept._replace(run=lambda args: call.made)


def _result(program: BoundGraph | None, args: tuple[Any, ...]) -> Any:
    if program is None:
        return None
    try:
        return program(args)
    except DeclinedError:
        return None


def _search(call: GraphCall, nearby: Nearby) -> Decision:
    from autolayout.graph.search.tuner import decide  # A run from stored plans needs none.

    return decide(call, nearby)


def _is_dense_weight(x: Any) -> bool:
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested
    return is_dense and is_module_state(x)


def _form(weight: Tensor) -> tuple[Any, ...]:
    return weight.shape, weight.stride(), weight.dtype, weight.device, weight.is_neg()


def _without_gradients() -> contextlib.AbstractContextManager[Any]:
    return torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext()
