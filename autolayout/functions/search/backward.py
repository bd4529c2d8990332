"""Backward in trial runs, unnoticed by the caller's graph, hooks and `.grad`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.spec.containers import distinct_tensors
from autolayout.engine.tuning.noise import noise_like
from autolayout.engine.tuning.turn import shared_with_backward
from autolayout.functions.invocation import Invocation
from autolayout.support.strides import dense_strides, memory_order
from autolayout.torch_api.tensors import gradient_hooks, node_number


def detached(call: Invocation) -> Invocation:
    """The call on the same memory, cut off from the graph that made its arguments."""
    if not torch.is_grad_enabled():
        return call
    needy = [tensor for tensor in call.tensors if tensor.requires_grad]
    return call.swapped({id(tensor): tensor.detach().requires_grad_() for tensor in needy})


@dataclass(frozen=True)
class Backward:
    """Differentiates results with respect to the arguments and to `parameters`."""

    parameters: tuple[Tensor, ...]
    seeds: tuple[Tensor, ...]

    @classmethod
    def of(cls, result: Any, call: Invocation, first_node: int) -> "Backward | None":
        """Read the graph of a plain result. Nodes before `first_node` are the caller's."""
        outputs = _differentiable(result)
        if not outputs:
            return None
        seeds = tuple(_seed(output, index) for index, output in enumerate(outputs))
        return cls(_parameters(outputs, call, first_node), seeds)

    def gradients(self, result: Any, call: Invocation) -> list[Tensor | None]:
        inputs = [*(tensor for tensor in call.tensors if tensor.requires_grad), *self.parameters]
        outputs = _differentiable(result)
        if not inputs:
            return []
        with shared_with_backward(), torch.autocast(outputs[0].device.type, enabled=False):
            return list(torch.autograd.grad(outputs, inputs, self.seeds, allow_unused=True))


def _differentiable(result: Any) -> list[Tensor]:
    return [tensor for tensor in distinct_tensors(result) if tensor.grad_fn is not None]


def _seed(output: Tensor, seed: int) -> Tensor:
    strides = dense_strides(output.shape, memory_order(output))
    return noise_like(output.new_empty_strided(output.shape, strides), seed)


def _parameters(outputs: list[Tensor], call: Invocation, first_node: int) -> tuple[Tensor, ...]:
    """The leaves, other than arguments, that the function differentiates through, and that have no
    hook, which a trial would fire."""
    arguments = {id(tensor) for tensor in call.tensors}
    seen = {tensor.grad_fn for tensor in call.tensors} | {None}
    pending: list[Any] = [output.grad_fn for output in outputs]
    found = []
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            found.append(node.variable)
        elif node_number(node) < first_node:
            return ()  # The way to a leaf could lead through the caller's graph, and free it.
        pending += [parent for parent, _ in node.next_functions]
    return tuple(x for x in found if id(x) not in arguments and not gradient_hooks(x))
