"""What each way of computing a layer costs. The times of our methods come from operators' plans."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.dispatcher import resolve
from autolayout.engine.plan import Condition, Decision
from autolayout.engine.tuning.noise import noise_like
from autolayout.errors import BadCallError, UnsuitedError
from autolayout.graph.call import GraphCall
from autolayout.graph.nodes import Node
from autolayout.graph.recipe import AS_CAPTURED, BY_TORCH, LayerChoice
from autolayout.graph.runtime.bound import sizes_of
from autolayout.hardware.devices import CPU, backend_for
from autolayout.layers.convolution import IDENTITY, Layer
from autolayout.operators.call import OperatorCall
from autolayout.operators.site import Site, stand_in
from autolayout.operators.table import TABLE
from autolayout.operators.table.convolution import SETTINGS
from autolayout.program.windows import channels_last
from autolayout.support.lazy import lazy
from autolayout.support.strides import dense_strides, order_of
from autolayout.targets.lookup import HOST
from autolayout.torch_api.cover import cover_of

_PYTHON_SECONDS = 4e-5  # For leaving a run of kernels, with cold caches.
METHODS = HOST.lowerings[Layer]
_SHORT = 1 << 19  # Multiplications. A layer with fewer is not worth a race.


@dataclass(frozen=True)
class Option:
    choice: LayerChoice
    seconds: float  # With its epilogue.
    is_compiled: bool = False


class LayerTimes:
    def __init__(self, call: GraphCall) -> None:
        self.conditions: set[Condition] = set()
        self._call, self._settings = call, call.settings
        self.sizes = sizes_of(call.graph, call.args)
        self._known: dict[Any, list[tuple[str, int, float]]] = {}

    def shape(self, node: Any) -> tuple[int, ...]:
        return self.sizes.values(node.form.shape)

    def captured_order(self, node: Any) -> tuple[int, ...]:
        return order_of(self.shape(node), self.sizes.values(node.form.strides))

    @lazy
    def seconds_per_element(self) -> float:
        """Of a copy that stays in the last cache."""
        source = torch.ones(1 << 19, dtype=torch.float32, device=CPU)
        target = torch.empty_like(source)
        return _seconds(lambda: target.copy_(source)) / len(source)

    def options(self, node: Node) -> list[Option]:
        """The last is torch's operator as it was captured."""
        x, weight, bias, residual = node.inputs
        shape = node.op.with_margins(self.shape(x))
        key = shape, weight.form.shape, bias is None, repr(node.op.settings)
        if key not in self._known:
            self._known[key] = self._measure(node)
        # Their results are also fresh memory, where the arena is warm.
        passes = 1 + 1.5 * (residual is not None) + (node.op.activation != IDENTITY)
        epilogue = passes * (math.prod(self.shape(node)) * self.seconds_per_element + 1e-5)
        plain = round(1e9 * (self._known[key][-1][2] + epilogue))
        found = []
        for method, size, seconds in self._known[key]:
            is_ours = method in METHODS and METHODS[method].compiled
            seconds += 0.0 if is_ours else epilogue + _PYTHON_SECONDS
            choice = LayerChoice(method, size, round(1e9 * seconds), plain)
            found.append(Option(choice, seconds, is_ours))
        return found

    def _measure(self, node: Node) -> list[tuple[str, int, float]]:
        name, args = self._trial(node, as_captured=False)
        operator, at = TABLE[name], 2 if name == "addmm" else 1
        terms = args[at].numel() // self.shape(node)[1 if node.op.settings else -1]
        steady = [operator.parameters[at][0] == each for each in operator.weights]
        cover = cover_of(True, False, self._call.cover.room)
        try:
            call = OperatorCall(operator, args, {}, steady, cover, self._settings)
            if math.prod(self.shape(node)) * terms < _SHORT:
                return self._untimed(call)
            decision = resolve(call, self._settings).decision
        except (UnsuitedError, BadCallError):
            return [(AS_CAPTURED, 0, 0.0)]
        self.conditions.update(decision.conditions)
        found = _times(call.site, decision)
        plain = (native.seconds or 0.0) if (native := decision.plain_trial()) else 0.0
        if node.op.settings is not None:
            captured = self._trial(node, as_captured=True)[1]
            last, first = (_seconds(partial(torch.convolution, *x)) for x in (args, captured))
            # A race has cold caches and these runs have not, so only their difference carries over.
            plain = first + max(plain - last, 0.0)
        return [*found, (AS_CAPTURED, 0, plain)]

    @staticmethod
    def _untimed(call: OperatorCall) -> list[tuple[str, int, float]]:
        """A kernel of ours spares a short layer the way through Python."""
        ours = [
            x for x in call.site.operator.strategies if x.name in ("packed", "depthwise", "onednn")
        ]
        return [
            *((x.name, 0, 0.0) for x in ours if list(x.propose(call.site))),
            (BY_TORCH, 0, 1e-5),
            (AS_CAPTURED, 0, 1e-5),
        ]

    def _trial(self, node: Node, as_captured: bool) -> tuple[str, list[Any]]:
        """The operator and its arguments, as plain code would call it."""
        x, weight, bias, _ = node.inputs
        shape, settings = node.op.with_margins(self.shape(x)), node.op.settings
        kernel = _noise(weight.form.shape, self.captured_order(weight))
        added = None if bias is None else _noise(bias.form.shape, (0,))
        if settings is None:
            rows = _noise((math.prod(shape[:-1]), shape[-1]), (0, 1))
            return ("mm", [rows, kernel.T]) if added is None else ("addmm", [added, rows, kernel.T])
        order = self.captured_order(x) if as_captured else channels_last(len(shape))
        return "convolution", [
            _noise(shape, order),
            kernel,
            added,
            *(settings[x] for x in SETTINGS),
        ]


def _noise(shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    return noise_like(stand_in(shape, dense_strides(shape, order), torch.float32), 0, CPU)


def _seconds(run: Any) -> float:
    return min(backend_for(CPU).seconds(run) for _ in range(3))


def _times(site: Site, decision: Decision) -> list[tuple[str, int, float]]:
    """Whatever is no method of a layer is reached through torch's operator, under its plan."""
    found = []
    for method in (x for x in site.operator.strategies if x.name in METHODS):
        times = {x.name: x.seconds for x in decision.trials if x.strategy == method.name}
        recipes = list(method.propose(site))
        for recipe in recipes:
            # The only candidate of a method may have been timed for another size of the bucket.
            names = times if len(recipes) == 1 else [recipe.label(method.name)]
            found += [(method.name, recipe.size, time) for x in names if (time := times.get(x))]
    others = [decision.plain_trial(), decision.winning_trial()]
    seconds = [x.seconds for x in others if x and x.seconds and x.strategy not in METHODS]
    return [*found, (BY_TORCH, 0, min(seconds, default=0.0))]
