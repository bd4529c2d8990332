"""Turns the tensors of a call into a problem and a spec."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from autolayout.contraction.arguments import Options
from autolayout.contraction.lowerings.lower import free_order
from autolayout.contraction.planning import torch_rules
from autolayout.contraction.planning.equation import Equation
from autolayout.contraction.planning.optimizers import settled
from autolayout.contraction.planning.path_search import good_paths
from autolayout.contraction.planning.problem import Operand, Problem
from autolayout.contraction.runtime.binding import Binder
from autolayout.contraction.runtime.stored import Converted, Stored
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.engine.spec.context import autocast_dtype, context_fields, this_machine
from autolayout.engine.spec.tensors import tensor_fields
from autolayout.hardware.devices import CPU, is_present
from autolayout.hardware.memmaps import is_mapped
from autolayout.settings import current
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.support.interrupts import own
from autolayout.support.strides import dense_strides
from autolayout.units import DEFAULT_LIMIT, MemoryLimit

_NO_LIMIT = MemoryLimit()
_FLOATS = (*HALF_DTYPES, torch.float32, torch.float64, torch.complex64, torch.complex128)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class DtypeError(Exception):
    """Torch refuses the call with every size cut to 2, so the real call is left to it."""


def describe(labels: str, tensor: Tensor | Stored) -> Operand:
    """Meta tensors stand for tensors on the host."""
    if isinstance(tensor, Stored):
        form = tensor.shape, tensor.stride(), tensor.dtype, CPU
        return Operand(labels, *form, grain=tensor.grain(), converted=isinstance(tensor, Converted))
    device = CPU if tensor.is_meta else tensor.device
    lazy = tensor.is_conj() or tensor.is_neg()
    shape = tuple(tensor.shape)
    return Operand(labels, shape, tensor.stride(), tensor.dtype, device, lazy, is_mapped(tensor))


def make_binder(equation: Equation, operands: tuple[Operand, ...], options: Options) -> Binder:
    """The problem of a call, with the result that `torch.einsum` and the options ask for."""
    sizes = equation.sizes([operand.shape for operand in operands])
    home = CPU if any(x.device == CPU for x in operands) else operands[0].device
    device = options.device or home
    optimize = settled(options.optimize, equation, sizes)
    path = torch_rules.torch_path(equation, sizes)
    autocast = None if options.dtype else autocast_dtype(home.type)
    probed = [replace(x, dtype=options.dtype) for x in operands] if options.dtype else operands
    try:
        theirs = torch_rules.torch_result(equation, probed, path, autocast)
    except own(RuntimeError, TypeError) as error:
        raise DtypeError from error

    shape = tuple([sizes[label] for label in equation.output])

    def result(order: Sequence[int]) -> Operand:
        return Operand(equation.output, shape, dense_strides(shape, order), theirs.dtype, home)

    dtypes = {x.dtype for x in operands} if equation.suits_torch else {theirs.dtype}
    dtype = options.dtype or _common_dtype(dtypes, theirs.dtype, autocast, device)
    threads = torch.get_num_threads()
    plain_result = result(theirs.order)
    problem = Problem(equation, operands, plain_result, sizes, device, dtype, threads, optimize)
    order: Sequence[int] | None = None
    if options.layout == "contiguous":
        order = range(len(shape))
    elif options.layout == "any" and dtype is not None and len(shape) > 1:
        order = free_order(problem, good_paths(problem, path, for_specs=True)[0])
    if order is not None:
        problem = replace(problem, result=result(order))
    plain_order = order is None or problem.result.live_strides() == plain_result.live_strides()
    if isinstance(optimize, tuple) and optimize != path:
        path, plain_order = optimize, plain_order and not equation.suits_torch
    limit = options.memory_limit or current().memory_limit
    limited = (limit or _NO_LIMIT) != _NO_LIMIT
    keep_arena = not (limited and options.group)
    return Binder(problem, path, plain_order, keep_arena, limited, limit=limit or DEFAULT_LIMIT)


def _common_dtype(
    dtypes: set[torch.dtype],
    result: torch.dtype,
    autocast: torch.dtype | None,
    device: torch.device,
) -> torch.dtype | None:
    if result == autocast and dtypes <= {*HALF_DTYPES, torch.float32}:
        return result
    # Integer arithmetic wraps around, so every order of summation gives the same bits.
    lowerable = result in _FLOATS or (result in _INTEGERS and device == CPU)
    return result if lowerable and dtypes == {result} else None


def make_spec(
    problem: Problem, tensors: Sequence[Tensor], needs_grad: Sequence[bool], options: Options
) -> ArgumentSpec:
    fields: list[tuple[str, str]] = []
    for index, (tensor, operand) in enumerate(zip(tensors, problem.operands, strict=True)):
        name = f"operand{index}"
        fields += tensor_fields(name, tensor, needs_grad[index])
        if operand.grain is not None and not operand.converted:
            chunks = "x".join(map(str, operand.grain)) or "whole"
            fields += (f"{name}.memory", "stored"), (f"{name}.chunks", chunks)
        elif operand.lazy or operand.mapped:
            fields += ((f"{name}.memory", "mapped" if operand.mapped else "conjugate view"),)
    if tensors[0].is_meta:
        fields = [(name, "cpu" if value == "meta" else value) for name, value in fields]
    fields += (
        ("layout", options.layout),
        ("strategies", ",".join(options.strategies or ["all"])),
        ("memory_limit", str(options.memory_limit or current().memory_limit or "default")),
        ("device", problem.device.type),
        ("dtype", str(problem.result.dtype).removeprefix("torch.")),
        *context_fields(problem.device),
    )
    if isinstance(optimize := problem.optimize, tuple):
        optimize = "path " + hashlib.sha256(repr(optimize).encode()).hexdigest()[:16]
    if optimize is not None and len(tensors) > 2:
        fields += (("optimize", optimize),)
    absent = tensors[0].is_meta and not is_present(problem.device)
    machine = this_machine(CPU if absent else problem.device)
    equation = problem.equation
    return ArgumentSpec("einsum", equation.canonical, tuple(fields), machine, equation.name)
