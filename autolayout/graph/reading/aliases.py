"""Which tensors of an FX graph share memory, and which of them are written to."""

from collections import defaultdict

from torch import Tensor, fx

from autolayout.engine.spec.containers import tensors_in
from autolayout.graph.reading.writes import argument, is_idle_dropout, written_by
from autolayout.torch_api.dynamo import example_of, traced_value
from autolayout.torch_api.tensors import storage_id


class Aliases:
    def __init__(self, graph: fx.Graph) -> None:
        nodes = list(graph.nodes)
        self._order = {node: at for at, node in enumerate(nodes)}
        # A dropout that does nothing is traced as a copy, but returns its input.
        self._same: dict[int, int] = {}
        for node in filter(is_idle_dropout, nodes):
            source = example_of(argument(node, 0, "input"))
            self._same[storage_id(example_of(node))] = self._storage(source)
        self.storages = {x: set(map(self._storage, tensors_in(example_of(x)))) for x in nodes}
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
        # Those that only torch touches. Writes to inputs are the matter of `updates`.
        self.in_parts = self._handed_out_in_parts(nodes[-1])
        self.owned = self.written | self.in_parts
        self.owned -= self.written & self.given

    def is_owned(self, node: fx.Node) -> bool:
        return any(self.storages[x] & self.owned for x in (node, *node.all_input_nodes))

    def role(self, node: fx.Node) -> str:
        """For a node that touches owned memory: the `layout` of an `Opaque`."""
        made = self.storages[node] & self.owned
        if any(made & self.storages[x] for x in node.all_input_nodes):
            return "alias"
        writes = any(self.storages[x] & self.owned for x in written_by(node))
        return "alias" if writes else "owned" if made else "captured"

    def _storage(self, tensor: Tensor) -> int:
        storage = storage_id(tensor)
        return self._same.get(storage, storage)

    def _is_like_a_new_value(self, node: fx.Node, target: fx.Node) -> bool:
        """Whether the result may take the place of what it overwrites, since no alias is read."""
        storages, now = self.storages[target], self._order[node]
        if written_by(node) != [target] or node.args[:1] != (target,) or storages & self.given:
            return False
        result, before = example_of(node), example_of(target)
        if not isinstance(result, Tensor) or result is not before:
            return False
        aliases = [x for s in storages for x in self._groups[s] if self._order[x] < now]
        return all(self._order[user] <= now for x in aliases if x is not target for user in x.users)

    def _handed_out_in_parts(self, output: fx.Node) -> set[int]:
        """Storages that the caller gets several views of, a part of, or already had."""
        seen, found = set(self.given), set()
        for node in output.all_input_nodes:
            for tensor in tensors_in(example_of(node)):
                storage = self._storage(tensor)
                sizes = tensor.untyped_storage().nbytes(), tensor.numel() * tensor.itemsize
                if storage in seen or traced_value(sizes[0]) != traced_value(sizes[1]):
                    found.add(storage)
                seen.add(storage)
        return found
