"""Finds what decoders write out: RMS norms, rotary embeddings and the repeating of shared heads.

Chains must still have one operation each.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autolayout.graph import nodes
from autolayout.graph.formulas import Place, Template
from autolayout.graph.nodes import Chain, Graph, Node, Opaque, Reshape, View
from autolayout.support.dtypes import LAYER_DTYPES


def join_norms(graph: Graph) -> None:
    """x * rsqrt(mean(x ** 2) + eps). A cast back to 16 bits and a weight may follow."""
    users = graph.users()
    for node in graph.nodes:
        for x, factor in _either_way(_operands(node, "mul")):
            if (eps := _eps_of(factor, _uncast(x))) and x.shape == node.shape:
                factor.is_absorbed = factor.inputs[0].inputs[0].is_absorbed = True
                _become_norm(node, _uncast(x), eps, users)


def _become_norm(node: Node, x: Node, eps: float, users: dict[Node, Any]) -> None:
    def only_user() -> Any:
        return users[node][0] if len(users[node]) == 1 else None

    weight = None
    if (cast := only_user()) and type(cast.op) is nodes.Rounded and cast.dtype == x.dtype:
        node = cast
    for own, other in _either_way(_operands(user, "mul")) if (user := only_user()) else ():
        is_weight = other.constant and other.shape == node.shape[-1:]
        if own is node and is_weight and user.dtype == node.dtype:
            node, weight = user, other
    call = _by_torch(node, _rms_norm, [x, *filter(None, [weight])], node.dtype, eps)
    node.op, node.inputs = nodes.WrittenNorm(eps), [x, weight, None]
    node.plain, node.fused = call, ["rms_norm"]


def _eps_of(factor: Node, x: Node) -> float | None:
    """If `factor` is the inverse root of the mean square of x."""
    given = _arguments(factor, "rsqrt") or _arguments(factor, "pow")
    if given[1:] != [-0.5] * (factor.fused == ["pow"]) or not given or x.is_owned:
        return None
    total = given[0]
    steps = _steps(total) if type(total) is Node else ()
    if [step.name for step in steps] != ["number", "add"]:
        return None
    mean, eps = total.inputs[0], steps[0].low
    if not (given := _arguments(mean, "mean")) or mean.dtype != torch.float32:
        return None
    options = dict(zip(("dim", "keepdim"), given[1:], strict=False)) | mean.op.template.kwargs
    is_last = any(options == {"dim": dim, "keepdim": True} for dim in (-1, len(x.shape) - 1))
    squared = _operands(given[0], "mul")
    is_square = len(squared) == 2 and all(_uncast(each) is x for each in squared)
    return eps if is_last and is_square and eps > 0 and x.dtype in LAYER_DTYPES else None


def _rms_norm(dtype: torch.dtype, eps: float, x: Tensor, weight: Tensor | None = None) -> Tensor:
    wide = F.rms_norm(x.float(), x.shape[-1:], weight if weight is None else weight.float(), eps)
    return wide.to(dtype)


def join_rotations(graph: Graph) -> None:
    """x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin."""
    for node in graph.nodes:
        for straight, crossed in _either_way(_operands(node, "add")):
            for rotated, sin in _either_way(_operands(crossed, "mul")):
                for x, cos in _either_way(_operands(straight, "mul")):
                    is_usual = len(node.shape) == 4 and x.shape == node.shape
                    is_usual &= straight.dtype == crossed.dtype == node.dtype
                    is_usual &= not (x.is_owned or cos.is_owned or sin.is_owned)
                    if is_usual and _is_rotated(rotated, x):
                        node.op, node.inputs, node.fused = nodes.Rotary(), [x, cos, sin], ["rotary"]
                        node.plain = _by_torch(node, _rotary, node.inputs)


def _is_rotated(joined: Node, x: Node) -> bool:
    if (
        joined.op != nodes.Join(3)
        or len(joined.inputs) != 2
        or type(depth := x.shape[3]) is not int
    ):
        return False
    negated, first = joined.inputs
    steps = [(step.name, step.low) for step in _steps(negated)]
    if steps != [("number", -1), ("mul", 0)]:
        return False
    return [_start_of(half, x) for half in (first, negated.inputs[0])] == [0, depth / 2]


def _start_of(half: Node, x: Node) -> int | None:
    """If it is a half of x along the last dimension."""
    size = x.shape[3] // 2
    if type(half.op) is not View or half.inputs != [x] or half.shape != (*x.shape[:3], size):
        return None
    template = half.op.template
    if template.target in ("chunk", torch.chunk):
        return template.item * size
    index = template.args[1] if template.target is operator.getitem else None
    if (
        type(index) is not tuple
        or type(last := index[-1]) is not slice
        or last.step not in (None, 1)
    ):
        return None
    return (last.start or 0) if type(last.start or 0) is int else None


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def share_heads(graph: Graph) -> None:
    """Attention reads the keys and values that heads share from before their repeating."""
    for node in graph.nodes:
        if type(node.op) is nodes.Attention and node.plain:
            k, v = map(_unrepeated, node.inputs[1:3])
            has_all_heads = len({x.shape[1:2] for x in (node, *node.inputs[:3])}) == 1
            if k and v and k.shape[1] == v.shape[1] and has_all_heads:
                node.inputs[1].is_absorbed = node.inputs[2].is_absorbed = True
                node.inputs[1:3] = k, v
                given = [x for x in node.inputs if x]
                node.plain = _by_torch(node, _grouped, given, node.op.scale, node.op.is_causal)


def _unrepeated(node: Node) -> Node | None:
    """Of `x[:, :, None].expand(...).reshape(...)` or `x.repeat_interleave(n, 1)`."""
    x: Any = None
    if given := _arguments(node, "repeat_interleave"):
        dims = [*given[2:], *node.op.template.kwargs.values()]
        x = given[0] if len(node.inputs) == 1 and dims == [1] else None
    elif type(node.op) is Reshape and type((wide := node.inputs[0]).op) is View:
        is_expanded = wide.op.template.target == "expand" and len(wide.shape) == 5
        x = is_expanded and _before_new_axis(wide.inputs[0], (*wide.shape[:2], *wide.shape[3:]))
    if not x or len(x.shape) != 4 or x.is_owned or x.dtype != node.dtype:
        return None
    return x if (x.shape[0], *x.shape[2:]) == (node.shape[0], *node.shape[2:]) else None


def _before_new_axis(node: Node, shape: tuple[Any, ...]) -> Node | None:
    """If it is a tensor of this shape, with a third dimension of size 1 put in."""
    is_index = type(node.op) is View and node.op.template.target is operator.getitem
    if not (is_index or type(node.op) is Reshape) or node.shape != (*shape[:2], 1, *shape[2:]):
        return None
    return node.inputs[0] if node.inputs[0].shape == shape else None


def _grouped(
    scale: Any, is_causal: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any = None
) -> Tensor:
    return F.scaled_dot_product_attention(
        q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=True
    )


def _by_torch(node: Node, function: Callable[..., Tensor], inputs: list[Node], *first: Any) -> Node:
    """A node's `plain`, for a function of some constants and these inputs."""
    autocast = node.plain.op.template.autocast if node.plain else None
    template = Template(function, (*first, *map(Place, range(len(inputs)))), {}, autocast=autocast)
    return Node(node.name, Opaque(template), list(inputs), node.form)


def _steps(node: Node) -> tuple[Any, ...]:
    return node.op.steps if type(node.op) is Chain else ()


def _operands(node: Node, name: str) -> list[Node]:
    """If it is this operation on two tensors."""
    steps = _steps(node)
    is_such = len(steps) == 1 and steps[0].name == name
    return [node.inputs[at] for at in steps[0][1:3]] if is_such else []


def _either_way(pair: list[Node]) -> list[list[Node]]:
    return [pair, pair[::-1]] if pair else []


def _arguments(node: Node, name: str) -> list[Any]:
    """Those by position, if it calls torch's function of this name."""
    if type(node.op) is not Opaque or node.op.layout != "captured" or node.op.copies_first:
        return []
    targets = name, getattr(torch, name), getattr(operator, name, name)
    return node.positional() if node.op.template.target in targets else []


def _uncast(node: Node) -> Node:
    """A cast from 16 bits to float32 changes no value."""
    is_cast = type(node.op) is Reshape and node.inputs[0].shape == node.shape
    return _uncast(node.inputs[0]) if is_cast else node
