"""Finds each `cat` that appends to an input and is handed out, whole or as its last rows."""

import operator
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import fx

from autolayout.graph import nodes
from autolayout.graph.growth import Group, Growth
from autolayout.graph.nodes import Graph, Node
from autolayout.graph.reading.aliases import Aliases
from autolayout.graph.reading.writes import argument
from autolayout.graph.sizes import Form, Open
from autolayout.support.dtypes import LAYER_DTYPES
from autolayout.support.strides import dense_strides
from autolayout.torch_api.dynamo import example_of, traced_value

_CATS = torch.cat, torch.concat, torch.concatenate
_FIRST_SYMBOL = 10**9  # Dynamo's have fewer digits.


class _Append(NamedTuple):
    past: fx.Node | None  # None if it is empty.
    new: fx.Node
    dim: int
    output: fx.Node  # The `cat` itself, or its tail.


class Appends:
    """It takes their memory out of what `aliases` leaves to torch."""

    def __init__(
        self, graph: fx.Graph, aliases: Aliases, examples: list[Any], may_grow: bool
    ) -> None:
        self._positions = {
            x: at for at, x in enumerate(graph.find_nodes(op="placeholder", sort=False))
        }
        outputs = list(graph.nodes)[-1].all_input_nodes
        counts = Counter(storage for x in outputs for storage in aliases.storages[x])
        self.found: dict[fx.Node, _Append] = {}
        for output in outputs if may_grow else ():
            cat: Any = output.args[0] if output.target is operator.getitem else output
            if cat.target not in _CATS or not (append := _append(cat, output)):
                continue
            (storage,), past = aliases.storages[cat], append.past
            is_read_only = not aliases.written & {
                storage,
                *(aliases.storages[past] if past else ()),
            }
            is_weight = past and type(examples[self._positions[past]]) is torch.nn.Parameter
            if counts[storage] == 1 and is_read_only and not is_weight:
                self.found[cat] = append
                aliases.owned.discard(storage)

    def extend(self, graph: Graph) -> None:
        """Give a graph that has not been read yet the arguments that `Growth` makes."""
        alike: dict[Any, list[fx.Node]] = {}
        for cat, (past, _, dim, output) in self.found.items():
            forms = [x and Form.of(example_of(x)) for x in (cat, past, output)]
            alike.setdefault((dim, output is cat, *forms), []).append(cat)
        self._wholes: dict[fx.Node, tuple[Node, Open]] = {}
        self.results: dict[fx.Node, nodes.Argument] = {}
        groups = []
        for (dim, is_whole, form, past, tail), cats in alike.items():
            copies, *strides = (_new_symbol(graph) for _ in range(1 + dim))
            whole = form._replace(strides=(*strides, *form.strides[dim:]))
            for cat in cats:
                self._wholes[cat] = Node(cat.name, nodes.Input(graph.arguments), [], whole), copies
                graph.arguments += 1 if is_whole else 2
                self.results[self.found[cat].output] = nodes.Argument(graph.arguments - 1)
            pasts = tuple([self._positions.get(self.found[cat].past) for cat in cats])
            kept = None if is_whole else tail.shape[dim]
            groups.append(Group(pasts, dim, form.shape, form.dtype, kept, _takes_room(past, dim)))
        self._groups = tuple(groups)

    def growth(self, graph: Graph) -> Growth | None:
        """Once the graph has been read."""
        own = {name: at for name, at in graph.symbols.items() if at < len(self._positions)}
        return Growth(self._groups, own) if self._groups else None

    def node(self, cat: fx.Node, values: dict[fx.Node, Any]) -> Node:
        (past, new, dim, _), (whole, copies) = self.found[cat], self._wholes[cat]
        inputs = [past and values[past], values[new], whole]
        return Node(cat.name, nodes.Append(dim, copies), inputs, Form.of(example_of(cat)))


def _new_symbol(graph: Graph) -> Open:
    name = f"s{_FIRST_SYMBOL + graph.arguments}"
    graph.symbols[name], graph.arguments = graph.arguments, graph.arguments + 1
    return Open(name, int)


def _takes_room(past: Form | None, dim: int) -> bool:
    """Whether each stride before `dim` is a symbol of its own."""
    strides = past.strides[:dim] if past else ()
    free = {x for x in strides if type(x) is Open and x.text.isidentifier()}
    return past is not None and 0 < len(free - set(past.shape)) == dim


def _append(cat: fx.Node, output: fx.Node) -> _Append | None:
    parts, dim, made = argument(cat, 0, "tensors"), argument(cat, 1, "dim", 0), example_of(cat)
    if len(parts) != 2 or type(dim) is not int or not cat.kwargs.keys() <= {"dim", "tensors"}:
        return None
    (past, new), dim, rank = parts, dim % made.dim(), made.dim()
    old, added = map(example_of, parts)
    is_empty = Form.of(old).shape == (0,)
    if is_empty and output is cat:
        return None
    is_given = is_empty or (past.op == "placeholder" and old.dim() == rank)
    is_usual = made.dtype in LAYER_DTYPES and old.dtype == added.dtype == made.dtype
    shape, strides = (tuple(map(traced_value, x)) for x in (made.shape, made.stride()))
    is_dense = added.dim() == rank and strides == dense_strides(shape, range(rank))
    if is_given and is_usual and is_dense and (output is cat or _is_tail(output, dim, rank)):
        return _Append(None if is_empty else past, new, dim, output)
    return None


def _is_tail(view: fx.Node, dim: int, rank: int) -> bool:
    parts: Any = list(view.args[1]) if type(view.args[1]) is tuple else [view.args[1]]
    at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = [slice(None)] * (rank - len(parts) + (at < len(parts)))
    return all(
        type(x) is slice and x.stop is x.step is None and (x.start is None or at == dim)
        for at, x in enumerate(parts)
    )
