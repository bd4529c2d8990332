"""A lowering: one way in which a target computes one kind of layer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Lowering:
    """Its functions take a builder and the layer. A variant is whatever a recipe stores of it."""

    # The variants worth trying. Without any, the lowering does not suit the layer.
    variants: Callable[[Any, Any], Iterable[Any]]
    # Given a variant too, it adds the layer's operations and returns the result.
    emit: Callable[[Any, Any, Any], Any]
    compiled: bool = False
    takes_any_variant: bool = False  # Also one that was proposed for other sizes.
    writes_parts: bool = False  # It computes any part of a convolution's result, in place.
    copies_weights: bool = True  # Only for a convolution or a product.
    # Given a variant from another CPU or bucket, it gives the like of it for this one.
    adapted: Callable[[Any, Any, Any], Any] | None = None

    def suits(self, builder: Any, layer: Any, variant: Any) -> bool:
        offered = list(self.variants(builder, layer))
        return variant in offered or (self.takes_any_variant and bool(offered))


def kernel(
    suits: Callable[[Any], bool], emit: Callable[[Any, Any], Any], **fields: Any
) -> Lowering:
    """A compiled lowering whose one variant is 0."""
    return Lowering(
        lambda _, layer: [0] * suits(layer),
        lambda builder, layer, _: emit(builder, layer),
        compiled=True,
        **fields,
    )
