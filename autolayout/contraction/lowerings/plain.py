"""The program that leaves a contraction to `torch.einsum`, with the memory that torch will take."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from autolayout.contraction.lowerings import Lowered, with_operands
from autolayout.contraction.planning.paths import Path, PathStep, walk
from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.planning.torch_rules import along
from autolayout.hardware.allocation import copy_into
from autolayout.program.call import named
from autolayout.program.program import Role
from autolayout.support.dtypes import HALF_DTYPES


def plain_program(problem: Problem, path: Path, returns_result: bool) -> Lowered:
    """`returns_result`: torch's result has the strides that are wanted, and needs no copy."""
    dtype, count = problem.dtype or problem.result.dtype, problem.count
    buffers: list[tuple[frozenset[str], int]] = []

    def allocate(labels: Iterable[str], nbytes: int) -> int:
        buffers.append((frozenset(labels), nbytes))
        return nbytes

    terms = [x.long_labels() for x in problem.operands]
    held = [  # The bytes of converted operands, then of intermediates.
        allocate(term, math.prod(x.shape) * dtype.itemsize) if x.dtype != dtype or x.lazy else 0
        for term, x in zip(terms, problem.operands, strict=True)
    ]
    work, peak, copied = [], 0, 0
    for index, step in enumerate(walk(terms, problem.result.labels, path)):
        copies = sum(allocate(x, count(x) * dtype.itemsize) for x in _copied(problem, step))
        if dtype in HALF_DTYPES and problem.target.is_host:
            copies += sum(allocate(x, count(x) * 4) for x in _summed_in_float32(step))
        is_result = returns_result and index == len(path) - 1
        held.append(0 if is_result else allocate(step.output, count(step.output) * dtype.itemsize))
        peak, copied = max(peak, sum(held) + copies), copied + copies
        moved = sum(map(count, step.inputs)) + count(step.output) + 4 * copies / dtype.itemsize
        work.append((count(frozenset().union(*step.inputs)), moved))
        for number in step.numbers:
            if number >= len(terms):
                held[number] = 0
    builder = with_operands(problem)
    windows = list(map(builder.whole, range(len(terms))))
    call = along(problem.equation, [operand.shape for operand in problem.operands], path)
    if problem.dtype is not None and any(x.dtype != dtype for x in problem.operands):
        call = named(_converting, call, dtype)
    if returns_result:
        result = builder.call(call, windows, problem.result.window())
    else:
        result = builder.buffer(Role.RESULT, problem.result.window())
        builder.write(named(_into, call), result, *windows)
    program = builder.finish([result])._replace(made_bytes=peak)
    return Lowered(program, dtype, (), tuple(buffers), copied, tuple(work))


def _converting(contract: Callable[..., Tensor], dtype: torch.dtype, *operands: Tensor) -> Tensor:
    return contract(*[x.to(dtype) for x in operands])


def _into(contract: Callable[..., Tensor], out: Tensor, *operands: Tensor) -> None:
    copy_into(out, contract(*operands))


def _copied(problem: Problem, step: PathStep) -> Iterator[frozenset[str]]:
    """The inputs that torch may copy before a matrix product."""
    if len(step.inputs) == 2 and step.inputs[0] | step.inputs[1] != step.output:
        for number, labels, other in zip(step.numbers, step.inputs, step.inputs[::-1], strict=True):
            if number >= len(problem.operands) or not _is_matrix(
                problem, number, other, step.output
            ):
                yield labels


def _summed_in_float32(step: PathStep) -> Iterator[frozenset[str]]:
    """On the CPU, a half-precision sum over several dimensions may copy input and output."""
    for side, labels in enumerate(step.inputs):
        kept = labels & step.output.union(*step.inputs[:side], *step.inputs[side + 1 :])
        if len(labels - kept) > 1:
            yield from (labels, kept)


def _is_matrix(
    problem: Problem, number: int, other: frozenset[str], output: frozenset[str]
) -> bool:
    """Whether torch can surely hand this operand to BLAS without a copy."""
    operand = problem.operands[number]
    strides = operand.live_strides()
    if len(strides) != len(operand.long_labels()):
        return False
    ordered = [label for label in problem.result.labels if label in strides]
    summed = sorted(strides.keys() - output, key=problem.equation.typed_names.__getitem__)
    batch, free = [x for x in ordered if x in other], [x for x in ordered if x not in other]
    merges = operand.merges((batch, free, summed), problem.sizes)
    inner = sorted((strides[g[-1]], problem.count(g)) for g in (free, summed) if g)
    in_rows = not inner or (inner[0][0] == 1 and all(s >= inner[0][1] for s, _ in inner[1:]))
    return merges and in_rows and other.issuperset(summed)
