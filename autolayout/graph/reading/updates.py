"""Writes to a graph's inputs, such as those to a static cache.

A kernel may decline at any point, and the graph then starts again as it was captured. So a write
happens at once only if nothing has read its memory before, since it can then be repeated. Any
other one *waits* for the end of the program, and meanwhile its value stands in for its target.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from autolayout.engine.spec.containers import tensors_in
from autolayout.graph import nodes
from autolayout.graph.formulas import Place, Template
from autolayout.graph.nodes import Node, UnsupportedError
from autolayout.graph.reading.aliases import Aliases
from autolayout.graph.reading.writes import argument, name_of, written_by
from autolayout.graph.sizes import Form, is_number
from autolayout.support.dtypes import LAYER_DTYPES
from autolayout.torch_api.dynamo import example_of

# An input, and then constant indices along its first dimensions, as in `cache[layer][0]`.
Region = tuple[Any, ...]


class Updates:
    def __init__(
        self, aliases: Aliases, values: dict[fx.Node, Any], add: Callable[[Node], Node]
    ) -> None:
        """`add` lists a node."""
        self._aliases, self._values, self._add = aliases, values, add
        self._storages = aliases.written & aliases.given
        self._regions: dict[fx.Node, Region] = {}  # Of each node that shows such memory.
        self._whole: set[fx.Node] = set()  # Those that show all of their region.
        self._memory: dict[fx.Node, Node] = {}  # Those whose window will lie in the input.
        self._fresh: set[fx.Node] = set()  # Those whose value has the writes that wait.
        self._read: set[Region] = set()
        self._waiting: set[Region] = set()

    def note_input(self, node: fx.Node, example: Any) -> bool:
        """Returns whether it is written to."""
        if not self._aliases.storages[node] & self._storages:
            return False
        if example.is_inference() and not torch.is_inference_mode_enabled():
            raise UnsupportedError("it writes to an inference tensor")
        self._regions[node], self._memory[node] = (node,), self._values[node]
        self._whole.add(node)
        return True

    def call(self, node: fx.Node, read: Callable[[fx.Node], Any]) -> Any:
        """The value of a call. `read` gives it as if nothing were written."""
        shown = [x for x in node.all_input_nodes if x in self._regions]
        if not shown or is_number(example_of(node)) or isinstance(example_of(node), torch.Size):
            return read(node)
        if targets := [x for x in written_by(node) if x in shown]:
            if written_by(node) != targets or list(node.args[:1]) != targets:
                raise UnsupportedError(f"it calls {name_of(node)} on an input")
            return self._write(node, targets[0], read)
        value = read(node)
        if self._aliases.storages[node] & self._storages:
            self._note_view(node, shown[0], value)
            if node in self._memory:
                return value
        for source in shown:
            self._note_read(source)
        return value

    def output(self, node: fx.Node) -> nodes.Argument | None:
        """An operator that writes in place returns its target, which the code may keep."""
        if node not in self._regions:
            return None
        given = self._regions[node][0]
        if example_of(node) is not example_of(given):
            raise UnsupportedError("it returns a view of an input that it writes to")
        return nodes.Argument(self._memory[given].op.position)

    def finish(self) -> set[Any]:
        """As `Patches.finish`."""
        return set()

    def _note_view(self, node: fx.Node, source: fx.Node, value: Node) -> None:
        is_index = node.target is operator.getitem and source in self._whole
        first, is_whole = _leading(node.args[1]) if is_index else ((), False)
        self._regions[node] = (*self._regions[source], *first)
        self._whole.update([node] * is_whole)
        self._fresh.update([node] * (source in self._fresh))
        if (memory := self._memory.get(source)) is self._values[source]:
            is_view = type(value.op) is nodes.View and value.inputs[0] in (memory, *memory.inputs)
            if is_view or value is memory:
                self._memory[node] = value

    def _note_read(self, node: fx.Node) -> None:
        if node not in self._fresh and _meets(self._regions[node], self._waiting):
            raise UnsupportedError("it reads an input before and after it writes to a part of it")
        self._read.add(self._regions[node])

    def _write(
        self,
        node: fx.Node,
        target: fx.Node,
        read: Callable[[fx.Node], Any],
    ) -> Any:
        name, region, dim, indices = name_of(node), self._regions[target], None, None
        if (memory := self._memory.get(target)) is None:
            raise UnsupportedError("it writes to an input through a view of another shape")
        if name == "setitem":
            _, index, source = node.args
            region += _leading(index)[0] if target in self._whole else ()
            memory, dim, indices = self._indexed(target, memory, index)
        elif name == "index_copy_":
            dim, indices, source = (argument(node, *x) for x in enumerate(_INDEX_COPY, 1))
        else:
            source = argument(node, 1, "src") if name == "copy_" else None
        is_computed = name not in ("setitem", "index_copy_", "copy_")
        for each in [x for x in node.all_input_nodes if x in self._regions]:
            if is_computed or each is not target or each in node.args[1:]:
                self._note_read(each)
        value: Any = read(node) if is_computed else map_arg(source, self._values.__getitem__)
        rows = indices and self._values[indices]
        waits = _meets(region, self._read | self._waiting)
        dim = _checked(name, memory, value, dim, rows)
        self._add(Node(node.name, nodes.Write(dim, waits), [memory, value, rows], None))
        if name != "setitem":
            self._regions[node], self._memory[node] = region, memory
            self._whole.update([node] * (target in self._whole))
        if waits:
            self._waiting.add(region)
            self._fresh -= {x for x in self._fresh if _meets(self._regions[x], {region})}
            is_like = (value.shape, value.dtype) == (memory.shape, memory.dtype)
            if name != "setitem" and rows is None and is_like:
                self._values[target] = self._add(
                    Node(node.name, nodes.Reshape(), [value], memory.form)
                )
                self._fresh |= {target, node}
        return None if name == "setitem" else self._values[target]

    def _indexed(self, target: fx.Node, memory: Node, index: Any) -> tuple[Node, int | None, Any]:
        """The view that an index picks from, with the dimension and the node of a tensor in it."""
        parts = list(index) if type(index) is tuple else [index]
        tensors = [at for at, x in enumerate(parts) if tensors_in(map_arg(x, example_of))]
        if len(tensors) > 1 or any(isinstance(x, bool | list) for x in parts):
            raise UnsupportedError("it writes to an input at several tensors of indices")
        basic = tuple([slice(None) if at in tensors else x for at, x in enumerate(parts)])
        view = example_of(target)[map_arg(basic, example_of)]
        template = Template(
            operator.getitem, (Place(0), map_arg(basic, self._values.__getitem__)), {}
        )
        made = Node(target.name, nodes.View(template), [memory], Form.of(view))
        if not tensors:
            return made, None, None
        (at,) = tensors
        is_after = any(x is ... for x in parts[:at])
        kept = sum(
            x is None or type(x) is slice for x in (parts[at + 1 :] if is_after else parts[:at])
        )
        return made, view.dim() - 1 - kept if is_after else kept, parts[at]


_INDEX_COPY = "dim", "index", "source"


def _checked(name: str, memory: Node, value: Any, dim: Any, rows: Any) -> int | None:
    """Returns the dimension. Torch is left to make rare writes, and to refuse wrong ones."""
    is_usual = type(value) is Node and value.form is not None and memory.form is not None
    is_usual = is_usual and type(value.op) is not nodes.Number
    if is_usual and rows is not None:
        is_usual = type(dim) is int and type(rows) is Node and rows.dtype == torch.int64
        is_usual = (
            is_usual and len(rows.shape) == 1 and value.dtype == memory.dtype and bool(memory.shape)
        )
    if is_usual and memory.form:
        is_usual = value.dtype == memory.dtype or {value.dtype, memory.dtype} <= set(LAYER_DTYPES)
        is_usual &= len(value.shape) <= len(memory.shape) and 0 not in memory.form.strides
    if not is_usual:
        raise UnsupportedError(f"it calls {name} on an input in a rare way")
    return dim if rows is None else dim % len(memory.shape)


def _leading(index: Any) -> tuple[tuple[int, ...], bool]:
    """The constant integers that an index starts with, and whether it has nothing else."""
    parts = index if type(index) is tuple else (index,)
    count = next((at for at, x in enumerate(parts) if type(x) is not int or x < 0), len(parts))
    return parts[:count], count == len(parts)


def _meets(region: Region, others: set[Region]) -> bool:
    return any(region[: len(x)] == x[: len(region)] for x in others)
