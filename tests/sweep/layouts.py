"""One call, with its tensors in other layouts."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from autolayout.functions.strategies import copying


class Call(NamedTuple):
    args: tuple
    kwargs: dict


def is_strided(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def strided_tensors(tree: Any) -> list[Tensor]:
    """Each once."""
    return list({id(leaf): leaf for leaf in tree_leaves(tree) if is_strided(leaf)}.values())


def with_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    new = {id(tensor): change(tensor) for tensor in strided_tensors(call)}
    return tree_map(
        lambda leaf: new.get(id(leaf), leaf), call, is_leaf=lambda x: isinstance(x, torch.Size)
    )


def relaid(call: Call, layout: Callable[[Tensor], Tensor]) -> Call:
    """The call on new leaves, each made by `layout` from the old tensor."""
    return with_tensors(call, lambda t: layout(t).detach().requires_grad_(t.requires_grad))


def as_given(tensor: Tensor) -> Tensor:
    memory = tensor.untyped_storage().clone()
    twin = tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    twin = torch._neg_view(twin) if tensor.is_neg() else twin
    return twin.conj() if tensor.is_conj() else twin


def in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor.detach())


def column_major(tensor: Tensor) -> Tensor:
    return in_order(tensor, tuple(reversed(range(tensor.dim()))))


def with_gaps(tensor: Tensor) -> Tensor:
    return tensor.new_zeros((*tensor.shape, 2))[..., 0].copy_(tensor.detach())


COPYING = {
    "contiguous": copying.contiguous,
    "channels_last": copying.channels_last,
    "reordered": copying.reordered,
}
LAYOUTS = {"as given": as_given, "column-major": column_major, "with gaps": with_gaps}


def other_layouts(call: Call) -> Iterator[Call]:
    """The call in each layout that a strategy might copy it into."""
    tensors = {str(id(tensor)): tensor for tensor in strided_tensors(call)}
    yield relaid(call, lambda t: in_order(t, tuple(range(t.dim()))))
    for propose in COPYING.values():
        for orders in propose(tensors):
            yield relaid(
                call, lambda t, o=orders: in_order(t, o[str(id(t))]) if str(id(t)) in o else t
            )
