"""Reads at indices, and so embeddings."""

from typing import Any

from torch import Tensor

from autolayout.operators.rules.indices import Along, by_elements, by_slices, only_index
from autolayout.operators.rules.moved_axis import axis_of, moved_axis
from autolayout.operators.rules.relayout import relayout
from autolayout.operators.site import Operator, Site

LONG_FROM = 1 << 15  # Elements that are read or written.


def _selects_many(x: Tensor, dim: int, index: Tensor) -> bool:
    """Whole rows of a contiguous tensor are copied as fast as they can be."""
    if not -x.dim() <= dim < x.dim() or (dim == 0 and x.is_contiguous()):
        return False
    return x.numel() * index.numel() >= LONG_FROM * x.size(dim)


def _indexes_many(x: Tensor, indices: list[Any]) -> bool:
    return x.numel() >= LONG_FROM and any(i is not None and i.numel() >= 16 for i in indices)


def _selection(site: Site) -> Along | None:
    dim = axis_of(site)
    return None if dim is None else Along(dim, "index")


def _indexing(site: Site) -> Along | None:
    found = only_index(site)
    return None if found is None else Along(*found)


OPERATORS = [
    Operator(
        "index_select",
        _selects_many,
        (moved_axis(places=(0,)), by_elements(_selection), relayout(["self"])),
        weights=("self",),
    ),
    Operator(
        "index.Tensor",
        _indexes_many,
        (by_slices(_indexing), by_elements(_indexing), relayout(["self"])),
        weights=("self",),
    ),
]
