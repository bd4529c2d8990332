"""Matrix products, and so `linear`, `matmul` and `tensordot`."""

from collections.abc import Sequence

from torch import Tensor

from autolayout.layers.convolution import (
    IDENTITY,
    RELU,
    Activation,
    Layer,
    copy_margin,
    product_layer,
)
from autolayout.operators.rules.contraction import Epilogue, contraction
from autolayout.operators.rules.integers import IN_FLOAT64
from autolayout.operators.rules.layers import Form, as_layer, is_float32_on_host
from autolayout.operators.rules.relayout import relayout
from autolayout.operators.rules.widening import widening
from autolayout.operators.site import Operator, Site
from autolayout.program.windows import Window, broadcast, permuted
from autolayout.support.strides import Order

_LONG_FROM = 1 << 21  # Multiplications, where reading or writing an element counts as eight.
_SMALL = 1 << 10
_THIN = 8  # Columns. It is the end of a bucket.


def _is_long(left: Tensor, right: Tensor) -> bool:
    a, b = left.numel(), right.numel()
    if a < _SMALL > b or not (a and b):
        return False
    if a >= _LONG_FROM // 8 or b >= _LONG_FROM // 8:
        return True
    if not (left.dim() > 1 < right.dim()):
        return False
    columns = right.size(-1)
    return a * columns + 8 * (a + b + a // left.size(-1) * columns) >= _LONG_FROM


def _factors(site: Site) -> tuple[str, str]:
    return ("mat1" if "mat1" in site.values else "self"), "mat2"


def _shape(site: Site) -> tuple[int, ...] | None:
    """That of the result, if the call is valid and no more than a product and a sum."""
    left, right = (site[name] for name in _factors(site))
    rank = 3 if site.operator.name == "bmm" else 2
    if (left.dim(), right.dim()) != (rank, rank) or left.shape[-1] != right.shape[-2]:
        return None
    shape = (*left.shape[:-1], right.shape[-1])
    if left.shape[:-2] != right.shape[:-2] or len({x.dtype for x in site.tensors.values()}) > 1:
        return None
    if "mat1" in site.values:
        added = site["self"].shape
        fits = all(n in (1, size) for n, size in zip(added[::-1], shape[::-1], strict=False))
        if len(added) > 2 or not fits or (site["alpha"], site["beta"]) != (1, 1):
            return None
    return shape


def _activation(site: Site) -> Activation:
    if "use_gelu" not in site.values:
        return IDENTITY
    return Activation("gelu") if site["use_gelu"] else RELU


def lower(site: Site, windows: dict[str, Window]) -> Form | None:
    """The right factor is the weight, unless only the left one is steady, or the right one thin."""
    if (shape := _shape(site)) is None:
        return None
    left, right = _factors(site)
    added = broadcast(windows["self"], shape) if "mat1" in site.values else None
    x, weight, flip = windows[left], permuted(windows[right], (1, 0)), (1, 0)
    swaps = site.steady == {left} or (not site.steady and shape[1] <= _THIN < shape[0])
    if swaps:
        x, weight, added = weight, x, added and permuted(added, flip)
    layer: Layer = product_layer(x, weight, added)._replace(activation=_activation(site))
    return Form(layer, lambda out: permuted(out, (1, 4) if swaps else (4, 1)))


def _equation(site: Site) -> str | None:
    """A steady weight in float32 is better served by a copy that is packed once."""
    dtype = site["mat2"].dtype
    is_exact = dtype.itemsize > 2 or "mat1" not in site.values  # Else the sum would round twice.
    if not (_shape(site) and (dtype.is_floating_point or dtype.is_complex) and is_exact):
        return None
    if site.steady and is_float32_on_host(site):
        return None
    return "bij,bjk->bik" if site.operator.name == "bmm" else "ij,jk->ik"


def _epilogue(site: Site) -> Epilogue | None:
    activation = _activation(site)

    def finish(product: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        product.add_(tensors[0])
        return product if activation == IDENTITY else activation.apply(product)

    return finish if "mat1" in site.values else None


def _other_weight_orders(site: Site, rank: int) -> list[Order]:
    """On the CPU, not even a kept copy of a weight repays its checksum."""
    by_rows = tuple(range(rank))
    return (
        [by_rows, (*by_rows[:-2], rank - 1, rank - 2)]
        if rank > 1 and not site.target.is_host
        else []
    )


def _row(name: str, left: str) -> Operator:
    has_sum, factors = left == "mat1", (left, "mat2")
    return Operator(
        name,
        (lambda _, left, right: _is_long(left, right)) if has_sum else _is_long,
        (
            *(as_layer(lower) if name != "bmm" else ()),
            contraction(factors, _equation, _epilogue),
            relayout(["mat2"], _other_weight_orders),
            widening() if has_sum else IN_FLOAT64,  # Without a sum, `einsum` widens.
        ),
        weights=factors if name != "bmm" else (),
        noisy=("self", *factors),
        terms=lambda site: site[left].shape[-1],
        margin_of_copies=lambda site: copy_margin(sum(site[x].numel() for x in site.steady)),
    )


OPERATORS = [
    _row("mm", "self"),
    _row("bmm", "self"),
    _row("addmm", "mat1"),
    _row("_addmm_activation", "mat1"),
]
