"""Finds attention that is written out: a product, a scale, a mask, a softmax and a product."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from autolayout.graph.nodes import (
    Chain,
    Graph,
    Node,
    Opaque,
    Reshape,
    Rounded,
    Softmax,
    WrittenAttention,
)
from autolayout.support.dtypes import LAYER_DTYPES

_BATCHED = (torch.bmm, "bmm")
_PRODUCTS = (*_BATCHED, torch.matmul, operator.matmul, "matmul")
_SOFTMAXES = (torch.softmax, F.softmax, "softmax")
_FILLS = (torch.masked_fill, "masked_fill", "masked_fill_")


def join_attention(graph: Graph) -> None:
    """The second product takes the place of all. Chains must still have one operation each."""
    users = graph.users()
    for node in graph.nodes:
        if (factors := _factors(node)) and (found := _leading_to(node, users, *factors)):
            node.op, node.inputs = found
            node.fused = ["attention"]


def _leading_to(
    last: Node, users: dict[Node, Any], node: Node, v: Node
) -> tuple[WrittenAttention, list[Any]] | None:
    """Walks back from the weights, which are `node`, to the first product."""
    steps, scores, mask, fill, scale = [replace(last)], None, None, None, None
    matrix, in_half = node.shape[-2:], False
    while len(users[node]) == 1 and node.inputs and node.shape[-2:] == matrix:
        steps.append(node)
        following, may_mask = node.inputs[:1], scores == node.shape and not (mask or scale)
        if type(node.op) is Reshape or (type(node.op) is Rounded and scores is None):
            pass
        elif scores is None:
            if not _is_softmax(node):
                break
            scores = node.shape
        elif factors := _factors(node):
            inputs = [*factors, v, mask]
            if len(scores) > 4 or any(x in steps or x.is_owned for x in filter(None, inputs)):
                break
            return WrittenAttention(scale or 1.0, scores, fill, in_half, tuple(steps[::-1])), inputs
        elif scale is None and (factor := _factor(node)):
            scale = factor
        elif may_mask and (added := _addends(node)):
            *following, mask = added
            in_half = node.dtype == torch.float16
        elif may_mask and (filled := _filling(node)):
            mask, fill = filled
        else:
            break
        if type(node.op) is not Reshape and following[0].shape != node.shape:
            break
        node = following[0]
    return None


def _arguments(node: Node, targets: tuple[Any, ...]) -> list[Any]:
    """Those by position, if it calls one of `targets` for a result in a dtype of layers."""
    is_call = type(node.op) is Opaque and node.op.layout == "captured"
    if not (is_call and node.op.template.target in targets and node.dtype in LAYER_DTYPES):
        return []
    return node.positional()


def _factors(node: Node) -> list[Node]:
    """Of a product of matrices whose batches are not broadcast."""
    found = _arguments(node, _PRODUCTS)
    if len(found) != 2 or min(len(x.shape) for x in found) < 2:
        return []
    is_alike = node.op.template.target in _BATCHED or found[0].shape[:-2] == found[1].shape[:-2]
    return found if is_alike else []


def _is_softmax(node: Node) -> bool:
    if type(node.op) is Softmax:
        return node.op == Softmax(len(node.shape) - 1, False)
    if not (found := _arguments(node, _SOFTMAXES)):
        return False
    dim = found[1] if len(found) > 1 else node.op.template.kwargs.get("dim")
    return dim in (-1, len(node.shape) - 1) and found[0].dtype in LAYER_DTYPES


def _factor(node: Node) -> float | None:
    """If it multiplies its input by a number, or divides it by one."""
    if type(node.op) is not Chain or len(node.op.steps) != 2:
        return None
    number, step = node.op.steps
    if number.name != "number" or not 1e-6 < abs(number.low) < 1e6:
        return None
    if step.name == "div" and step.a == 0:
        return 1 / number.low
    return number.low if step.name == "mul" else None


def _addends(node: Node) -> list[Node]:
    """The scores, and then the mask."""
    is_sum = type(node.op) is Chain and [step.name for step in node.op.steps] == ["add"]
    return node.inputs if is_sum and len(node.inputs) == 2 else []


def _filling(node: Node) -> tuple[Node, float] | None:
    found = _arguments(node, _FILLS)
    if len(found) != 3 or type(found[2]) not in (int, float):
        return None
    is_usual = -torch.finfo(torch.float32).max <= found[2] <= -1 or found[2] == -math.inf
    return (found[1], float(found[2])) if is_usual else None
