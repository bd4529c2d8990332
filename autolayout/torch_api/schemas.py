"""What the schemas of torch's operators say, each private API behind a plain name."""

import functools
from typing import Any, NamedTuple

import torch


class Parameter(NamedTuple):
    name: str
    position: int | None  # None if it is given only by its name.
    is_written: bool


def aten_operator(name: str) -> Any:
    """The entry of `torch.ops.aten` with this name, or None."""
    found = getattr(torch.ops.aten, name, None)
    return found if isinstance(found, torch._ops.OpOverloadPacket) and _overloads(found) else None


@functools.cache
def signatures(operator: Any) -> list[list[Parameter]]:
    """The parameters of each overload of an entry of `torch.ops`."""
    return [
        [
            Parameter(x.name, None if x.kwarg_only else at, bool(x.alias_info and x.is_write))
            for at, x in enumerate(overload._schema.arguments)
        ]
        for overload in _overloads(operator)
    ]


def changes_view(operator: Any) -> bool:
    """Whether it changes the sizes or strides of a tensor in place."""
    return any(torch.Tag.inplace_view in overload.tags for overload in _overloads(operator))


@functools.cache
def _overloads(operator: Any) -> list[Any]:
    """TorchScript has overloads of its own for lists and numbers, which are left out."""
    if isinstance(operator, torch._ops.OpOverload):
        return [operator]
    overloads = [getattr(operator, name) for name in operator.overloads()]
    return [each for each in overloads if torch._C._dispatch_has_kernel(each.name())]
