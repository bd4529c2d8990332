"""An operator along an axis, on contiguous copies in which that axis is the last or the first."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from autolayout.operators.recipe import Recipe
from autolayout.operators.rules.layouts import arranger, copy_kernels, restorer
from autolayout.operators.rules.relayout import require_proposed, with_and_without_kernels
from autolayout.operators.site import Made, Site, Strategy
from autolayout.support.strides import Order, is_dense_in, is_inflated


def axis_of(site: Site, name: str = "self") -> int | None:
    """The argument `dim`, from the front, if it names an axis."""
    dim, rank = site["dim"], site[name].dim()
    return dim % rank if dim is not None and -rank <= dim < rank else None


def moved_axis(
    names: Sequence[str] = ("self",),
    places: Sequence[int] = (-1,),
    has_indices: bool = False,
    on_any_device: bool = True,
) -> Strategy:
    """All of `names` have the axis `dim`. `places` are where it may go."""

    def order_for(site: Site, place: int) -> Order:
        dim = axis_of(site, names[0]) or 0
        others = [d for d in range(site[names[0]].dim()) if d != dim]
        return (*others, dim) if place else (dim, *others)

    def propose(site: Site) -> Iterator[Recipe]:
        first = site[names[0]]
        if axis_of(site, names[0]) is None or not (site.target.is_host or on_any_device):
            return
        if is_inflated(first) or any(site[x].dim() != first.dim() for x in names):
            return
        for place in places:
            if not all(is_dense_in(site[x], order_for(site, place)) for x in names):
                yield from with_and_without_kernels(site, first.dtype, axis=place)

    def bind(site: Site, recipe: Recipe) -> Made:
        require_proposed(recipe, propose(site))
        order, compiled, place = order_for(site, recipe.axis), recipe.compiled, recipe.axis
        changes = [(site.position(x), arranger(site, x, order, compiled)) for x in names]
        call, restore = site.caller(dim=place), restorer(site, recipe.results, compiled)
        dim = order[place]

        def back(result: Tensor) -> Tensor:
            return result.movedim(place, dim) if result.dim() == len(order) else result

        def run(*given: Tensor) -> Any:
            tensors = list(given)
            for at, change in changes:
                tensors[at] = change(tensors[at]).permute(order)
            made = call(*tensors)
            del tensors
            return restore(back(made) if isinstance(made, Tensor) else tuple(map(back, made)))

        kept = sum(site[x].nbytes for x in names if x in site.steady)
        peak = sum(site[x].nbytes for x in names) - kept
        return Made(run, peak, kept, copy_kernels(site, compiled, has_indices))

    return Strategy("moved_axis", propose, bind)
