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
from autolayout.graph.nodes import Node, Siblings
from autolayout.graph.recipe import AS_CAPTURED, BY_TORCH, LayerChoice
from autolayout.graph.runtime.emission import sizes_of
from autolayout.graph.sizes import Open
from autolayout.hardware.devices import CPU, backend_for
from autolayout.layers.convolution import IDENTITY, IN_16_BITS, Layer
from autolayout.operators.call import OperatorCall
from autolayout.operators.site import Site, stand_in
from autolayout.operators.table import TABLE
from autolayout.operators.table.convolution import SETTINGS
from autolayout.program.windows import channels_last
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.support.lazy import lazy
from autolayout.support.strides import dense_strides, order_of
from autolayout.targets.lookup import HOST
from autolayout.torch_api.cover import cover_of

_PYTHON_SECONDS = 4e-5  # For leaving a run of kernels, with cold caches.
METHODS = HOST.lowerings[Layer]
_SHORT = 1 << 19  # Multiplications. A layer with fewer is not worth a race.
_PROMPT_ROWS = 64  # One plan serves all prompts, and the long ones take the time.

Time = tuple[str, int, float]  # A method, its size, and the seconds.


@dataclass(frozen=True)
class Option:
    choice: LayerChoice
    seconds: float  # With its epilogue.
    is_compiled: bool = False

    @property
    def is_in_place(self) -> bool:
        return self.choice.method in METHODS and not self.keeps_copy

    @property
    def keeps_copy(self) -> bool:
        return self.choice.method in METHODS and METHODS[self.choice.method].copies_weights


class LayerTimes:
    def __init__(self, call: GraphCall) -> None:
        self.conditions: set[Condition] = set()
        self._call, self._settings = call, call.settings
        self.sizes = sizes_of(call.graph, call.args)
        self._known: dict[Any, list[Time]] = {}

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

    def copying(self, node: Node) -> float:
        """The seconds of a copy of a layer's input and of its result."""
        elements = math.prod(self.shape(node)) + math.prod(self.shape(node.inputs[0]))
        return elements * self.seconds_per_element

    def options(self, node: Node) -> list[Option]:
        """The last is torch's operator as it was captured."""
        x, weight, bias, residual = node.inputs
        shape = node.op.with_margins(self.shape(x))
        key = (
            shape,
            _stored(weight).form,
            weight.shape,
            bias is None,
            repr(node.op.settings),
            node.op.dtype,
        )
        if key not in self._known:
            self._known[key] = self._in_each_dtype(node)
        # Their results are also fresh memory, where the arena is warm.
        passes = 1 + 1.5 * (residual is not None) + (node.op.activation != IDENTITY)
        epilogue = passes * (math.prod(self.shape(node)) * self.seconds_per_element + 1e-5)
        plain = round(1e9 * (self._known[key][-1][2] + epilogue))
        found = []
        for method, size, seconds in self._known[key]:
            is_ours = _is_ours(method)
            seconds += 0.0 if is_ours else epilogue + _PYTHON_SECONDS
            choice = LayerChoice(method, size, round(1e9 * seconds), plain)
            found.append(Option(choice, seconds, is_ours))
        return found

    def _in_each_dtype(self, node: Node) -> list[Time]:
        """A layer of 16 bits computes in float32, so it takes the times of that where it can.

        Torch's convolutions in 16 bits are so slow on most CPUs that timing them takes minutes.
        """
        dtype, stored = node.op.dtype, node.inputs[1].dtype
        if dtype not in HALF_DTYPES:
            return self._measure(node, torch.float32)
        has_units = HOST.has_half_units(dtype)
        if stored == dtype and (has_units or node.op.settings is None):
            return self._between_floats(node, self._measure(node, dtype))
        found = self._measure(node, torch.float32)
        if has_units:  # Under autocast, torch's operator would cast the weight in each call.
            narrow = [
                x for x in self._measure(node, dtype) if x[0] in METHODS and x[1] == IN_16_BITS
            ]
            found[:0] = self._between_floats(node, narrow)
        return found

    def _between_floats(self, node: Node, times: list[Time]) -> list[Time]:
        """An operator's input and result have 16 bits, where a graph holds them in float32."""
        converting = self.copying(node)

        def adjusted(method: str, size: int, seconds: float) -> float:
            is_narrow = LayerChoice(method, size).is_in_16_bits and not _is_ours(method)
            return seconds + converting if is_narrow else max(seconds - converting, seconds / 2)

        return [(*each[:2], adjusted(*each)) for each in times]

    def _measure(self, node: Node, dtype: torch.dtype) -> list[Time]:
        name, args = self._trial(node, dtype, as_captured=False)
        by_torch = IN_16_BITS * (dtype in HALF_DTYPES)
        operator, at = TABLE[name], 2 if name == "addmm" else 1
        terms = args[at].numel() // self.shape(node)[1 if node.op.settings else -1]
        steady = [operator.parameters[at][0] == each for each in operator.weights]
        cover = cover_of(True, False, self._call.cover.room)
        try:
            call = OperatorCall(operator, args, {}, steady, cover, self._settings)
            if math.prod(self.shape(node)) * terms < _SHORT:
                return self._untimed(call, by_torch)
            decision = resolve(call, self._settings).decision
        except (UnsuitedError, BadCallError):
            return [(AS_CAPTURED, by_torch, 0.0)]
        self.conditions.update(decision.conditions)
        found = _times(call.site, decision, by_torch)
        plain = (native.seconds or 0.0) if (native := decision.plain_trial()) else 0.0
        if node.op.settings is not None:
            captured = self._trial(node, dtype, as_captured=True)[1]
            last, first = (_seconds(partial(torch.convolution, *x)) for x in (args, captured))
            # A race has cold caches and these runs have not, so only their difference carries over.
            plain = first + max(plain - last, 0.0)
        return [*found, (AS_CAPTURED, by_torch, plain)]

    @staticmethod
    def _untimed(call: OperatorCall, by_torch: int) -> list[Time]:
        """A kernel of ours spares a short layer the way through Python."""
        suited = [x.name for x in call.site.operator.strategies if list(x.propose(call.site))]
        names = "in_place", "packed", "depthwise", "onednn"  # The first needs no checksum.
        ours = [(name, 0, 0.0) for name in names if name in suited]
        return [*ours, (BY_TORCH, by_torch, 1e-5), (AS_CAPTURED, by_torch, 1e-5)]

    def _trial(self, node: Node, dtype: torch.dtype, as_captured: bool) -> tuple[str, list[Any]]:
        """The operator and its arguments, as plain code would call it."""
        x, weight, bias, _ = node.inputs
        shape, settings = node.op.with_margins(self.shape(x)), node.op.settings
        kernel = _noise(weight.shape, self.captured_order(_stored(weight)), dtype)
        added = None if bias is None else _noise(bias.shape, (0,), dtype)
        if settings is None:
            is_prompt = self._call.graph.is_step and len(shape) == 3 and type(x.shape[1]) is Open
            count = max(math.prod(shape[:-1]), _PROMPT_ROWS * is_prompt)
            rows = _noise((count, shape[-1]), (0, 1), dtype)
            return ("mm", [rows, kernel.T]) if added is None else ("addmm", [added, rows, kernel.T])
        order = self.captured_order(x) if as_captured else channels_last(len(shape))
        return "convolution", [
            _noise(shape, order, dtype),
            kernel,
            added,
            *(settings[x] for x in SETTINGS),
        ]


def _is_ours(method: str) -> bool:
    return method in METHODS and METHODS[method].compiled


def _stored(weight: Node) -> Node:
    """The weight or, of siblings, the first."""
    return weight.inputs[0] if type(weight.op) is Siblings else weight


def _noise(shape: tuple[int, ...], order: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return noise_like(stand_in(shape, dense_strides(shape, order), dtype), 0, CPU)


def _seconds(run: Any) -> float:
    return min(backend_for(CPU).seconds(run) for _ in range(3))


def _times(site: Site, decision: Decision, by_torch: int) -> list[Time]:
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
    return [*found, (BY_TORCH, by_torch, min(seconds, default=0.0))]
