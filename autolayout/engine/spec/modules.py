"""The part of a signature and of a spec that describes an `nn.Module`."""

import itertools
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from autolayout.engine.spec.argument_spec import Fields
from autolayout.engine.spec.identity import digest, structure_hash
from autolayout.support.interrupts import own
from autolayout.torch_api.modules import module_parts, module_tables

_serial_numbers = itertools.count()
_numbers: dict[int, int] = {}
_structures: dict[int, tuple[Hashable, str]] = {}


def serial_number(module: object) -> int:
    """Tells objects apart without keeping them alive. Unlike an `id`, it is never reused."""
    number = _numbers.get(id(module))
    if number is None:
        weakref.finalize(module, _forget, id(module))
        number = _numbers[id(module)] = next(_serial_numbers)
    return number


def is_numbered(module: object, number: int) -> bool:
    return _numbers.get(id(module)) == number


def _forget(address: int) -> None:
    _numbers.pop(address, None)
    _structures.pop(address, None)


def module_signature(root: nn.Module) -> Hashable:
    """All that `train`, `to`, `requires_grad_`, a new hook, layer or `forward` can change."""
    parts: list[Any] = [serial_number(root)]
    pending, seen = [root], {id(root)}
    for module in pending:
        attributes = module.__dict__  # Far faster than through a module's `__getattr__`.
        submodules, parameters, buffers, hook1, hook2, hook3, hook4 = module_tables(attributes)
        training = attributes.get("training")  # A scripted module keeps it elsewhere.
        parts += (type(module), module.training if training is None else training)
        if hook1 or hook2 or hook3 or hook4 or "forward" in attributes:
            parts.append((*hook1, *hook2, *hook3, *hook4, own_forward(module)))
        if parameters:
            for tensor in parameters.values():
                if tensor is not None:
                    parts += (tensor.dtype, tensor.device, tensor.requires_grad, _layout(tensor))
        if buffers:
            for tensor in buffers.values():
                if tensor is not None:
                    parts += (tensor.dtype, tensor.device)
        if submodules:
            for child in submodules.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    pending.append(child)
    return tuple(parts)


def own_forward(module: nn.Module) -> int | None:
    """Tells apart the functions that were set as the `forward` of this one module."""
    forward = module.__dict__.get("forward")
    if forward is None:
        return None
    return serial_number(forward) if type(forward).__weakrefoffset__ else id(forward)


def _layout(parameter: torch.Tensor) -> Hashable:
    try:
        return parameter.stride()
    except own(RuntimeError, ValueError):  # It is sparse, or lazy.
        return None


def module_fields(name: str, root: nn.Module) -> Fields:
    """Describe a module."""
    modules = list(root.modules())
    parameters = list(root.parameters())
    tensors = [*parameters, *root.buffers()]
    grads = [parameter.requires_grad and torch.is_grad_enabled() for parameter in parameters]
    hooks = [len(module_parts(module)[3]) for module in modules]
    return (
        (f"{name}.structure", _structure(root)),
        (f"{name}.training", _flags([module.training for module in modules])),
        (f"{name}.dtype", _kinds({str(t.dtype).removeprefix("torch.") for t in tensors})),
        (f"{name}.device", _kinds({tensor.device.type for tensor in tensors})),
        (f"{name}.strides", digest([_layout(parameter) for parameter in parameters])),
        (f"{name}.grad", _flags(grads)),
        (f"{name}.hooks", str(sum(hooks))),
    )


def _structure(root: nn.Module) -> str:
    signature = module_signature(root)
    known = _structures.get(id(root))
    if known is None or known[0] != signature:
        known = _structures[id(root)] = signature, structure_hash(root)
    return known[1]


def _flags(flags: list[bool]) -> str:
    if not any(flags):
        return "no"
    return "yes" if all(flags) else f"some ({digest(flags)[:8]})"


def _kinds(names: set[str]) -> str:
    return " ".join(sorted(names)) or "-"
