"""Interpolation."""

from autolayout.operators.rules.relayout import image_orders, relayout
from autolayout.operators.site import Operator, Site, larger_than
from autolayout.support.strides import Order


def _orders(site: Site, rank: int) -> list[Order]:
    """Integers are rounded in another way in each layout."""
    return image_orders(site, rank) if next(iter(site.tensors.values())).is_floating_point() else []


def _orders_for_nearest(site: Site, rank: int) -> list[Order]:
    """Each layout has a kernel of its own. They pick the same pixels where ratios are exact."""
    given = site["input_size"] if "input_size" in site.values else site["self"].shape
    scales = [value for name, value in site.values.items() if name.startswith("scales")]
    for size, wanted, scale in zip(given[2:], site["output_size"], scales, strict=True):
        if wanted % size or (wanted // size).bit_count() != 1 or scale not in (None, wanted / size):
            return []
    return _orders(site, rank)


def _row(name: str) -> Operator:
    tensor = "grad_output" if "backward" in name else "self"
    return Operator(
        f"upsample_{name}",
        larger_than(1 << 14),
        (relayout([tensor], _orders_for_nearest if "nearest" in name else _orders),),
        sizes=("output_size", "input_size"),
        terms=lambda site: 64,
    )


_KINDS = ("nearest3d", "bilinear2d", "bicubic2d", "trilinear3d")

OPERATORS = [_row(name) for name in ("nearest2d", *_KINDS, *(f"{x}_backward" for x in _KINDS))]
