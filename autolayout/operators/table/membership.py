"""`isin` of integers, by a table of flags. Rules of generation ask it of a whole vocabulary."""

from typing import Any

import torch
from torch import Tensor

from autolayout.errors import DeclinedError
from autolayout.operators.recipe import Recipe
from autolayout.operators.rules.layouts import restorer
from autolayout.operators.rules.relayout import require_proposed
from autolayout.operators.site import Made, Operator, Site, Strategy, larger_than

_MAX_FLAGS = 16  # For each element. A longer table would take longer than a sort.


def _propose(site: Site) -> list[Recipe]:
    elements, members = site["elements"], site["test_elements"]
    is_usual = elements.dtype == members.dtype == torch.int64 and members.numel() > 0
    # If values repeat although the caller has denied that, the result depends on the method.
    return [Recipe()] * (site.target.is_host and is_usual and not site["assume_unique"])


def _bind(site: Site, recipe: Recipe) -> Made:
    require_proposed(recipe, _propose(site))
    invert, restore = site["invert"], restorer(site, recipe.results, False)

    def run(elements: Tensor, members: Tensor) -> Any:
        if members.numel() == 1:
            return restore((torch.ne if invert else torch.eq)(elements, members.item()))
        low, high = map(int, members.aminmax())
        if high - low > _MAX_FLAGS * elements.numel() or max(-low, high) > 1 << 62:
            raise DeclinedError("the members lie too far apart")
        # Its two ends stand for all that is smaller, and for all that is larger.
        flags = elements.new_full((high - low + 3,), invert, dtype=torch.bool)
        flags.index_fill_(0, members.flatten() - (low - 1), not invert)
        return restore(flags.take(elements.clamp(low - 1, high + 1).sub_(low - 1)))

    count, members = site["elements"].numel(), site["test_elements"].numel()
    return Made(run, (16 + _MAX_FLAGS) * count + 16 * members)


OPERATORS = [
    Operator("isin.Tensor_Tensor", larger_than(1 << 14), (Strategy("flags", _propose, _bind),))
]
