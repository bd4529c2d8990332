"""Giving a candidate's result the plain call's strides, and noticing when it cannot have them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.spec.arguments import extras_of
from autolayout.engine.spec.containers import distinct_tensors, swap_tensors
from autolayout.errors import UnfitPlanError, warn_once
from autolayout.functions.effects import output_graph
from autolayout.functions.recipe import Output
from autolayout.functions.runtime.copies import copy_in_order, is_pinned
from autolayout.support.strides import (
    Order,
    dense_strides,
    follows,
    is_dense_in,
    is_inflated,
    memory_order,
)
from autolayout.torch_api.tensors import next_node_number, node_number, storage_id, view_base

_IN_ARGUMENT = -1
_IN_COPY = -2


def sharing(
    outputs: list[Tensor], arguments: Iterable[Tensor] = (), copies: Iterable[Tensor] = ()
) -> list[int]:
    """For each output, whose memory it lies in."""
    owners = {storage_id(tensor): _IN_ARGUMENT for tensor in arguments}
    owners.update({storage_id(tensor): _IN_COPY for tensor in copies})
    return [owners.setdefault(storage_id(tensor), index) for index, tensor in enumerate(outputs)]


def describe_outputs(
    outputs: list[Tensor], shares: list[int], plain: list[Tensor], layout: str
) -> tuple[Output, ...]:
    """How to turn a candidate's outputs into the plain call's, or `UnfitPlanError`."""
    if [(t.shape, t.dtype) for t in outputs] != [(t.shape, t.dtype) for t in plain]:
        raise UnfitPlanError("its result differs in the number, shape or dtype of its tensors")
    if _IN_ARGUMENT in shares:
        raise UnfitPlanError("it returns a view of an argument, and the plain call does not")
    if sharing(outputs) != sharing(plain):
        raise UnfitPlanError("its outputs share memory in another way than the plain call's")
    tenants = Counter(storage_id(tensor) for tensor in distinct_tensors(plain))
    described = []
    for ours, theirs, owner in zip(outputs, plain, shares, strict=True):
        if ours.requires_grad != theirs.requires_grad:
            raise UnfitPlanError("its result differs in whether it requires gradients")
        if (ours.is_conj(), ours.is_neg()) != (theirs.is_conj(), theirs.is_neg()):
            raise UnfitPlanError("its result differs in its conjugate or negative bit")
        order = memory_order(theirs)
        alike = all(
            size < 2 or one == other
            for size, one, other in zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
        )
        # A copy would cut an output off from those that it overlaps, itself included.
        tied = tenants[storage_id(theirs)] > 1 or is_inflated(theirs)
        if tied and not alike and layout == "same":
            raise UnfitPlanError("its outputs overlap, and cannot be given the plain strides")
        gaps = not is_dense_in(theirs, order)
        if gaps and not alike and layout == "same":
            raise UnfitPlanError("the plain result has gaps, which a copy cannot be given")
        stays = layout != "same" or tied or gaps
        gives = memory_order(ours)
        wants = None if stays else order
        described.append(Output(str(ours.dtype), ours.requires_grad, owner, gives, wants))
    return tuple(described)


def misfit_of(
    outputs: list[Tensor], shares: list[int], expected: tuple[Output, ...], any_order: bool
) -> str | None:
    """How a result differs from the one that the plan was made for, if it does."""
    if len(outputs) != len(expected):
        return "its result has another number of tensors"
    for tensor, owner, output in zip(outputs, shares, expected, strict=True):
        if owner != output.shares:
            return "it returns a view for some inputs"
        form = tensor.dim(), str(tensor.dtype), tensor.requires_grad
        if form != (len(output.gives), output.dtype, output.grad):
            return "its result has another rank, dtype or need of gradients for some inputs"
        if tensor.layout is not torch.strided or not (any_order or follows(tensor, output.gives)):
            return "its result has another layout for some inputs"
        if tensor.__dict__ and (extras := extras_of(tensor)):
            return f"its result has {extras}"
    return None


def other_form(plain: list[Tensor], expected: tuple[Output, ...]) -> str | None:
    """How a plain call's result differs from that of the call which the plan was made on."""
    if len(plain) != len(expected):
        return "its result has another number of tensors"
    for tensor, output in zip(plain, expected, strict=True):
        if output.wants and not (
            tensor.dim() == len(output.wants) and follows(tensor, output.wants)
        ):
            return "its result has another layout for some inputs"
    return None


def would_lose_gaps(outputs: list[Tensor], expected: tuple[Output, ...]) -> bool:
    """Whether restoring the order would make a slice dense. Plans of 0.1.0 may ask for that."""
    return any(
        output.wants is not None
        and not (tensor.is_contiguous() or is_dense_in(tensor, output.gives))
        and not is_dense_in(tensor, memory_order(tensor))
        for tensor, output in zip(outputs, expected, strict=True)
    )


def restore_strides(
    result: Any, outputs: list[Tensor], expected: tuple[Output, ...], first_node: int
) -> Any:
    """`result` with each tensor in the plain call's order, or `UnfitPlanError`.

    Autograd nodes from `first_node` on were made by the call.
    """
    moves = {
        id(tensor): (tensor, output.wants)
        for tensor, output in zip(outputs, expected, strict=True)
        if output.wants is not None and tensor.stride() != dense_strides(tensor.shape, output.wants)
    }
    if not moves:
        return result
    ancestors = output_graph.ancestors(outputs, first_node)
    for tensor, order in moves.values():
        in_place = _is_own(tensor, first_node)
        # The backward of its users may have saved it, and expect the strides that forward saw.
        if id(tensor) in ancestors and not (in_place and is_dense_in(tensor, order)):
            raise UnfitPlanError(
                "another output is computed from one whose strides would have to be restored"
            )
        if (
            not in_place
            and tensor.requires_grad
            and (tensor.is_leaf or output_graph.is_hooked(tensor))
        ):
            raise UnfitPlanError("restoring the strides would cut an output from its gradient")
        if tensor.is_cpu and (tensor.is_shared() or is_pinned(tensor)):
            raise UnfitPlanError("its result is in shared or pinned memory, and a copy is not")
    return swap_tensors(result, {k: _moved(*move, first_node) for k, move in moves.items()})


def _is_own(tensor: Tensor, first_node: int) -> bool:
    """Whether a tensor is a node of the call's own graph, and no view."""
    if not tensor.requires_grad or view_base(tensor) is not None or tensor.grad_fn is None:
        return False
    return first_node <= node_number(tensor.grad_fn) < next_node_number()


def _moved(tensor: Tensor, order: Order, first_node: int) -> Tensor:
    if not _is_own(tensor, first_node):
        return _in_order(tensor, order)
    # A copy would be a new node. This keeps the old one, with its hooks and its version.
    tensor.data = _in_order(tensor.detach(), order)
    return tensor


def _in_order(tensor: Tensor, order: Order) -> Tensor:
    if is_dense_in(tensor, order):
        # Strides of size-1 dimensions still decide the memory format that later layers pick.
        return tensor.as_strided(tensor.shape, dense_strides(tensor.shape, order))
    return copy_in_order(tensor, order, "the result")


def make_contiguous(result: Any, first_node: int | None) -> Any:
    """`result` with each strided tensor contiguous. Without `first_node`, they are all copied."""
    outputs = [t for t in distinct_tensors(result) if t.layout is torch.strided]
    strided = [tensor for tensor in outputs if not tensor.is_contiguous()]
    if not strided:
        return result
    if first_node is None or any(type(t) is not Tensor or t.is_nested for t in strided):
        return swap_tensors(result, {id(t): _like(t, t.contiguous()) for t in strided})
    ancestors = output_graph.ancestors(outputs, first_node)
    # Autograd rebuilds a view from the strides of its base, so a base must not move under one.
    held = [t for t in outputs if id(t) in ancestors or output_graph.is_hooked(t)]
    bases = {id(view_base(tensor)) for tensor in held}
    own = {id(t) for t in strided if _is_own(t, first_node) and id(t) not in bases}
    stay = {id(tensor) for tensor in held} - own
    replacements = {}
    for tensor in outputs:
        order = tuple(range(tensor.dim()))
        if id(tensor) in stay and not tensor.is_contiguous():
            warn_once(
                "contiguous",
                'an output keeps its strides despite layout="contiguous", since a copy would be '
                "cut from the gradient that reaches it; call .contiguous() where it is made",
            )
        elif id(tensor) not in own and (id(view_base(tensor)) in own or not tensor.is_contiguous()):
            replacements[id(tensor)] = _like(tensor, copy_in_order(tensor, order, "the result"))
    for tensor in strided:
        if id(tensor) in own:
            _moved(tensor, tuple(range(tensor.dim())), first_node)
    return swap_tensors(result, replacements)


def _like(original: Tensor, copy: Tensor) -> Tensor:
    if type(original) is Tensor:
        copy.__dict__.update(original.__dict__)
    return copy
