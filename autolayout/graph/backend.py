"""What Dynamo calls with each graph that it has captured, and what then runs in its place."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from autolayout.engine.dispatcher import Resolution, resolve
from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import Decision
from autolayout.engine.spec.context import context_signature
from autolayout.engine.spec.tensors import known_layout_in_spec
from autolayout.errors import DeclinedError, PlainStepError, PlanMissError, UnfitPlanError
from autolayout.graph import gradients, nodes, once
from autolayout.graph.call import GraphCall, hash_of
from autolayout.graph.nodes import Graph, UnsupportedError
from autolayout.graph.plain import Plain
from autolayout.graph.reading.graphs import read
from autolayout.graph.runtime.binder import Binder, Binders
from autolayout.graph.runtime.bound import BoundGraph
from autolayout.graph.runtime.emission import sizes_of
from autolayout.graph.sizes import Form, Open
from autolayout.operators.interception import covered
from autolayout.settings import Settings, current
from autolayout.support.tables import BindingTable
from autolayout.targets.shelf import Shelf
from autolayout.targets.weights import Policy, may_copy, refusals
from autolayout.torch_api.cover import Cover, active, cover_of
from autolayout.torch_api.dispatcher import onednn_enabled
from autolayout.torch_api.dynamo import break_of, is_module_state
from autolayout.torch_api.features import GRAPHS
from autolayout.torch_api.modes import interception
from autolayout.torch_api.tensors import tensor_guard

_MAX_BUCKETS = 512

# By thread: what is told of each captured graph as it runs, and of its plan.
observers: dict[int, Callable[["Captured", Any, tuple[Any, ...]], None]] = {}


def backend(module: fx.GraphModule, examples: list[Any], **keywords: Any) -> Callable[..., Any]:
    """The entry point of `torch.compile(model, backend="autolayout")`.

    Torch hands on `mode` and `options` as keywords. They are Inductor's, and change nothing here.
    """
    function = module.forward if GRAPHS.obstacle() else Captured(module, examples)

    def run(*args: Any) -> Any:
        cover = active() or cover_of(is_inner=False)
        return covered(function, cover)(*args)

    return run


def dispatched_backend(module: fx.GraphModule, examples: list[Any], is_step: bool) -> "Captured":
    captured = Captured(module, examples, True, is_step)
    if is_step and captured.graph is None:
        raise UnsupportedError(captured.reason)
    return captured


@dataclass(eq=False)
class Bucket:
    """The plan for the calls of one spec."""

    found: Resolution[BoundGraph | None] | None  # None if the mode "strict" has none.
    binder: Binder | None  # None if the graph runs as it was captured.
    steady: frozenset[int]
    policy: Policy
    uses: float = math.inf  # A provisional plan is looked at again after so many.

    def program(self, args: Sequence[Any]) -> BoundGraph | None:
        """None if these sizes have none. Raises `UnfitPlanError` if it lacks a kernel."""
        return None if self.binder is None else self.binder.ready(args)


class Captured:
    """One graph. Under a cover, calling this takes its place."""

    def __init__(
        self,
        module: fx.GraphModule,
        examples: list[Any],
        is_dispatched: bool = False,
        is_step: bool = False,
    ) -> None:
        """Only `dispatch` checks and times a graph with gradients, and guards its inputs."""
        self.plain = Plain(module)
        self.broken_by = break_of(module)
        self.graph: Graph | None = None
        self.reason: str | None = None  # Why it has no program.
        self.has_work = False
        self.restricted: Plain | None = None  # `plain`, if it has effects.
        self._is_dispatched = is_dispatched
        unguarded = () if is_dispatched else enumerate(examples)
        self._weights = [at for at, x in unguarded if _is_dense_weight(x)]
        self._forms = [_form(examples[at]) for at in self._weights]
        weights = [examples[at] for at in self._weights]
        self._are_unchanged = tensor_guard(weights) if weights else None
        try:
            if gradients.are_needed(module):
                self.reason = "gradients are needed"
                if is_dispatched and (changed := gradients.with_channels_last(module)):
                    self.plain, self.has_work = Plain(changed), True
                return
            graph, keyed = read(module, examples, is_step)
        except UnsupportedError as error:
            self.reason = str(error)
            return
        self.graph, self._source = graph, hash_of(keyed)
        self.has_work = graph.has_work()
        inputs = [node for node in graph.nodes if type(node.op) is nodes.Input]
        inputs = [x for x in inputs if x.op.position < len(examples)]
        self._varying = {x.op.position: x.form for x in inputs if x.form and not x.constant}
        self._in_spec = (
            _deciding(graph, self._varying) if is_step and not graph.fuses else list(self._varying)
        )
        copied = [x.inputs[1] for x in graph.layers()] + [
            x for x in graph.nodes if type(x.op) is nodes.Folded
        ]
        self._copied = frozenset(y.op.position for x in copied for y in x.constant.sources)
        self.restricted = once.restrict(module, graph)
        self.keep_on(None)

    @property
    def may_start_again(self) -> bool:
        """Whether a step is known to have made no write that its Python code would double."""
        return not (self.graph and self.graph.written and self.restricted)

    def keep_on(self, shelf: Shelf | None) -> None:
        """Start without bindings. With a shelf, the templates of its programs are saved there."""
        if self.graph is not None:
            self._binders = Binders(self.graph, shelf)
            self._buckets: BindingTable[Bucket] = BindingTable(_MAX_BUCKETS)

    def __getstate__(self) -> dict[str, Any]:
        """The nodes come first, and in their order, so that pickling does not recurse far."""
        kept = {name: x for name, x in vars(self).items() if name not in ("_binders", "_buckets")}
        return {"graph": self.graph} | kept

    def __call__(self, *args: Any) -> Any:
        if self.restricted is None:
            return self._run(args)
        return once.in_one_call(lambda: self._run(args))

    def _run(self, args: tuple[Any, ...]) -> Any:
        cover, settings = active(), current()
        bucket, program, result = None, None, None
        is_on = self.graph is not None and settings.mode != "off" and not interception()
        if cover and is_on and (self._is_dispatched or self._has_its_forms(args)):
            if self.graph and self.graph.growth:
                args = tuple(self.graph.growth.extended(args))
            with _without_gradients():
                bucket, program, result = self._bound(args, cover, settings)
            result = self.by_program(program, args, result)
        if observers and (observe := observers.get(threading.get_ident())):
            found = replace(bucket.found, bound=program) if bucket and bucket.found else None
            observe(self, found, args)
        if result is not None:
            return result
        return self.after_decline(args, cover) if cover and program else self.as_captured(*args)

    def by_program(self, program: BoundGraph | None, args: Sequence[Any], made: Any = None) -> Any:
        """The graph's result, which may have been `made` already. None if a kernel declines."""
        if made is None and program is not None:
            with _without_gradients(), contextlib.suppress(DeclinedError):
                made = program(args)
        if made is not None and self.graph and self.graph.grad_after is not None:
            torch.set_grad_enabled(self.graph.grad_after)
        return made

    def after_decline(self, args: Sequence[Any], cover: Cover) -> Any:
        """Its operators have no plans."""
        return cover_of(cover.is_inner, False, cover.room).run(lambda: self.as_captured(*args))

    def as_captured(self, *args: Any) -> Any:
        """An error in it would leave a step with its writes to tensors, and without its others."""
        if self.graph and self.graph.is_step and self.graph.written and not once.has_run():
            raise PlainStepError
        return (self.restricted or self.plain)(*args)

    def _has_its_forms(self, args: tuple[Any, ...]) -> bool:
        """Dynamo does not notice that the `data` of a tensor was given another shape or dtype."""
        assert self.graph is not None
        sizes, weights = sizes_of(self.graph, args), [args[at] for at in self._weights]
        for at, (shape, strides, _) in self._varying.items():
            if (args[at].shape, args[at].stride()) != (sizes.values(shape), sizes.values(strides)):
                return False
        if self._are_unchanged is None or self._are_unchanged(*weights):
            return True
        if list(map(_form, weights)) == self._forms:
            self._are_unchanged = tensor_guard(weights)
            return True
        return False

    def layouts(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """All that a spec says of the sizes and strides of the inputs that are no weights."""
        given = [args[at] for at in self._in_spec]
        return tuple([known_layout_in_spec(x.shape, x.stride()) for x in given])

    def steady(self, args: Sequence[Any], policy: Policy) -> frozenset[int]:
        """The positions of the weights of which copies may be kept."""
        if policy.mode != "off" and not refusals:
            return self._copied
        return frozenset([at for at in self._copied if may_copy(args[at], policy)])

    def has_all_copies(self, bucket: Bucket) -> bool:
        """Whether no weight was being passed over when the plan was bound."""
        return bucket.policy.mode == "off" or bucket.steady == self._copied

    def bucket_of(self, args: Sequence[Any], cover: Cover, settings: Settings) -> Bucket | None:
        """If it is known."""
        return self._buckets.get(self._key(args, cover, settings)) if self.graph else None

    def _key(self, args: Sequence[Any], cover: Cover, settings: Settings) -> tuple[Any, ...]:
        return settings, cover, context_signature(), onednn_enabled(), self.layouts(args)

    def _bound(
        self, args: tuple[Any, ...], cover: Cover, settings: Settings
    ) -> tuple[Bucket, BoundGraph | None, Any]:
        """Also returns the call's result, if the check of a new plan has computed that."""
        key = self._key(args, cover, settings)
        steady = self.steady(args, policy := Policy.of(settings, cover.room))
        bucket = self._buckets.get(key)
        if bucket is not None and bucket.steady == steady and bucket.uses >= 1:
            bucket.uses -= 1
            with contextlib.suppress(UnfitPlanError):  # The plan has a fall-back.
                return bucket, bucket.program(args), None
        if settings.mode == "lazy":  # Whoever has paid for a capture wants its gain.
            settings = replace(settings, mode="tune")
        given = (
            self._source,
            self.restricted or self.plain,
            args,
            self._in_spec,
            steady,
            cover,
            settings,
        )
        call = GraphCall(self._binders, *given, _search)
        try:
            found = resolve(call, settings)
        except PlanMissError:
            if cover.is_asked_for:
                raise
            return self._buckets.remember(key, Bucket(None, None, steady, policy)), None, None
        binder, uses = call.binder_of(found.decision.choice), (found.uses or math.inf) - 1
        bucket = self._buckets.remember(key, Bucket(found, binder, steady, policy, uses))
        return bucket, found.bound, call.made


def _deciding(graph: Graph, forms: dict[int, Form]) -> list[int]:
    """The inputs whose sizes are all those of some layer too. A cache's length needs no plans."""

    def symbols(shape: tuple[Any, ...]) -> set[str]:
        return {name for size in shape if type(size) is Open for name in size.symbols}

    known = set().union(*(symbols(x.shape) for x in graph.layers()))
    return [at for at, form in forms.items() if symbols((*form.shape, *form.strides)) <= known]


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
