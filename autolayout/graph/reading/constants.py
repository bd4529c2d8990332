"""Values that follow from weights alone, or from sizes alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.spec.identity import digest
from autolayout.graph.formulas import Formula, Literal, Place, Template
from autolayout.graph.nodes import MAY_RAISE, Constant, Folded, Graph, Node, Opaque
from autolayout.graph.sizes import Form
from autolayout.program.call import Call, named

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
_MAY_RAISE = ("getitem", "embedding", "div", "floordiv", "masked_fill")  # Of those, for a value.
_SELECTIONS = "where", "masked_fill"
_MAX_GROWTH = 4  # A folded constant may be so many times as large as the weights that it is from.
_MAX_DEPTH = 64  # Of a literal. Each is computed from the start.
_MAX_REPEATS = 8  # How often, on average, folding may compute a step that constants share.

MAX_STEPS = 1024  # Of one constant. What follows them is computed in each call.
FEW_STEPS = 8  # The same in a graph whose constants share too many.


def weight(node: Node) -> Constant:
    return Constant(node.name, (node,), Formula(None, ()))


def combined(call: Call, parts: Sequence[Any]) -> Constant:
    """A function of nodes that are constant, or None. The first one's weight keeps the copy."""
    constants = [part and part.constant for part in parts]
    sources = dict.fromkeys(x for each in constants if each for x in each.sources)
    formula = Formula(call, tuple([each and each.formula for each in constants]))
    keys = [each and each.key for each in constants]
    return Constant(digest((repr(call), *keys)), tuple(sources), formula)


def laid_out(source: Node, form: Form) -> Constant | None:
    """The constant of a copy with these strides, on which a later `view` may depend."""
    is_constant = source.constant and form.is_fixed()
    return combined(named(_with_strides, form.strides), [source]) if is_constant else None


def _with_strides(strides: tuple[int, ...], x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, strides).copy_(x)


def reshaped(source: Node, form: Form) -> Constant | None:
    if not (source.constant and form.is_fixed()):
        return None
    return combined(Template("reshape", (Place(0), form.shape), {}).call(), [source])


def folded(name: str, plain: Node, max_steps: int) -> Node | None:
    template, form = plain.op.template, plain.form
    if name not in _OF_WEIGHTS or not plain.inputs or not all(x.constant for x in plain.inputs):
        return None
    if form is None or not (form.is_fixed() and template.is_fixed):
        return None
    constant = combined(template.call(), plain.inputs)
    given = sum(torch.Size(x.form.shape).numel() for x in constant.sources if x.form)
    is_small = 0 < torch.Size(form.shape).numel() <= max(_MAX_GROWTH * given, 1 << 18)
    if not is_small or len(constant.formula.steps()) - len(constant.sources) > max_steps:
        return None
    return Node(plain.name, Folded(), [], form, constant, plain=plain)


def literal(name: str, plain: Node) -> Literal | None:
    """For a call of torch that writes to nothing."""
    parts = tuple([x.literal for x in plain.inputs])
    if name not in (_OF_LITERALS if parts else _FACTORIES) or not (plain.form and all(parts)):
        return None
    depth = 1 + max([part.depth for part in parts], default=0)
    return Literal(plain.op.template, parts, depth) if depth <= _MAX_DEPTH else None


def drop_repeats(graph: Graph) -> None:
    """A call of torch that another has made already, as each layer does for a mask, is dropped."""
    first: dict[Any, Node] = {}
    same: dict[Any, Node] = {}
    for node in graph.nodes if not graph.written else ():
        for each in filter(None, (node, node.plain)):
            each.inputs = [same.get(x, x) for x in each.inputs]
        is_pure = type(node.op) is Opaque and node.op.layout in ("captured", "any")
        is_pure = is_pure and not node.op.copies_first and node.fused[0] in _SELECTIONS
        if is_pure and node not in graph.outputs and not any(x.is_owned for x in node.sources()):
            same[node] = first.setdefault((repr(node.op), *node.inputs), node)
            node.is_absorbed = same[node] is not node


def keep_errors(graph: Graph) -> None:
    """Leave to torch what may raise and would never be computed, as an index that nobody reads."""
    computed = {x for x in graph.outputs if type(x) is Node}
    for node in reversed(graph.nodes):
        plain = node.plain if node.plain and type(node.op) in (Folded, Literal) else node
        if plain is not node and node not in computed and plain.fused[0] in _MAY_RAISE:
            node.op, node.inputs, node.fused = plain.op, plain.inputs, plain.fused
            node.constant = node.literal = None
        if node in computed or type(node.op) in MAY_RAISE:
            computed.update(plain.sources())


def repeat_too_much(graph: Graph) -> bool:
    """Each constant is computed from the weights, so a chain is quadratic if each link is read."""
    needed = {x for x in graph.outputs if type(x) is Node}
    for node in reversed(graph.nodes):
        if node in needed or type(node.op) in MAY_RAISE:
            needed.update(node.sources())
    folded = [node.constant for node in needed if type(node.op) is Folded]
    steps = [step for each in folded if each for step in each.formula.steps() if step.function]
    return len(steps) > max(_MAX_REPEATS * len(set(steps)), FEW_STEPS * len(folded))
