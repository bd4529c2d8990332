"""Adds to a program the writes to its inputs."""

import torch

from autolayout.errors import DeclinedError
from autolayout.graph import nodes
from autolayout.graph.nodes import Node
from autolayout.graph.runtime.builder import GraphBuilder
from autolayout.layers.transformers import Scatter
from autolayout.program.call import named
from autolayout.program.program import Role
from autolayout.program.windows import Window, broadcast, sliced


def append(builder: GraphBuilder, node: Node) -> Window:
    (past, new, whole), dim = (builder.windows[x] for x in node.inputs), node.op.dim
    start = whole.shape[dim] - new.shape[dim]
    if past is not None and builder.sizes.value(node.op.copies):
        builder.copy(past, sliced(whole, dim, 0, start))
    builder.copy(new, sliced(whole, dim, start, new.shape[dim]))
    return whole


def write(builder: GraphBuilder, node: Node) -> None:
    """One that waits takes its value now, since that may lie in an input too."""
    target, value, rows = (builder.windows[x] for x in node.inputs)
    if builder.buffers[target.slot].role is not Role.INPUT:
        raise nodes.UnsupportedError("it writes to an input through a view that needs a copy")
    if node.op.waits and rows is not None:  # A bad index would come to light too late.
        raise nodes.UnsupportedError("it reads an input before it writes to some rows of it")
    if rows is not None:
        _scatter(builder, target, node.op.dim, value, rows)
        return
    if node.op.waits and builder.buffers[value.slot].role in (Role.INPUT, Role.MADE):
        given, value = value, builder.new(value.shape, target.dtype)
        builder.copy(given, value)
    pair = _fitted(value, target.shape), target
    if node.op.waits:
        builder.waiting.append(pair)
    else:
        builder.copy(*pair)


def _fitted(value: Window, shape: tuple[int, ...]) -> Window:
    if any(has != 1 and has != wants for has, wants in zip(value.shape[::-1], shape[::-1])):  # noqa: B905
        raise nodes.UnsupportedError("a value does not fit what it is written to")
    return broadcast(value, shape)


def _scatter(builder: GraphBuilder, target: Window, dim: int, value: Window, rows: Window) -> None:
    shape = (*target.shape[:dim], rows.shape[0], *target.shape[dim + 1 :])
    value = builder.converted(_fitted(value, shape), target.dtype)
    if not builder.target.emit(builder, Scatter(target, dim, value, rows)):
        builder.write(named(_by_torch, dim), target, rows, value)


def _by_torch(dim: int, target: torch.Tensor, rows: torch.Tensor, value: torch.Tensor) -> None:
    if not 0 <= rows.min() <= rows.max() < target.shape[dim]:
        raise DeclinedError("an index is negative or too large")
    target.index_copy_(dim, rows, value)
