"""Recipes as JSON. A stored one may come from a stranger, so it is validated as it is read."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from autolayout.errors import UnfitPlanError, UnknownNameError
from autolayout.interrupts import faults_of, own
from autolayout.plan import Choice

AnyRecipe = TypeVar("AnyRecipe")


def write_choice(strategy: str, recipe: Any) -> Choice:
    """A choice with a recipe dataclass as JSON, without the fields that have their defaults."""
    data = _adapter(recipe.__class__).dump_python(recipe, mode="json", exclude_defaults=True)
    return Choice(strategy, data)


def parse_recipe(kind: Callable[..., AnyRecipe], choice: Choice) -> AnyRecipe:
    """The recipe of a choice, with every field of the right type, or `UnfitPlanError`."""
    try:
        return _adapter(kind).validate_python(choice.recipe)
    except own(ValueError) as error:
        if any(fault["type"] == "unexpected_keyword_argument" for fault in faults_of(error)):
            raise UnknownNameError("its recipe has an unknown field") from error
        raise UnfitPlanError("its recipe is malformed") from error


@functools.cache
def _adapter(kind: Any) -> Any:
    import pydantic  # Mode "off" never gets here, and need not wait for it.

    return pydantic.TypeAdapter(kind)
