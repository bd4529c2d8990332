"""A long call of an operator: make its signature, and run what is bound to it."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autolayout.engine.dispatcher import Resolution, resolve
from autolayout.engine.signatures import SignatureTable
from autolayout.engine.spec.context import context_signature
from autolayout.errors import BadCallError, PlanMissError, UnsuitedError, summary
from autolayout.operators.call import OperatorCall
from autolayout.operators.site import Made, Operator
from autolayout.settings import Settings, current
from autolayout.support.interrupts import own
from autolayout.targets.weights import Policy, is_steady
from autolayout.torch_api.cover import Cover, pausing
from autolayout.torch_api.dispatcher import onednn_enabled, without_autocast
from autolayout.torch_api.modes import any_autocast_enabled, interception
from autolayout.torch_api.profiling import logger

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


@dataclass(slots=True)
class Call:
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    redispatch: Callable[..., Any]
    keys: Any

    def plain(self) -> Any:
        """The operators that torch's kernel calls are its own too."""
        return pausing(lambda: self.redispatch(self.keys, *self.args, **self.kwargs))


class Binding(NamedTuple):
    run: Callable[..., Any]  # Takes the call and its tensors.
    found: Resolution[Made | None] | None = None  # None if it has no plan.
    has_candidates: bool = False


# Takes a call, its tensors and its binding, and makes the call.
Observer = Callable[[Call, list[Tensor], Binding], Any]

observers: dict[int | None, Observer] = {}  # By thread, or for all of them.
_bindings: SignatureTable[Binding] = SignatureTable(8192)


def make(call: Call, cover: Cover) -> Any:
    if any_autocast_enabled():  # It has cast the arguments, and must leave candidates alone.
        with without_autocast():
            return make(call, cover)
    operator, args, kwargs, settings = call.operator, call.args, call.kwargs, current()
    tensors: list[Tensor] = []
    try:
        layouts = _describe((*args, *kwargs, *kwargs.values()) if kwargs else args, tensors)
    except UnsuitedError:
        return call.plain()
    if settings.mode == "off" or interception():
        return call.plain()
    policy = Policy.of(settings, cover.room)
    steady = [is_steady(args[at], policy) for at in operator.weight_positions]
    key = operator, settings, cover, context_signature(), onednn_enabled(), *steady, *layouts
    binding = _bindings.get(key) or pausing(_bind, key, call, steady, cover, settings)
    if observers and (observe := observers.get(threading.get_ident()) or observers.get(None)):
        return observe(call, tensors, binding)
    return binding.run(call, tensors)


def _describe(values: Any, tensors: list[Tensor]) -> list[Hashable]:
    """The exact key of some arguments. Their tensors are added to `tensors`."""
    parts: list[Any] = []
    for x in values:
        kind = type(x)
        if kind in _PLAIN_TYPES:
            tensors.append(x)
            if x.is_neg():
                raise UnsuitedError
            parts += x.shape, x.stride(), x.dtype, x.is_cpu or x.device, x.is_conj()
        elif kind is list:
            parts.append(tuple(x if x and type(x[0]) is int else _describe(x, tensors)))
        elif kind is int or kind is bool or x is None:
            parts.append(x)
        elif isinstance(x, Tensor):
            raise UnsuitedError
        else:
            parts.append(repr(x))  # -0.0 is not 0.0.
    return parts


def _plain(call: Call, tensors: list[Tensor]) -> Any:
    return call.plain()


def _running(made: Made) -> Callable[..., Any]:
    """A candidate that fails has changed nothing. If the call is at fault, torch says so."""

    def run(call: Call, tensors: list[Tensor]) -> Any:
        try:
            return made.run(*tensors) if made.is_closed else pausing(made.run, *tensors)
        except own(Exception) as error:
            logger.debug("%s runs plain: %s", call.operator.name, summary(error))
        return call.plain()

    return run


def _bind(
    key: Hashable, call: Call, steady: list[bool], cover: Cover, settings: Settings
) -> Binding:
    if cover.is_inner and settings.mode == "lazy":  # The function has been found worth it.
        settings = replace(settings, mode="tune")
    try:
        described = OperatorCall(call.operator, call.args, call.kwargs, steady, cover, settings)
        if not cover.tunes:
            return _bindings.remember(key, Binding(_plain, has_candidates=True))
        found = resolve(described, settings)
    except UnsuitedError:
        return _bindings.remember(key, Binding(_plain))
    except PlanMissError:
        if cover.is_asked_for:
            raise
        return _bindings.remember(key, Binding(_plain))
    except BadCallError:
        return Binding(_plain)
    run = _plain if found.bound is None else _running(found.bound)
    return _bindings.bind(key, run, found.uses, found.count, lambda run: Binding(run, found))
