"""What the schemas of torch's operators say, each private API behind a plain name."""

import functools
from typing import Any, NamedTuple

import torch

_PREFIXES = {
    "torch._C._fft": "fft_",
    "torch._C._linalg": "linalg_",
    "torch._C._special": "special_",
}


class Parameter(NamedTuple):
    name: str
    position: int | None  # None if it is given only by its name.
    default: Any
    is_written: bool  # As the schema says. `written_arguments` knows more.


def aten_operator(name: str, home: str = "") -> Any:
    """The entry of `torch.ops.aten` for a function with this name and module, or None."""
    prefix = _PREFIXES.get(home, "")
    found = getattr(torch.ops.aten, prefix + name.removeprefix(prefix), None)
    return found if isinstance(found, torch._ops.OpOverloadPacket) and overloads_of(found) else None


def overload(name: str) -> Any:
    """One of ATen's operators by its name, such as `mm` or `max.dim`."""
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


@functools.cache
def parameters_of(operator: Any) -> list[Parameter]:
    """The parameters of one overload."""
    return [
        Parameter(x.name, None if x.kwarg_only else at, x.default_value, x.is_write)
        for at, x in enumerate(operator._schema.arguments)
    ]


def changes_view(operator: Any) -> bool:
    """Whether it changes the sizes or strides of a tensor in place."""
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads_of(operator))


@functools.cache
def overloads_of(operator: Any) -> list[Any]:
    """TorchScript has overloads of its own for lists and numbers, which are left out."""
    if isinstance(operator, torch._ops.OpOverload):
        return [operator]
    overloads = [getattr(operator, name) for name in operator.overloads()]
    return [each for each in overloads if torch._C._dispatch_has_kernel(each.name())]


@functools.cache
def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that an operator may write to.

    The schema alone misses the running statistics of batch and instance norm.
    """
    info = torch._C._SchemaInfo(operator._schema)
    parameters = enumerate(parameters_of(operator))
    return tuple((at, x.name) for at, x in parameters if info.is_mutable(x.name))


def operator_name(operator: Any) -> tuple[str, str]:
    """An operator's namespace and name, such as `("aten", "add_")`."""
    namespace, _, name = operator._schema.name.partition("::")
    return namespace, name
