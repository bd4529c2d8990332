"""A *step* is a call that keeps state, as one of generation does in its cache.

It cannot be run for a trial. But a whole capture has its effects exactly once: the graph computes,
and then the frame assigns what the Python code would have. So a step takes only such a capture.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from autolayout.capture.allowance import REPAYMENT
from autolayout.capture.outcome import Outcome, obstacle, tell
from autolayout.engine.spec.modules import module_fields, serial_number
from autolayout.functions.options import Function
from autolayout.functions.runtime.captures import Args, Captures, Keywords, capturing_obstacle
from autolayout.settings import current
from autolayout.support.dtypes import LAYER_DTYPES
from autolayout.support.tables import BoundedTable

if TYPE_CHECKING:
    from autolayout.capture.wholes import Linked

_MAX_OUTLINES = 256
_MAX_IDLE = 3  # Captures that have served only the call that they were made for.
_LOOK_AGAIN_SECONDS = 1.0


@dataclass
class _Outlook:
    """For the calls of one outline."""

    refusal: str | None = None
    seconds_left: float = 0.0  # That plain calls must take before the next try.
    made: list["Linked"] = field(default_factory=list)
    models: Any = None  # What they were like when the wait began.
    looked_at: float = 0.0

    def wait(self, refusal: str, seconds: float) -> None:
        self.refusal, self.seconds_left = refusal, seconds

    def is_waiting(self, models: list[nn.Module]) -> bool:
        """A change to a model, such as the removal of a hook, ends the wait."""
        now = time.monotonic()
        if self.seconds_left <= 0 or now > self.looked_at + _LOOK_AGAIN_SECONDS:
            found = tuple([module_fields("", x) for x in models])
            if found != self.models:
                self.refusal, self.seconds_left = None, 0.0
            self.models, self.looked_at = found, now
        return self.seconds_left > 0


def models_in(values: Iterable[Any]) -> list[nn.Module]:
    return [x for x in values if issubclass(type(x), nn.Module)]


class Steps(Captures):
    """Those of one function."""

    def __init__(
        self, function: Function, key: Hashable, limit: int | None, has_weights: bool
    ) -> None:
        super().__init__(function, key, limit, has_weights, is_step=True)
        self._owner = getattr(function, "__self__", None)
        self._outlooks: BoundedTable[_Outlook] = BoundedTable(_MAX_OUTLINES)

    def step(
        self,
        spec: Hashable,
        is_opaque: bool,
        otherwise: Function,
        args: Args,
        kwargs: Keywords,
        after: Callable[["Linked", Args], None],
    ) -> Any:
        """As `call`. `otherwise` makes a call that has no whole capture."""
        from autolayout.capture.wholes import Linked

        models, outline = models_in((self._owner, *args)), _outline(args, kwargs)
        key = outline, *map(serial_number, models)
        outlook = self._outlooks.get(key) or self._outlooks.remember(key, _Outlook())
        refusal = obstacle()
        linked = None if refusal else self._wholes.find(args, kwargs)
        if not (linked or refusal or outlook.is_waiting(models)):
            if refusal := _unfit(models, is_opaque and self._has_weights):
                outlook.wait(refusal, _LOOK_AGAIN_SECONDS)
            elif (linked := self._wholes.load(args, kwargs)) is None:
                history = outline, *outlook.models
                found = self._captured((spec, outline), outlook, history, args, kwargs)
                if type(found) is tuple:
                    return found[0]
                linked = found if type(found) is Linked else None
        if linked:
            return self._by_whole(linked, args, kwargs, after)
        start = time.perf_counter()
        result = otherwise(*args, **kwargs)
        outlook.seconds_left -= time.perf_counter() - start
        tell(Outcome(refusals={refusal or outlook.refusal or "its state keeps changing": None}))
        return result

    def _captured(
        self, spec: Hashable, outlook: _Outlook, history: Any, args: Args, kwargs: Keywords
    ) -> "Linked | tuple[Any] | None":
        """A tuple has the call's result, if Dynamo has let it run as it is.

        A failure is noted on the shelf, so that a later process waits as long before it tries.
        """
        failures = self._shelf.below("failures", history)
        if outlook.refusal is None and current().mode != "retune":
            for refusal, seconds in failures.take_new():
                outlook.wait(refusal, seconds)
                return None
        if refusal := capturing_obstacle():
            outlook.wait(refusal, math.inf)
            return None
        from autolayout.capture.capture import NoWholeError, Terms, WholeFitsError

        start = time.perf_counter()
        try:
            terms = Terms(spec, self._limit, is_step=True, opens_floats=not self._has_weights)
            return (self._capture.call(terms, args, kwargs),)
        except NoWholeError as error:
            outlook.wait(str(error), REPAYMENT * (time.perf_counter() - start))
            failures.put((outlook.refusal, outlook.seconds_left))
            return None
        except WholeFitsError:
            linked = self._wholes.find(args, kwargs)
        outlook.made = [x for x in (*outlook.made, linked) if x and x.runs < 2]
        if len(outlook.made) >= _MAX_IDLE:
            outlook.wait("its state keeps changing", REPAYMENT * (time.perf_counter() - start))
        return linked


def _outline(args: Args, kwargs: Keywords) -> tuple[Any, ...]:
    """It tells a prompt from a single token."""
    kinds = [
        tuple([n == 1 for n in x.shape]) if type(x) is Tensor and not x.is_nested else type(x)
        for x in (*args, *kwargs.values())
    ]
    return torch.is_grad_enabled(), *kwargs, *kinds


def _unfit(models: list[nn.Module], is_opaque: bool) -> str | None:
    """What the spec of a call with an opaque argument does not tell."""
    weights = [x for model in models for x in model.parameters()]
    if (
        is_opaque
        and torch.is_grad_enabled()
        and (not models or any(x.requires_grad for x in weights))
    ):
        return "it may need gradients"
    is_usual = all(x.is_cpu for x in weights) and any(x.dtype in LAYER_DTYPES for x in weights)
    return (
        None
        if is_usual or not (models and is_opaque)
        else "its kernels are for float32 and 16 bits on the CPU"
    )
