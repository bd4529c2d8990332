"""Lets a graph run several times in one call, while what draws or has other effects runs once.

A kernel may decline after a dropout has drawn, and the graph then starts again as it was
captured. Putting the generator back would make other threads' numbers repeat. So the dropout's
result is kept until the call ends, and the second run gets that.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import BuiltinFunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from autolayout.engine.spec.containers import map_tensors, tensors_in
from autolayout.graph.formulas import call_of
from autolayout.graph.nodes import Graph, Opaque
from autolayout.graph.plain import Plain
from autolayout.graph.reading.reader import is_torchs
from autolayout.graph.reading.writes import name_of, written_by
from autolayout.layers.recurrence import recurrent
from autolayout.program.call import Call, named
from autolayout.support.interrupts import finishing
from autolayout.torch_api.dynamo import is_seedless_operator

T = TypeVar("T")

# No operator has their names, so no tag says that they draw nothing.
_DRAW_NOTHING = (
    *("interpolate", "normalize", "softmin", "tanhshrink", "softsign"),
    *("bool", "int", "long", "half", "float", "double"),
)
_PYTHONS = ("_operator", "math", "builtins")

_thread = threading.local()


@dataclass(frozen=True)
class _Record:
    result: Any
    written: dict[int | str, list[Tensor]]  # By the position or the keyword of an argument.
    returned: int | str | None  # The argument that is the result, if one is.


def in_one_call(work: Callable[[], T]) -> T:
    """Do `work`, in which each operator that `restrict` has found runs at most once."""
    outer = getattr(_thread, "records", None)

    def start() -> T:
        _thread.records = {}
        return work()

    return finishing(start, lambda: setattr(_thread, "records", outer))


def has_run() -> bool:
    """Whether such an operator has, in this call."""
    return bool(getattr(_thread, "records", None))


def restrict(module: fx.GraphModule, graph: Graph) -> Plain | None:
    """Change such operators in `graph`, which was read from `module`. None if there are none.

    Otherwise this returns the module's function with the same change, for `in_one_call`.
    """
    captured = {node.name: node for node in module.graph.nodes}
    functions = {}
    for node in graph.nodes:
        source = captured.get(node.name)
        if type(node.op) is Opaque and source is not None and not _is_repeatable(source):
            call = _once(source)
            functions[source] = _as_function(call)
            template = replace(node.op.template, target=call)
            node.op = replace(node.op, template=template)
    if not functions:
        return None
    changed, values = fx.Graph(), dict[fx.Node, fx.Node]()
    for source in module.graph.nodes:
        values[source] = changed.node_copy(source, values.__getitem__)
        if source in functions:
            values[source].op, values[source].target = "call_function", functions[source]
    return Plain(fx.GraphModule(module, changed))


def _is_repeatable(node: fx.Node) -> bool:
    if getattr(node.target, "__module__", None) in _PYTHONS:
        return True
    if node.target is recurrent:  # One with a dropout is not captured.
        return True
    return (is_torchs(node) or type(node.target) is BuiltinFunctionType) and (
        name_of(node) in _DRAW_NOTHING or is_seedless_operator(name_of(node))
    )


def _once(node: fx.Node) -> Call:
    written = written_by(node)
    places: list[Any] = [
        place
        for place, given in (*enumerate(node.args), *node.kwargs.items())
        if any(x in written for x in _nodes_in(given))
    ]
    return named(_run_once, call_of(node.target), node.name, places)


def _as_function(call: Call) -> Callable[..., Any]:
    """FX needs a function with a name."""
    bound = call.bound()

    def once(*args: Any, **kwargs: Any) -> Any:
        return bound(*args, **kwargs)

    vars(once)["as_call"] = call
    return once


def _run_once(function: Any, name: str, places: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    given = dict(enumerate(args)) | kwargs
    if (record := _thread.records.get(name)) is not None:
        return _replayed(record, given)
    result = function(*args, **kwargs)
    values = {place: [x.clone() for x in tensors_in(given[place])] for place in places}
    returned = next((place for place in places if given[place] is result), None)
    kept = map_tensors(result, torch.clone) if returned is None else None
    _thread.records[name] = _Record(kept, values, returned)
    return result


def _replayed(record: _Record, given: dict[int | str, Any]) -> Any:
    for place, values in record.written.items():
        for tensor, value in zip(tensors_in(given[place]), values, strict=True):
            tensor.copy_(value)
    if record.returned is not None:
        return given[record.returned]
    return map_tensors(record.result, torch.clone)


def _nodes_in(argument: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    map_arg(argument, found.append)
    return found
