"""The tables inside an `nn.Module`, and TorchScript."""

import itertools
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import torch

from autolayout.torch_api.lookup import find

SUBMODULES = "_modules"
HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# From a module's `__dict__`: its submodules, parameters and buffers, and its four tables of hooks.
module_tables = itemgetter("_modules", "_parameters", "_buffers", *HOOK_TABLES)


def module_parts(
    module: torch.nn.Module,
) -> tuple[Iterable[Any], Iterable[Any], Iterable[Any], tuple[int, ...]]:
    """A module's own submodules, parameters and buffers (some may be None), and its hooks' ids."""
    submodules, parameters, buffers, *hooks = module_tables(module.__dict__)
    ids = tuple(itertools.chain(*hooks)) if any(hooks) else ()
    return submodules.values(), parameters.values(), buffers.values(), ids


def submodules_in(attributes: dict[str, Any]) -> Any:
    """The table of submodules among a module's attributes."""
    return attributes.get(SUBMODULES, {})


def module_with_parts(module: Any, submodules: list[Any], buffers: list[Any]) -> torch.nn.Module:
    """Another module of the same class and attributes. The lists are as in `module_parts`."""
    twin, attributes = object.__new__(type(module)), module.__dict__
    tables = {"_modules": submodules, "_buffers": buffers}
    new = {name: dict(zip(attributes[name], x, strict=True)) for name, x in tables.items()}
    object.__setattr__(twin, "__dict__", attributes | new)
    return twin


def global_module_hooks() -> list[Any]:
    """The hooks that run around every module."""
    return [hook for table in global_hook_tables() for hook in table.values()]


def global_hook_tables() -> list[dict[int, Any]]:
    return [vars(torch.nn.modules.module)[f"_global{name}"] for name in HOOK_TABLES]


def scripted_code(value: Any) -> str:
    """The graph of a TorchScript function or module as text; empty for anything else."""
    if type(value).__name__ in ("ScriptFunction", "ScriptMethod"):
        return str(value.inlined_graph)
    compiled: Any = value.__dict__.get("_c") if issubclass(type(value), torch.nn.Module) else None
    if type(compiled).__name__ != "ScriptModule":
        return ""
    return "".join(str(compiled._get_method(name).graph) for name in compiled._method_names())


def script_as(function: Any, operator: str) -> None:
    """Make TorchScript compile a call of `function` to an operator, such as `aten::einsum`."""
    if register := find("torch.jit._builtins._register_builtin"):
        register(function, operator)
