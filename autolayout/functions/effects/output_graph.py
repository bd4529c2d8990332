"""How a call's outputs hang in the autograd graph: on each other, and on what backward saved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autolayout.torch_api.tensors import (
    gradient_hooks,
    node_number,
    saved_by,
    share_write_count,
    storage_id,
    view_base,
    write_count,
)


@dataclass(frozen=True)
class OutputGraph:
    """The graph of a plain call, with an entry for each output."""

    parents: tuple[frozenset[int], ...]  # The outputs that it is directly computed from.
    marks: tuple[tuple[int, bool, bool], ...]
    saved: tuple[frozenset[int], ...]  # What its backward reads, among arguments and then outputs.

    @classmethod
    def of(cls, outputs: list[Tensor], arguments: list[Tensor], first_node: int) -> "OutputGraph":
        """Read the graph. Nodes before `first_node` are the caller's."""
        tensors = list(enumerate((*arguments, *outputs)))
        found, saved = [], []
        for nodes, reached in _walks(outputs, first_node):
            held = [tensor for node in nodes for tensor in saved_by(node)]
            found.append(reached)
            saved.append(frozenset(index for index, tensor in tensors if _is_among(tensor, held)))
        return cls(tuple(found), tuple(map(_marks, outputs)), tuple(saved))

    def difference(self, outputs: list[Tensor], first_node: int) -> str | None:
        """How the graph of other code's outputs differs from this one, if it does."""
        if tuple(map(_marks, outputs)) != self.marks:
            return "its outputs differ in their hooks, in retain_grad or in being leaves"
        if parents(outputs, first_node) != self.parents:
            return "its outputs depend on each other in another way in the autograd graph"
        return None

    def watch(self, outputs: list[Tensor], arguments: list[Tensor]) -> None:
        """Make backward raise if what the plain call would have saved is changed in place."""
        tensors = (*arguments, *outputs)
        for output, saved in zip(outputs, self.saved, strict=False):
            if saved and output.grad_fn is not None:
                # A write to a view takes the view's own node out of the graph.
                base = view_base(output)
                root = output if base is None or base.grad_fn is None else base
                node: Any = root.grad_fn
                node.register_prehook(_Unchanged([tensors[i] for i in saved], root.output_nr))


def _is_among(tensor: Tensor, held: list[Tensor]) -> bool:
    storage = storage_id(tensor)
    return any(storage_id(other) == storage and share_write_count(other, tensor) for other in held)


class _Unchanged:
    """Autograd's check of saved tensors, for those that the graph holds only a copy of."""

    def __init__(self, tensors: list[Tensor], slot: int) -> None:
        self._slot = slot
        self._watched = [(_counter_of(t), write_count(t), list(t.shape)) for t in tensors]

    def __call__(self, gradients: Sequence[Tensor | None]) -> None:
        if gradients[self._slot] is None:
            return
        for counter, version, shape in self._watched:
            if write_count(counter) != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: [{counter.type()} {shape}] is at version "
                    f"{write_count(counter)}; expected version {version} instead."
                )


def _counter_of(tensor: Tensor) -> Tensor:
    """A tensor that counts the same writes, but keeps neither memory nor graph alive."""
    counter = tensor.detach()
    counter.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return counter


def _marks(tensor: Tensor) -> tuple[int, bool, bool]:
    return len(gradient_hooks(tensor)), tensor.retains_grad, tensor.is_leaf


def is_hooked(tensor: Tensor) -> bool:
    """Whether a hook or `retain_grad` waits for the gradient at this very tensor."""
    return bool(gradient_hooks(tensor)) or tensor.retains_grad


def parents(outputs: list[Tensor], first_node: int) -> tuple[frozenset[int], ...]:
    """For each output, the other outputs that it is directly computed from."""
    if sum(tensor.requires_grad for tensor in outputs) < 2:
        return (frozenset(),) * len(outputs)
    return tuple(reached for _, reached in _walks(outputs, first_node))


def ancestors(outputs: list[Tensor], first_node: int) -> set[int]:
    """The `id` of each output that another one is computed from."""
    return {id(outputs[index]) for reached in parents(outputs, first_node) for index in reached}


def _walks(outputs: list[Tensor], first_node: int) -> Iterator[tuple[set[Any], frozenset[int]]]:
    """For each output, the nodes of its backward up to other outputs, and those outputs."""
    numbered = list(enumerate(outputs))[::-1]
    edges = {(tensor.grad_fn, tensor.output_nr): index for index, tensor in numbered}
    leaves = {id(tensor): index for index, tensor in numbered}
    for output in outputs:
        nodes, reached = set(), set()
        pending: list[Any] = [] if output.grad_fn is None else [output.grad_fn]
        while pending:
            node = pending.pop()
            if node in nodes or node_number(node) < first_node:
                continue
            nodes.add(node)
            for parent, slot in node.next_functions:
                if parent is None:
                    continue
                leaf = getattr(parent, "variable", None)
                index = edges.get((parent, slot)) if leaf is None else leaves.get(id(leaf))
                if index is not None:
                    reached.add(index)
                elif leaf is None:
                    pending.append(parent)
        yield nodes, frozenset(reached)
