"""Turns writes through views into values, for a graph whose operators are fused.

Memory that is written to has a *root*: the input or the call that made it. Each write gives a new
value of the whole root, and each view is taken anew from the latest one:

    v = u[1:]              v = Strided(u)
    v += x                 u1 = Patch(u, v + x)
    return u * 2           return u1 * 2, and Flush(u1) if u is an input
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from autolayout.engine.spec.containers import leaves, tensors_in
from autolayout.graph import nodes
from autolayout.graph.nodes import Node, Region, UnsupportedError
from autolayout.graph.reading.aliases import Aliases
from autolayout.graph.reading.writes import argument, name_of, written_by
from autolayout.graph.sizes import Form, number_of
from autolayout.torch_api.dynamo import example_of

Add = Callable[[Node], Node]
# Makes the node of a call from its name, its function, its arguments and the form of its result.
MakeCall = Callable[[str, Any, tuple[Any, ...], Form], Node]


class Patches:
    """It takes the memory that it serves out of what `aliases` leaves to torch."""

    def __init__(
        self,
        graph: fx.Graph,
        aliases: Aliases,
        values: dict[fx.Node, Any],
        make_call: MakeCall,
        add: Add,
    ) -> None:
        self._aliases, self._values, self._make_call, self._add = aliases, values, make_call, add
        self._roots = _roots_of(graph, aliases)
        aliases.owned -= {x for root in self._roots.values() for x in aliases.storages[root]}
        self._latest: dict[fx.Node, Node] = {}
        self._positions: dict[fx.Node, int] = {}
        self._written: dict[fx.Node, dict[Region, None]] = {}
        self._offsets: set[Any] = set()

    def note_input(self, node: fx.Node, example: Any) -> bool:
        """Returns whether it is written to."""
        if node not in self._roots:
            return False
        if example.is_inference() and not torch.is_inference_mode_enabled():
            raise UnsupportedError("it writes to an inference tensor")
        self._latest[node] = self._values[node]
        self._positions[node] = self._values[node].op.position
        return True

    def call(self, node: fx.Node, read: Callable[[fx.Node], Any]) -> Any:
        """The value of a call. `read` gives it as if nothing were written."""
        root, targets = self._roots.get(node), [x for x in written_by(node) if x in self._roots]
        if root not in (None, node) and not targets:
            return None  # It is a view, and is made when it is read.
        self._values.update({x: self._shown(x) for x in node.all_input_nodes if x in self._roots})
        if targets:
            self._write(node, targets[0], read)
            return None
        value = read(node)
        self._latest.update({node: value} if root else {})
        return value

    def output(self, node: fx.Node) -> Any:
        """For one that shows written memory. An input can only be handed out itself."""
        root = self._roots.get(node)
        if root in self._positions and example_of(node) is example_of(root):
            return nodes.Argument(self._positions[root])
        if self._aliases.storages[node] & self._aliases.written & self._aliases.given:
            raise UnsupportedError("it returns a view of an input that it writes to")
        return root and self._shown(node)

    def finish(self) -> set[Any]:
        """Returns the offsets of its regions, which must follow from the graph's symbols."""
        for root, position in self._positions.items():
            op = nodes.Flush(position, tuple(self._written[root]))
            self._add(Node(root.name, op, [self._latest[root]], None))
        return self._offsets

    def _region(self, view: Tensor, root: fx.Node) -> Region:
        offset = number_of(view.storage_offset() - example_of(root).storage_offset())
        self._offsets.add(offset)
        return Region(Form.of(view), offset)

    def _shown(self, node: fx.Node) -> Node:
        if not isinstance(example := example_of(node), Tensor):
            raise UnsupportedError("it passes on a list of views")
        root = self._roots[node]
        region, latest = self._region(example, root), self._latest[root]
        if region == Region(Form.of(example_of(root)), 0):
            return latest
        return self._add(Node(node.name, nodes.Strided(region), [latest], region.form))

    def _write(self, node: fx.Node, target: fx.Node, read: Callable[[fx.Node], Any]) -> None:
        name, root, view = name_of(node), self._roots[target], example_of(target)
        is_usual = written_by(node) == list(node.args[:1]) and not self._aliases.is_owned(node)
        if not is_usual or not (name == "setitem" or example_of(node) is view):
            raise UnsupportedError(f"it calls {name} in a rare way")
        if name == "setitem" and _is_basic(node.args[1]):
            view, value = view[map_arg(node.args[1], example_of)], self._given(node.args[2], view)
        elif name == "setitem":
            given: Any = map_arg(node.args, self._values.__getitem__)
            value = self._make_call(name, _assigned, given, Form.of(view))
        elif name in ("copy_", "zero_"):
            value = self._given(argument(node, 1, "src", 0), view)
        else:
            value = read(node)
        if 0 in (region := self._region(view, root)).form.strides or len(value.shape) > view.dim():
            raise UnsupportedError(f"it calls {name} in a rare way")
        others = [x for x in leaves((node.args[1:], dict(node.kwargs))) if isinstance(x, fx.Node)]
        read_too = [self._region(example_of(x), root) for x in others if self._roots.get(x) is root]
        op = nodes.Patch(region, self._positions.get(root), tuple(read_too))
        inputs = [self._latest[root], value]
        self._latest[root] = self._add(Node(node.name, op, inputs, Form.of(example_of(root))))
        self._written.setdefault(root, {})[region] = None

    def _given(self, source: Any, target: Tensor) -> Node:
        """A tensor or a number that is assigned."""
        value: Any = map_arg(source, self._values.__getitem__)
        if type(value) is Node and type(value.op) is not nodes.Number:
            if value.dtype is None or (value.dtype.is_complex and not target.is_complex()):
                raise UnsupportedError("it discards an imaginary part")
            return value
        form = Form((), (), target.dtype)
        return self._make_call("full", _scalar, ((target.dtype, target.device), value), form)


def _assigned(tensor: Tensor, index: Any, value: Any) -> Tensor:
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def _scalar(kind: tuple[torch.dtype, torch.device], value: Any) -> Tensor:
    return torch.full((), value, dtype=kind[0], device=kind[1])


def _is_basic(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    has_tensors = tensors_in(map_arg(index, example_of))
    return not has_tensors and not any(isinstance(x, bool | list | tuple) for x in parts)


def _roots_of(graph: fx.Graph, aliases: Aliases) -> dict[fx.Node, fx.Node]:
    """For each node that shows memory which can be patched. Raises `UnsupportedError`.

    Inputs are told apart even if they were parts of one tensor. Each run checks for overlaps.
    """
    roots: dict[fx.Node, fx.Node] = {}
    unfit = aliases.in_parts - aliases.given
    for node in graph.nodes:
        if storages := aliases.storages[node] & aliases.written:
            parents = [x for x in node.all_input_nodes if storages & aliases.storages[x]]
            roots[node] = roots[parents[0]] if parents else node
            whole, example = example_of(roots[node]), example_of(node)
            is_fit = isinstance(whole, Tensor) and 0 not in Form.of(whole).strides
            is_fit &= isinstance(example, Tensor) or len(parents) == 1 == len(
                aliases.storages[node]
            )
            if not is_fit or any(not _is_like(x, whole) for x in tensors_in(example)):
                unfit |= storages
    if unfit & aliases.written & aliases.given:
        raise UnsupportedError("it writes to an input of which it has a view of another kind")
    written = {roots[x] for node in graph.nodes for x in written_by(node) if x in roots}
    return {
        x: root for x, root in roots.items() if root in written and not aliases.storages[x] & unfit
    }


def _is_like(view: Tensor, root: Tensor) -> bool:
    return view.dtype == root.dtype and not (view.is_conj() or view.is_neg())
