"""Which tensors of an FX graph share memory, and which of them are written to."""

import operator
from collections import defaultdict
from typing import Any

from torch import Tensor, fx

from autolayout.spec.containers import tensors_in
from autolayout.torch_dynamo import (
    example_of,
    is_registered_operator,
    traced_value,
    writes_by_schema,
)
from autolayout.torch_private import storage_id

_ASSIGNING = {
    getattr(operator, name)
    for name in dir(operator)
    if name.startswith("i") and hasattr(operator, name[1:]) | hasattr(operator, f"{name[1:]}_")
} | {operator.setitem}
# By position, the flags that make a function of `torch.nn.functional` write to its first argument.
_IN_PLACE_FLAGS = {
    **dict.fromkeys(("relu", "relu6", "silu", "mish", "selu", "hardswish", "hardsigmoid"), 1),
    **dict.fromkeys(("leaky_relu", "elu", "celu"), 2),
    **dict.fromkeys(("hardtanh", "threshold", "_threshold"), 3),
    "rrelu": 4,
}


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def writes_to_first(node: fx.Node) -> bool:
    name = name_of(node)
    if "dropout" in name and not name.endswith("_"):
        return argument(node, 3, "inplace") is True and argument(node, 2, "training") is not False
    is_flagged = argument(node, _IN_PLACE_FLAGS.get(name, 99), "inplace") is True
    is_method = (
        name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_")
    )
    is_assigning = node.target in _ASSIGNING or name == "__setitem__"
    is_dunder = name.startswith("__i") and hasattr(operator, name) and name != "__invert__"
    return is_flagged or is_method or is_assigning or is_dunder


def written_by(node: fx.Node) -> list[fx.Node]:
    """Where it is unclear which arguments an operator writes to, all count."""
    name = name_of(node)
    if node.op not in ("call_function", "call_method"):
        return []
    is_learning = ("batch_norm" in name or "instance_norm" in name) and (
        argument(node, 5, "training", node.kwargs.get("use_input_stats", "instance" in name))
    )
    if is_learning:
        is_functional = getattr(node.target, "__module__", "") == "torch.nn.functional"
        statistics = [argument(node, 1, "running_mean"), argument(node, 2, "running_var")]
        return [x for x in statistics if x] if is_functional else node.all_input_nodes[1:]
    is_renorming = name.startswith("embedding") and any(
        type(x) is float for x in (argument(node, 3, "max_norm"), node.kwargs.get("max_norm"))
    )
    is_mutable = is_registered_operator(node.target) and writes_by_schema(node.target)
    if is_renorming or is_mutable or node.kwargs.get("out") is not None or "fused_moving" in name:
        return node.all_input_nodes
    if not writes_to_first(node):
        return []
    first = node.args[0] if node.args else None
    return [first] if isinstance(first, fx.Node) else node.all_input_nodes


def storages_of(node: fx.Node) -> set[int]:
    return {storage_id(tensor) for tensor in tensors_in(example_of(node))}


class Aliases:
    def __init__(self, graph: fx.Graph) -> None:
        nodes = list(graph.nodes)
        self._order = {node: at for at, node in enumerate(nodes)}
        self.storages = {node: storages_of(node) for node in nodes}
        self._groups: dict[int, list[fx.Node]] = defaultdict(list)
        for node, storages in self.storages.items():
            for storage in storages:
                self._groups[storage].append(node)
        self.given = {x for node in nodes if node.op == "placeholder" for x in self.storages[node]}
        # Storages whose writes can be seen through an alias, or by the caller.
        self.written: set[int] = set()
        for node in nodes:
            for target in written_by(node):
                if not self._is_like_a_new_value(node, target):
                    self.written |= self.storages[target]
        self.owned = self.written | self._handed_out_in_parts(nodes[-1])

    def is_owned(self, node: fx.Node) -> bool:
        return any(self.storages[x] & self.owned for x in (node, *node.all_input_nodes))

    def role(self, node: fx.Node) -> str:
        """For a node that touches owned memory: the `layout` of an `Opaque`."""
        made = self.storages[node] & self.owned
        if any(made & self.storages[x] for x in node.all_input_nodes):
            return "alias"
        writes = any(self.storages[x] & self.owned for x in written_by(node))
        return "alias" if writes else "owned" if made else "captured"

    def _is_like_a_new_value(self, node: fx.Node, target: fx.Node) -> bool:
        """Whether the result may take the place of what it overwrites, since no alias is read."""
        storages, now = self.storages[target], self._order[node]
        if written_by(node) != [target] or node.args[:1] != (target,) or storages & self.given:
            return False
        result, before = example_of(node), example_of(target)
        if not isinstance(result, Tensor) or not isinstance(before, Tensor):
            return False
        aliases = [x for s in storages for x in self._groups[s] if self._order[x] < now]
        return all(self._order[user] <= now for x in aliases if x is not target for user in x.users)

    def _handed_out_in_parts(self, output: fx.Node) -> set[int]:
        """Storages that the caller gets several views of, a part of, or already had."""
        seen, found = set(self.given), set()
        for node in output.all_input_nodes:
            for tensor in tensors_in(example_of(node)):
                storage = storage_id(tensor)
                sizes = tensor.untyped_storage().nbytes(), tensor.numel() * tensor.itemsize
                if storage in seen or traced_value(sizes[0]) != traced_value(sizes[1]):
                    found.add(storage)
                seen.add(storage)
        return found
