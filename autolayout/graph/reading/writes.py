"""Which arguments a call in an FX graph writes to. A call that is not known writes to all."""

import functools
import inspect
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.node import map_arg

from autolayout.engine.spec.containers import tensors_in
from autolayout.layers.recurrence import recurrent
from autolayout.support.interrupts import own
from autolayout.torch_api.dynamo import example_of, is_registered_operator
from autolayout.torch_api.schemas import aten_operator, overloads_of, parameters_of

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_ASSIGNING = {"setitem", *(f"i{name}" for name in _BINARY.split())}
# Python's operators and the methods of tensors that only read, and have no schema to say so.
_READING = {
    *f"{_BINARY} neg pos abs invert not eq ne lt le gt ge getitem getattr".split(),
    *(f"r{name}" for name in _BINARY.split()),
    *("float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"),
    *("type", "cpu", "new", "new_tensor", "tensor", "as_tensor", "asarray"),
    *("size", "stride", "dim", "ndimension", "numel", "nelement", "element_size"),
}
_DROPOUTS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_dropout", "feature_alpha_dropout"),
)
_LEARNING_FLAGS = ("training", "train", "use_input_stats")


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def argument(node: fx.Node, position: int | None, name: str, default: Any = None) -> Any:
    is_placed = position is not None and position < len(node.args)
    return node.args[position or 0] if is_placed else node.kwargs.get(name, default)


def is_idle_dropout(node: fx.Node) -> bool:
    """Whether it is a dropout that returns its input itself."""
    name = name_of(node)
    if name not in _DROPOUTS or not any(getattr(x, name, None) is node.target for x in (torch, F)):
        return False
    by_default = node.kwargs.get("train", "alpha" not in name)
    return argument(node, 2, "training", by_default) is False or argument(node, 1, "p") == 0


def operator_of(node: fx.Node) -> Any:
    """The entry of `torch.ops` that a method or one of torch's functions in C++ stands for."""
    target: Any = node.target
    if is_registered_operator(target):
        return target
    home = getattr(target, "__module__", None) or ""
    is_method = node.op == "call_method" or (
        type(target) is MethodDescriptorType and issubclass(Tensor, target.__objclass__)
    )
    if not (is_method or (type(target) is BuiltinFunctionType and home.startswith("torch"))):
        return None
    return aten_operator(name_of(node), home)


def written_by(node: fx.Node) -> list[fx.Node]:
    if node.op not in ("call_function", "call_method") or is_idle_dropout(node):
        return []
    found: dict[fx.Node, None] = {}
    map_arg([_written(node), node.kwargs.get("out")], found.setdefault)
    return [x for x in found if tensors_in(example_of(x))]


def _written(node: fx.Node) -> list[Any]:
    name, target = name_of(node), node.target
    if target is recurrent:
        return []
    is_pythons = target is getattr or getattr(operator, name, None) is target
    if is_pythons or node.op == "call_method" or getattr(torch, name, None) is target:
        # `operator.and_` is `and` and `__iadd__` is `iadd`, but the method `add_` is not `add`.
        stem = name.strip("_") if is_pythons or name.endswith("__") else name
        if stem in _ASSIGNING:
            return [node.args[0]]
        if stem in _READING:
            return []
    if (found := operator_of(node)) is not None:
        return _by_schema(node, found)
    homes = F, torch.functional, Tensor
    if type(target) is FunctionType and any(getattr(x, name, None) is target for x in homes):
        return _by_signature(node, target)
    return list(node.all_input_nodes)


def _by_schema(node: fx.Node, found: Any) -> list[Any]:
    """No schema says that the norms write to their running statistics."""
    written = []
    for parameters in map(parameters_of, overloads_of(found)):
        given = {x.name: argument(node, x.position, x.name) for x in parameters}
        if "self" in given and given["self"] is None:
            given["self"] = node.kwargs.get("input")
        written += [given[x.name] for x in parameters if x.is_written]
        if "no_training" not in name_of(node) and "no_update" not in name_of(node):
            written += _statistics(given)
    return written


def _by_signature(node: fx.Node, function: Callable[..., Any]) -> list[Any]:
    """For a function of torch that is written in Python, which tests its flags for truth."""
    try:
        bound = _signature(function).bind(*node.args, **node.kwargs)
    except own(TypeError):
        return list(node.all_input_nodes)
    bound.apply_defaults()
    given = bound.arguments
    written = [given.get("out"), *_statistics(given)]
    if given.get("inplace") or name_of(node).endswith("_"):
        written.append(next(iter(given.values())))
    if given.get("max_norm") is not None:  # Old programs give the weight before the indices.
        written += node.all_input_nodes
    return written


@functools.cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def _statistics(given: dict[str, Any]) -> list[Any]:
    if any(given.get(flag) is False for flag in _LEARNING_FLAGS):
        return []
    return [value for name, value in given.items() if name.startswith("running_")]
