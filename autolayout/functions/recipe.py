"""The recipe of a `dispatch` plan: which arguments to copy, and what the result looks like."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from autolayout.errors import UnfitPlanError
from autolayout.functions.runtime.copies import Order
from autolayout.interrupts import own
from autolayout.plan import Choice


@dataclass(frozen=True)
class Output:
    """One tensor of a candidate's result."""

    dtype: str
    grad: bool
    shares: int  # The first output in the same memory, or one of the negative codes of `results`.
    gives: Order  # The order in which the candidate makes it.
    wants: Order | None  # The plain call's order, if a copy may restore that.


@dataclass(frozen=True)
class Recipe:
    copies: dict[str, Order] = field(default_factory=dict)  # By the argument's name in the spec.
    outputs: tuple[Output, ...] | None = None
    required: bool = False  # The plain call cannot take these strides, so it is no fall-back.
    branches: bool = False  # The function's path may depend on its tensors' values.
    static_for: str | None = None  # The exact layouts that get a compilation of their own.
    peak_bytes: int | None = None  # Working memory under a limit, for arguments of...
    elements: tuple[int, ...] = ()  # ...these numbers of elements.
    # It draws as the plain call does although it is on copies, for Python values of this digest.
    draws_for: str | None = None

    def choice(self, strategy: str) -> Choice:
        defaults = asdict(Recipe())
        given = {name: value for name, value in asdict(self).items() if value != defaults[name]}
        return Choice(strategy, _to_json(given))

    @classmethod
    def has_unknown_fields(cls, data: dict[str, Any]) -> bool:
        outputs = data["outputs"] if isinstance(data.get("outputs"), list) else []
        parts: list[Any] = [(cls, data), *((Output, x) for x in outputs if isinstance(x, dict))]
        return any(part.keys() - {f.name for f in fields(kind)} for kind, part in parts)

    @classmethod
    def read(cls, data: dict[str, Any]) -> "Recipe":
        """Check a recipe that may come from anywhere."""
        try:
            recipe = cls(**data)
            outputs = recipe.outputs
            return cls(
                {name: _order(order) for name, order in recipe.copies.items()},
                None if outputs is None else tuple(map(_output, outputs)),
                _typed(recipe.required, bool),
                _typed(recipe.branches, bool),
                _typed(recipe.static_for, str, type(None)),
                _typed(recipe.peak_bytes, int, type(None)),
                tuple(_typed(count, int) for count in recipe.elements),
                _typed(recipe.draws_for, str, type(None)),
            )
        except own(TypeError, ValueError, AttributeError) as error:
            raise UnfitPlanError(f"its recipe is malformed ({error})") from None


def _to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_json(item) for name, item in value.items()}
    return [_to_json(item) for item in value] if isinstance(value, tuple) else value


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"expected {kinds[0].__name__}, got {type(value).__name__}")
    return value


def _order(dims: Any) -> Order:
    order = tuple(_typed(dim, int) for dim in dims)
    if sorted(order) != list(range(len(order))):
        raise ValueError("an order must name each dimension once")
    return order


def _output(data: Any) -> Output:
    given = Output(**data)
    gives, wants = _order(given.gives), None if given.wants is None else _order(given.wants)
    if wants is not None and len(wants) != len(gives):
        raise ValueError("the orders of an output differ in rank")
    return Output(
        _typed(given.dtype, str), _typed(given.grad, bool), _typed(given.shares, int), gives, wants
    )
