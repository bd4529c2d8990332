"""Values that follow from weights alone, or from sizes alone."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.graph.nodes import Constant, Folded, Literal, Node, Template

_OF_WEIGHTS = (
    *("add", "sub", "mul", "div", "truediv", "neg", "exp", "pow", "sqrt", "rsqrt", "tanh"),
    *("sigmoid", "cat", "stack", "to", "float", "matmul", "mm", "linear", "norm", "mean", "sum"),
    *("_weight_norm", "flip", "repeat", "getitem", "embedding", "interpolate", "relu"),
)
_FACTORIES = ("arange", "linspace", "ones", "zeros", "full", "eye", "tensor")
_OF_LITERALS = (
    *_OF_WEIGHTS,
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "invert", "where", "masked_fill"),
    *("long", "int", "bool", "abs", "sign", "log", "sin", "cos", "ceil", "clamp", "floordiv"),
    *("min", "max", "outer", "triu", "tril", "roll", "zeros_like", "ones_like", "full_like"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "transpose", "permute"),
    *("contiguous", "clone"),
)
_MAX_GROWTH = 4  # A folded constant may be so many times as large as the weights that it is from.
_MAX_DEPTH = 64  # Of a literal, which is evaluated by recursion.


def weight(node: Node) -> Constant:
    return Constant(node.name, (node,), lambda values: values[node])


def combined(key: Hashable, function: Callable[..., Tensor], parts: Sequence[Any]) -> Constant:
    """A function of nodes that are constant, or None. The first one's weight keeps the copy."""
    constants = [part and part.constant for part in parts]
    sources = dict.fromkeys(x for each in constants if each for x in each.sources)

    def evaluate(values: dict[Node, Tensor]) -> Tensor:
        return function(*[each and each.evaluate(values) for each in constants])

    return Constant((key, *[each and each.key for each in constants]), tuple(sources), evaluate)


def key_of(template: Template) -> str:
    return repr(
        (getattr(template.target, "__name__", template.target), template.args, template.kwargs)
    )


def folded(name: str, plain: Node) -> Node | None:
    template, form = plain.op.template, plain.form
    if name not in _OF_WEIGHTS or not plain.inputs or not all(x.constant for x in plain.inputs):
        return None
    if form is None or not (form.is_fixed() and template.is_fixed()):
        return None
    call = template.bound(None)
    # Some operators ask for writable memory, which would count as a write to the weight.
    constant = combined(
        key_of(template), lambda *parts: call(*map(torch.clone, parts)), plain.inputs
    )
    given = sum(torch.Size(x.form.shape).numel() for x in constant.sources if x.form)
    is_small = 0 < torch.Size(form.shape).numel() <= max(_MAX_GROWTH * given, 1 << 18)
    return Node(plain.name, Folded(), [], form, constant) if is_small else None


def literal(name: str, plain: Node) -> Literal | None:
    """For a call of torch that writes to nothing."""
    parts = tuple([x.literal for x in plain.inputs])
    if name not in (_OF_LITERALS if parts else _FACTORIES) or not (plain.form and all(parts)):
        return None
    depth = 1 + max([part.depth for part in parts], default=0)
    return Literal(plain.op.template, parts, depth) if depth <= _MAX_DEPTH else None
