"""Recipes as JSON. A stored one may come from a stranger, so it is validated as it is read."""

from collections.abc import Callable
from typing import Any, TypeVar

from autolayout.engine.plan import Choice
from autolayout.errors import UnfitPlanError, UnknownNameError
from autolayout.support.files.validation import as_json, validator
from autolayout.support.interrupts import faults_of, own

AnyRecipe = TypeVar("AnyRecipe")


def write_choice(strategy: str, recipe: Any) -> Choice:
    """A choice with a recipe dataclass as JSON, without the fields that have their defaults."""
    return Choice(strategy, as_json(recipe))


def parse_recipe(kind: Callable[..., AnyRecipe], choice: Choice) -> AnyRecipe:
    """The recipe of a choice, with every field of the right type, or `UnfitPlanError`."""
    try:
        return validator(kind)(choice.recipe)
    except own(ValueError) as error:
        if any(fault["type"] == "extra_forbidden" for fault in faults_of(error)):
            raise UnknownNameError("its recipe has an unknown field") from error
        raise UnfitPlanError("its recipe is malformed") from error
