"""Writes at indices. In place, `self` is never copied: other threads may be writing to it too."""

from typing import Any

from torch import Tensor

from autolayout.operators.rules.indices import Along, by_elements, by_slices, only_index
from autolayout.operators.rules.moved_axis import axis_of, moved_axis
from autolayout.operators.site import Operator, Site, Strategy
from autolayout.operators.table.gathering import LONG_FROM


def _has_large_source(x: Tensor, dim: int, index: Tensor, source: Tensor, *_: Any) -> bool:
    return source.numel() >= LONG_FROM


def _listed(site: Site) -> Along | None:
    dim, adds = axis_of(site), "alpha" in site.values
    return (
        None
        if dim is None or site.values.get("alpha", 1) != 1
        else Along(dim, "index", "source", adds)
    )


def _put(site: Site) -> Along | None:
    found = only_index(site)
    return None if found is None else Along(*found, "values", site["accumulate"])


def _row(name: str, *strategies: Strategy, is_long: Any = _has_large_source) -> Operator:
    """Trials add noise to a scratch copy, so that a wrong place would show."""
    return Operator(
        name,
        is_long,
        strategies,
        written=("self",) if name.partition(".")[0].endswith("_") else (),
        noisy=("self", "source", "src", "values"),
        terms=lambda site: max(x.numel() for x in site.tensors.values()),
    )


OPERATORS = [
    *(_row(name, by_elements(_listed)) for name in ("index_add_", "index_copy_")),
    *(
        _row(name, by_elements(_listed), moved_axis(("self", "source"), (0,), on_any_device=False))
        for name in ("index_add", "index_copy")
    ),
    _row("scatter_reduce.two", moved_axis(("self", "index", "src"), on_any_device=False)),
    _row(
        "_index_put_impl_",
        by_slices(_put),
        by_elements(_put),
        is_long=lambda x, indices, values, *_: values.numel() >= LONG_FROM,
    ),
]
