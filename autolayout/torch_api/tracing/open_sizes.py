"""Which sizes and strides of a tensor a trace leaves open, and which of them share a symbol."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from autolayout.support.interrupts import suppress
from autolayout.torch_api.tracing.hooks import Place

with suppress(Exception):  # Without one of these, the feature `CAPTURES` is off.
    from torch._dynamo.variables import builder
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

_OF_A_MODULE = re.compile(r"\._(parameters|buffers)\[")


class Opening(NamedTuple):
    sizes: range = range(0)
    strides: range = range(0)
    # All such tensors of one shape and layout get the same symbols, as a cache's layers should.
    is_shared: bool = False


def open_sizes(opening_of: Callable[[Tensor, bool], Opening]) -> Iterator[Place]:
    """`opening_of` is also told whether the tensor is a parameter or a buffer.

    A mark on the tensor would open a size too, but Dynamo would then guard that it is there.
    """
    usual_context, usual_symbol = builder._automatic_dynamic, ShapeEnv.create_symbol
    layouts: dict[str, Any] = {}  # By the name of a source.
    symbols: dict[Any, Any] = {}

    def context_of(tensor: Any, tracer: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        context: Any = usual_context(tensor, tracer, source, *args, **kwargs)
        opening = opening_of(tensor, bool(_OF_A_MODULE.search(source.name)))
        for dim in opening.sizes:
            context.dynamic_sizes[dim] = DimDynamic.DYNAMIC
        for dim in opening.strides:
            context.dynamic_strides[dim] = DimDynamic.DYNAMIC
        if opening.is_shared:
            layouts[source.name] = tensor.shape, tensor.stride()
        return context

    def symbol(shapes: Any, value: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        """Dynamo gives a "duck" size the symbol that its table has for that value."""
        layout = layouts.get(source.base.name) if hasattr(source, "prop") else None
        how = args[0] if args else kwargs.get("dynamic_dim")
        if layout is None or how is not DimDynamic.DYNAMIC:
            return usual_symbol(shapes, value, source, *args, **kwargs)
        if (key := (shapes, layout, source.prop, source.idx)) not in symbols:
            return symbols.setdefault(key, usual_symbol(shapes, value, source, *args, **kwargs))
        ducks, shapes.val_to_var = shapes.val_to_var, shapes.val_to_var | {value: symbols[key]}
        try:
            return usual_symbol(shapes, value, source, DimDynamic.DUCK)
        finally:
            shapes.val_to_var = ducks

    yield builder, "_automatic_dynamic", context_of
    yield ShapeEnv, "create_symbol", symbol
