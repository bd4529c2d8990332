"""A graph as Dynamo captured it, as a function that another process can load without Dynamo."""

import pickle
from collections.abc import Callable
from typing import Any

from torch import fx

from autolayout.program.call import Call, named
from autolayout.support.lazy import lazy


class Plain:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._count = module, len(module.graph.find_nodes(op="placeholder"))
        vars(self)["function"] = module.forward

    @lazy
    def function(self) -> Callable[..., Any]:
        """Only a check needs it, or a kernel that declines."""
        source, variables = self._saved
        names = {name: x.bound() if type(x) is Call else x for name, x in variables.items()}
        exec(source, names)
        return lambda *args: names["forward"](None, *args)

    def __call__(self, *args: Any) -> Any:
        """Further arguments are those of `growth`."""
        return self.function(*args[: self._count])

    def __getstate__(self) -> Any:
        """The targets are there for the pickler to refuse those that it does not know."""
        nodes = self._module.graph.nodes
        if any(node.op in ("call_module", "get_attr") for node in nodes):
            raise pickle.PicklingError("it holds a module or a constant tensor")
        code = self._module.graph.python_code("self")
        variables = {name: getattr(x, "as_call", x) for name, x in code.globals.items()}
        called = {node.target for node in nodes if node.op == "call_function"}
        return (
            code.src,
            variables,
            self._count,
            [getattr(x, "as_call", None) or named(x) for x in called],
        )

    def __setstate__(self, state: Any) -> None:
        self._saved, self._count = state[:2], state[2]
