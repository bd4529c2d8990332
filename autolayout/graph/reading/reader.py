"""Turns the FX graph of a capture into nodes. What has no recogniser stays torch's own."""

import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

from autolayout.engine.spec.containers import leaves, tensors_in
from autolayout.graph import nodes
from autolayout.graph.formulas import Item, Place, Template
from autolayout.graph.nodes import Graph, Node, Opaque, UnsupportedError
from autolayout.graph.reading import constants, integers, pointwise, recognisers
from autolayout.graph.reading.aliases import Aliases
from autolayout.graph.reading.appends import Appends
from autolayout.graph.reading.floats import Floats, narrowed
from autolayout.graph.reading.patches import Patches
from autolayout.graph.reading.precision import Autocast, widening_of
from autolayout.graph.reading.recognisers import RECOGNISERS
from autolayout.graph.reading.updates import Updates
from autolayout.graph.reading.writes import (
    argument,
    is_idle_dropout,
    name_of,
    operator_of,
    written_by,
)
from autolayout.graph.sizes import Form, Open, is_number, number_of
from autolayout.hardware.devices import CPU
from autolayout.layers.chain import BINARY
from autolayout.layers.recurrence import recurrent
from autolayout.support.dtypes import HALF_DTYPES, LAYER_DTYPES
from autolayout.support.interrupts import own
from autolayout.targets.lookup import on_host
from autolayout.torch_api.dynamo import (
    OPEN_FLOAT,
    example_of,
    is_autocast_switch,
    is_grad_switch,
    is_module_state,
    is_padding,
    is_registered_operator,
    is_usage_log,
)
from autolayout.torch_api.schemas import changes_view
from autolayout.torch_api.tensors import is_zero_without_memory

_TRANSPOSES = ("numpy_T", "mT", "matrix_H", "mH")  # How torch 2.16 captures `.T` and its like.
_RESHAPES = (
    "view",
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "view_as",
    "reshape_as",
)
_SAME_VALUES = (
    "contiguous",
    "clone",
    "detach",
    "to",
    "float",
    "half",
    "bfloat16",
    "type_as",
    "type",
    "cpu",
)
# These depend on where a tensor lies in its storage, or change a tensor that other nodes describe.
_REFUSED = re.compile(
    r".*(as_strided|resize|storage|data_ptr|_reshape_alias|set_autocast).*"
    r"|(set|t|transpose|swap.*|.*squeeze|requires_grad)_"
)
_ANY_LAYOUT = (
    "interpolate",
    "pad",
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "avg_pool2d",
    "prelu",
    "elu",
    "mish",
    "softplus",
    "pixel_shuffle",
)


def is_torchs(node: fx.Node) -> bool:
    """Whether its name means what it means in `torch`, as opposed to a custom operator's."""
    name, target = name_of(node), node.target
    is_public = any(getattr(home, name, None) is target for home in (torch, F, operator))
    is_public |= is_padding(target)
    is_misleading = target is torch.batch_norm or is_registered_operator(target)
    return node.op == "call_method" or (is_public and not is_misleading)


def plain_name(node: fx.Node) -> str:
    """`iadd` and `add_` as `add`."""
    name = name_of(node)
    name = name.strip("_") if name in ("__eq__", "__ne__") else name  # In torch 2.11.
    return name[1:] if name in ("iadd", "isub", "imul", "itruediv") else name.removesuffix("_")


class Reader:
    """Raises `UnsupportedError` for a graph that must run as it is."""

    def __init__(
        self, module: fx.GraphModule, examples: list[Any], fuses_on: torch.device | None = None
    ) -> None:
        """With a device, what a nest can compute becomes a `Fused` node, and writes are patches."""
        self._module, self._examples = module, examples
        self._fuses, self._device = fuses_on is not None, fuses_on or CPU

    def read(self) -> Graph:
        graph = self._read(constants.MAX_STEPS)
        return self._read(constants.FEW_STEPS) if constants.repeat_too_much(graph) else graph

    def _read(self, max_steps: int) -> Graph:
        self._max_steps = max_steps  # Of a folded constant.
        self._values: dict[fx.Node, Any] = {}
        self._graph = Graph([], [], {}, len(self._examples), fuses=self._fuses, device=self._device)
        captured, self._aliases = self._module.graph, Aliases(self._module.graph)
        self._appends = Appends(captured, self._aliases, self._examples, may_grow=not self._fuses)
        self._floats = Floats(captured, self._graph)
        self._listed: set[Node] = set()
        self._autocast = Autocast()
        self._numbers: set[Any] = set()
        self._updates: Updates | Patches = Updates(self._aliases, self._values, self._add)
        if self._fuses:
            self._updates = Patches(captured, self._aliases, self._values, self._made, self._add)
        self._appends.extend(self._graph)
        for node in self._module.graph.nodes:
            self._check(node)
            if node.op == "placeholder":
                self._values[node] = self._input(node, position := len(self._values))
                if self._updates.note_input(node, self._examples[position]):
                    self._values[node].constant = None
                    self._graph.written += (position,)
            elif node.op == "output":
                self._graph.outputs = self._outputs(node)
                self._numbers |= self._updates.finish()
            elif is_grad_switch(node.target):
                self._graph.grad_after = bool(node.args[0])
            elif is_autocast_switch(node.target):
                self._autocast.switch(node)
            elif not is_usage_log(node.target):
                self._values[node] = self._updates.call(node, self._call)
                for target in written_by(node):
                    if not self._aliases.storages[target] & (
                        self._aliases.owned | self._aliases.given
                    ):
                        self._values[target] = self._values[node]
        if any(type(x) is Open and x.symbols - self._graph.symbols.keys() for x in self._numbers):
            raise UnsupportedError("a size or a number in it depends on values")
        self._autocast.require_closed()
        constants.keep_errors(self._graph)
        self._graph.growth = self._appends.growth(self._graph)
        return self._graph

    def _outputs(self, node: fx.Node) -> list[Any]:
        """A value and its clone are one node so far, but the caller gets memory for each."""
        returned: Any = node.args[0]
        values: dict[fx.Node, Any] = {
            x: self._appends.results.get(x) or self._updates.output(x) or self._values[x]
            for x in node.all_input_nodes
        }
        seen = set()
        for source, value in values.items():
            if type(value) is Node:
                if value in seen:
                    twin = Node(source.name, nodes.Reshape(), [value], value.form)
                    values[source] = self._add(twin)
                seen.add(value)
        return list(map_arg(returned, values.__getitem__))

    def _check(self, node: fx.Node) -> None:
        name, example = name_of(node), example_of(node)
        is_call = node.op in ("call_function", "call_method")
        if node.op in ("call_module", "get_attr") or (is_call and not _is_understood(node)):
            raise UnsupportedError(f"it calls {name or node.name}, whose effects are unknown")
        if is_call and _is_replaced(node):
            raise UnsupportedError(f"tensors have been given another operator {name}")
        if is_call and (_REFUSED.fullmatch(name) or _changes_view(node)):
            raise UnsupportedError(f"it calls {name}")
        numbers = [x for x in leaves(example) if is_number(x)]
        # A conjugate is computed as a value, so it can neither come from the caller nor go there.
        is_inner = self._fuses and is_call and all(x.op != "output" for x in node.users)
        for tensor in tensors_in(example):
            is_plain = type(tensor).__name__ == "FakeTensor" and tensor.layout is torch.strided
            is_plain &= is_inner or not (tensor.is_conj() or tensor.is_neg())
            if not is_plain or tensor.device != self._device:
                raise UnsupportedError(f"it has tensors other than dense ones on {self._device}")
            numbers += [*tensor.shape, *tensor.stride()]
        self._numbers.update(map(number_of, numbers))

    def _input(self, node: fx.Node, position: int) -> Any:
        example = example_of(node)
        if OPEN_FLOAT in node.meta:
            return self._floats.given(node, position)
        if not isinstance(example, Tensor):
            if not is_number(example):
                raise UnsupportedError(f"it takes a {type(example).__name__}")
            number = number_of(example)
            if type(number) is Open and number.text.isidentifier():
                self._graph.symbols[number.text] = position
            return number
        if is_zero_without_memory(self._examples[position]):
            raise UnsupportedError("it takes a tensor without memory")
        made = self._add(Node(node.name, nodes.Input(position), [], form := Form.of(example)))
        if is_module_state(self._examples[position]) and form.is_fixed():
            made.constant = constants.weight(made)
        return made

    def _add(self, node: Node) -> Node:
        for source in node.sources():
            if source not in self._listed:  # A recogniser has made it.
                self._add(source)
        self._listed.add(node)
        self._graph.nodes.append(node)
        return node

    def _call(self, node: fx.Node) -> Any:
        example = example_of(node)
        if OPEN_FLOAT in node.meta:
            return self._floats.computed(node, map_arg(node.args, self._values.__getitem__))
        if is_number(example) or (isinstance(example, torch.Size) and not tensors_in(example)):
            return number_of(example) if is_number(example) else tuple(map(number_of, example))
        if node in self._appends.found:
            return self._add(self._appends.node(node, self._values))
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        form = Form.of(example) if isinstance(example, Tensor) else None
        plain = _plain(node.name, node.target, args, kwargs, form, self._autocast.dtype)
        plain.fused = [plain_name(node)]
        if found := self._recurrent(node, args, plain):
            return self._add(found)
        if self._aliases.is_owned(node):
            plain.op = replace(plain.op, layout=self._aliases.role(node))
            plain.op = replace(
                plain.op, copies_first=plain.op.layout == "captured" and bool(written_by(node))
            )
            return self._add(plain)
        if self._fuses and (found := _fused(node, args, kwargs, plain)):
            return self._add(found)
        is_pure = is_torchs(node) and not written_by(node)
        is_host = on_host(self._device)  # Elsewhere only nests have kernels, and nothing is kept.
        literal = constants.literal(name_of(node), plain) if is_pure and is_host else None
        if written_by(node):
            plain.op = replace(plain.op, copies_first=True)
        elif found := self._view(node, plain):
            return found if found in self._listed else self._add(replace(found, literal=literal))
        if not is_host:
            return self._add(plain)
        varies = is_torchs(node) and not (literal.is_fixed if literal else _is_of_weights(plain))
        if varies and (found := integers.recognised(plain_name(node), args, kwargs, plain)):
            return self._add(replace(found, literal=literal))
        if literal is not None:
            return self._add(Node(node.name, literal, [], form, literal=literal, plain=plain))
        if form is None or not is_torchs(node):
            return self._add(plain)
        if is_pure and (folded := constants.folded(name_of(node), plain, self._max_steps)):
            return self._add(folded)
        plain.op = replace(plain.op, widening=widening_of(plain_name(node), plain))
        if (
            name_of(node) in _ANY_LAYOUT
            and form.dtype in LAYER_DTYPES
            and not _picks_by_layout(node)
        ):
            plain.op = replace(plain.op, layout="any")
        return self._add(_recognised(plain_name(node), args, kwargs, plain) or plain)

    def _made(self, name: str, function: Any, args: tuple[Any, ...], form: Form) -> Node:
        """A call that the capture lacks. It means what torch's function `name` does."""
        plain = _plain(name, function, args, {}, form, None)
        return self._add(pointwise.recognised(name, args, {}, plain) or plain)

    def _recurrent(self, node: fx.Node, args: Any, plain: Node) -> Node | None:
        """A stack of recurrent layers, or one of its results. Only their clones read those."""
        if (
            node.target is operator.getitem
            and type(getattr(args[0], "op", None)) is nodes.Recurrent
        ):
            return Node(node.name, nodes.Part(args[1]), [args[0]], plain.form, plain=plain)
        if node.target is recurrent and not self._aliases.is_owned(node):
            found = recognisers.recurrent(*args)
            return found and Node(node.name, *found, None, plain=plain, fused=[args[0]])
        return None

    def _view(self, node: fx.Node, plain: Node) -> Node | None:
        """Since no value is written to, a copy is as good as a view."""
        name, form, template = name_of(node), plain.form, plain.op.template
        first = plain.inputs[0] if plain.inputs else None
        if first is None:
            return None
        if type(first.op) is nodes.View and first.form is None:  # One of the parts of a `split`.
            if node.target is not operator.getitem or type(node.args[1]) is not int:
                raise UnsupportedError("it passes on a list of views")
            template, inputs = replace(first.op.template, item=node.args[1]), first.inputs
            return Node(node.name, nodes.View(template), inputs, form)
        is_alike = form is not None and first.form is not None and form.dtype == first.form.dtype
        if is_idle_dropout(node):
            return first
        if form and is_alike and is_torchs(node) and name in _SAME_VALUES:
            if first.form == form:
                return first
            return Node(node.name, nodes.Reshape(), [first], form, constants.laid_out(first, form))
        if is_torchs(node) and name in _SAME_VALUES and (cast := _cast(plain)):
            return cast
        if form and is_alike and is_torchs(node) and name in _RESHAPES:
            return Node(node.name, nodes.Reshape(), [first], form, constants.reshaped(first, form))
        storages = self._aliases.storages
        is_view = any(storages[node] & storages[x] for x in node.all_input_nodes)
        if not is_view or first.form is None or (self._fuses and not _keeps_values(node)):
            return None
        if {x.dtype for x in tensors_in(example_of(node))} != {first.form.dtype} or not (
            (storages[node] == storages[node.all_input_nodes[0]] and is_torchs(node))
            or node.target is getattr
            or (name in _TRANSPOSES and is_registered_operator(node.target))
        ):
            raise UnsupportedError(f"it calls {name}, which gives a view of another kind")
        made = Node(node.name, nodes.View(template), plain.inputs, form)
        if first.constant and len(plain.inputs) == 1 and template.is_fixed and form:
            made.constant = constants.combined(template.call(), [first])
        return made


def _cast(plain: Node) -> Node | None:
    """Between float32 and 16 bits. Of a literal, or to round a weight, it is computed once."""
    first, template = plain.inputs[0], plain.op.template
    if first.literal or not {plain.dtype, first.dtype} <= set(LAYER_DTYPES):
        return None
    if plain.dtype in HALF_DTYPES:
        return None if first.constant else Node(plain.name, nodes.Rounded(), [first], plain.form)
    made = Node(plain.name, nodes.Reshape(), [first], plain.form)
    if first.constant and len(plain.inputs) == 1 and template.is_fixed:
        made.constant = constants.combined(template.call(), [first])
    return made


def _is_of_weights(plain: Node) -> bool:
    return bool(plain.inputs) and all(x.constant for x in plain.inputs)


def _is_understood(node: fx.Node) -> bool:
    """Others, such as an `autograd.Function`, may write to anything."""
    home = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    is_own = home in ("torch", "_operator", "math", "builtins") or node.target is recurrent
    is_higher = "higher_order" in type(node.target).__module__ or "HigherOrder" in str(
        type(node.target).__mro__
    )
    return (
        node.op == "call_method"
        or is_registered_operator(node.target)
        or (is_own and not is_higher)
    )


def _is_replaced(node: fx.Node) -> bool:
    """Whether it is one of Python's operators, for which `Tensor` has a method of the user's."""
    if getattr(operator, name := name_of(node), None) is not node.target:
        return False
    stems = name.strip("_"), plain_name(node)
    methods = [getattr(Tensor, f"__{x}{stem}__", None) for x in ("", "r") for stem in stems]
    homes = [x.__globals__.get("__name__", "") for x in methods if type(x) is FunctionType]
    return any(home.partition(".")[0] != "torch" for home in homes)


def _changes_view(node: fx.Node) -> bool:
    found = operator_of(node)
    return found is not None and name_of(node) != "detach_" and changes_view(found)


def _picks_by_layout(node: fx.Node) -> bool:
    """Each layout has its own kernel for nearest pixels. They agree where the ratio is exact."""
    if name_of(node) != "interpolate" or "nearest" not in argument(node, 3, "mode", "nearest"):
        return False
    given = argument(node, 2, "scale_factor")
    return not all(x in (2, 4, 8, 16) for x in (given if isinstance(given, Sequence) else [given]))


def _plain(
    name: str, target: Any, args: Any, kwargs: Any, form: Form | None, autocast: torch.dtype | None
) -> Node:
    inputs: list[Node] = []

    def placed(value: Any) -> Any:
        if type(value) is not Node:
            return value
        inputs.extend([value] * (value not in inputs))
        return (Item if type(value.op) is nodes.Number else Place)(inputs.index(value))

    template = Template(target, *map_aggregate((args, kwargs), placed), autocast=autocast)
    return Node(name, Opaque(template), inputs, form, fused=[name])


def _fused(node: fx.Node, args: Any, kwargs: Any, plain: Node) -> Node | None:
    name = plain_name(node)
    if node.target is getattr:
        name, args = args[1], args[:1]
    elif not (is_torchs(node) or (name.startswith("linalg_") and operator_of(node))):
        return None
    if name == "where" and node.op == "call_method":
        args = (*args[1:2], args[0], *args[2:])
    if written_by(node):
        plain.op = replace(plain.op, copies_first=True)
    return pointwise.recognised(name, args, kwargs, plain)


def _keeps_values(view: fx.Node) -> bool:
    """Otherwise torch's result is copied, as for `view_as_real` or `mH`."""
    examples = tensors_in([example_of(view), example_of(view.all_input_nodes[0])])
    return len({(x.dtype, x.is_conj(), x.is_neg()) for x in examples}) == 1


def _recognised(name: str, args: Any, kwargs: Any, plain: Node) -> Node | None:
    given = [x for x in plain.inputs if type(x.op) is not nodes.Number]
    if len(given) < len(plain.inputs):
        if name not in (*BINARY, "truediv"):
            return None
        args = list(map(narrowed, args))
    dtypes = [x.dtype for x in (plain, *given)]
    others = dtypes[2:].count(torch.bool) * (name == "scaled_dot_product_attention")
    others += dtypes[1:2].count(torch.int64) * (name == "embedding")
    if name not in RECOGNISERS or sum(x in LAYER_DTYPES for x in dtypes) + others != len(dtypes):
        return None
    try:
        found = RECOGNISERS[name](name, plain.form, *args, **kwargs)
    except own(TypeError, AttributeError):
        return None
    return found and Node(plain.name, *found, plain.form, plain=plain, fused=[name])
