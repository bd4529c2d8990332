"""One call of an operator, as the dispatcher sees it."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autolayout.engine.call import Call
from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import Choice, Decision
from autolayout.engine.recipes import parse_recipe
from autolayout.engine.spec.argument_spec import OPERATOR, ArgumentSpec, Fields
from autolayout.engine.spec.context import context_fields, convolution_fields, this_machine
from autolayout.engine.spec.tensors import bucket, tensor_fields
from autolayout.errors import BadCallError, UnknownNameError, UnsuitedError
from autolayout.hardware.devices import backend_for
from autolayout.hardware.memory import SURELY_FREE_BYTES
from autolayout.operators.plan_kernels import kernels_at
from autolayout.operators.recipe import Recipe
from autolayout.operators.site import (
    Made,
    Operator,
    Site,
    Values,
    stand_in,
    tensors_of,
    with_tensors,
)
from autolayout.operators.table import STRATEGY_NAMES
from autolayout.settings import Settings
from autolayout.support.interrupts import own
from autolayout.support.lazy import lazy
from autolayout.support.strides import memory_order
from autolayout.targets.weights import Keeper, Policy
from autolayout.torch_api.cover import Cover
from autolayout.torch_api.dispatcher import onednn_enabled
from autolayout.units import DEFAULT_LIMIT


class OperatorCall(Call[Made | None, Recipe]):
    """Raises `UnsuitedError` for a call that has no candidates, and so needs no plan."""

    def __init__(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        steady: Sequence[bool],
        cover: Cover,
        settings: Settings,
    ) -> None:
        values = operator.values_of(args, kwargs)
        self.tensors = list(tensors_of(values).values())
        self.device, self.is_inner = self.tensors[0].device, cover.is_inner
        self.may_compile = settings.effort != "quick"
        self._policy = Policy.of(settings, cover.room)
        self._limit = (cover.room is None and settings.memory_limit) or DEFAULT_LIMIT
        site = self.site = Site(
            operator,
            with_tensors(values, lambda x: stand_in(x.shape, x.stride(), x.dtype)),
            self.device,
            frozenset(name for name, is_so in zip(operator.weights, steady, strict=True) if is_so),
            functools.partial(Keeper, policy=self._policy),
            is_limited=self._policy.limit is not None,
            conjugates=frozenset(at for at, x in enumerate(self.tensors) if x.is_conj()),
        )
        if site.conjugates and (operator.written or site.steady):
            raise UnsuitedError
        try:
            is_whole = all(x.numel() and x.device == site.device for x in self.tensors)
            if not (is_whole and any(list(x.propose(site)) for x in operator.strategies)):
                raise UnsuitedError
            fields = (*_fields(site, values), *operator.fields(values))
        except own(RuntimeError, IndexError, ValueError):  # Torch will say what is wrong.
            raise UnsuitedError from None
        name = f"aten.{operator.name}"
        self.spec = ArgumentSpec(OPERATOR, name, fields, this_machine(site.device), name)

    @lazy
    def allowed(self) -> int | None:
        if self._policy.limit is not None:
            return self._policy.limit
        return backend_for(self.site.device).allowed_bytes(self._limit)

    def has_compiler(self) -> bool:
        return self.site.target.can_compile()

    def parse(self, choice: Choice) -> Recipe:
        if choice.strategy not in STRATEGY_NAMES:
            raise UnknownNameError("it names an unknown strategy")
        return parse_recipe(Recipe, choice)

    def bind(self, choice: Choice) -> Made | None:
        """None for the plain call."""
        if choice.strategy == "native":
            return None
        recipe = self.read(choice)
        if (strategy := self.site.operator.strategy(choice.strategy)) is None:
            return None  # An earlier release tried it for this operator, and it never gained.
        wanted = self.site.values.get("output_mask") or [True] * len(recipe.results)
        if (None, True) in zip(recipe.results, wanted, strict=False):  # A result would be None.
            return None
        try:
            made = self.site.made(strategy, recipe)
        except UnsuitedError:
            return None
        except own(RuntimeError, IndexError, ValueError):  # The call or the recipe is at fault.
            return None
        is_tight = self.site.is_limited or made.peak_bytes > SURELY_FREE_BYTES
        if is_tight and self.allowed is not None and made.peak_bytes > self.allowed:
            return None
        # All at once, so that no later size waits.
        self.site.target.load(made.kernels | kernels_at(self.site) if recipe.compiled else ())
        return made

    def tuning_seconds(self, effort: str, call_seconds: float, nearby: Nearby) -> float:
        return 20 * call_seconds + (0.05 if effort == "quick" or nearby.others else 0.5)

    def tune(self, effort: str, hints: Sequence[Choice], nearby: Nearby) -> Decision:
        from autolayout.operators.search.tuner import Tuner

        tuner = Tuner(self.site, self.tensors, self._policy, self.allowed, effort)
        try:
            return tuner.decide(hints, nearby)
        except UnsuitedError as error:
            raise BadCallError from error


def _fields(site: Site, values: Values) -> Fields:
    """Floats are left out: they change neither a candidate's speed nor the results' strides."""
    operator, fields = site.operator, list[tuple[str, str]]()
    for name, tensor in tensors_of(values).items():
        fields += tensor_fields(name, tensor, False)[:-1]
        fields += _tensor_extras(site, name, tensor)
    for name, value in values.items():
        items = value if isinstance(value, list) else [value]
        if value is not None and not any(isinstance(x, Tensor | float | complex) for x in items):
            texts = [str(bucket(x) if name in operator.sizes else x) for x in items]
            fields.append((name, ",".join(texts).removeprefix("torch.")))
    if site.target.is_host and not onednn_enabled():
        fields.append(("onednn", "off"))
    return *fields, *context_fields(site.device)[1:], *convolution_fields(site.device)


def _tensor_extras(site: Site, name: str, tensor: Tensor) -> Fields:
    fields = [(f"{name}.steady", "yes")] if name in site.steady else []
    fields += [(f"{name}.conjugate", "yes")] * tensor.is_conj()
    if name in site.steady or name in site.operator.exact:
        fields.append((f"{name}.shape", "x".join(map(str, tensor.shape))))
    if tensor.dim() > 2 and 1 in tensor.shape:  # Torch infers a memory format from these too.
        order = memory_order(tensor)
        if list(order) != sorted(order):
            fields.append((f"{name}.order", " ".join(map(str, order))))
    return tuple(fields)
