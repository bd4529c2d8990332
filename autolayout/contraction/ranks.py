"""Spreads the chunks of one contraction over the ranks of a process group.

Every collective on data is preceded by an exchange of outcomes, so a rank that disagrees or
fails makes all ranks raise instead of leaving them waiting.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from autolayout.contraction.arguments import Arguments, Options
from autolayout.contraction.call import EinsumCall
from autolayout.contraction.lowerings.lower import default_recipe
from autolayout.contraction.out import can_write_directly
from autolayout.contraction.planning.equation import brief
from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.planning.splitting import Split, shared_among
from autolayout.contraction.runtime.bound import Bound
from autolayout.contraction.runtime.chunks import Chunked
from autolayout.engine.dispatcher import Resolution, resolve
from autolayout.engine.spec.context import context_fields
from autolayout.errors import UnfitPlanError, summary
from autolayout.hardware.allocation import empty_strided
from autolayout.hardware.devices import CPU, with_index
from autolayout.hardware.memmaps import file_range, is_mapped, release_pages
from autolayout.hardware.memory import is_out_of_memory
from autolayout.settings import current
from autolayout.support.dtypes import widened
from autolayout.support.interrupts import own
from autolayout.support.strides import memory_order
from autolayout.targets import kept_memory
from autolayout.targets.transfers import pieces
from autolayout.torch_api.modes import interception

Value = TypeVar("Value")

_PIECE_BYTES = 16 << 20
_SAMPLE_ELEMENTS = 32
_SAMPLE_TOLERANCE = 0.02  # Operands that each rank computed for itself may differ by rounding.


def together(group: Any, stage: str, work: Callable[[], Value]) -> list[Value]:
    """Do `work` on every rank, and return all its values. If any rank fails, all raise."""
    failure, value = None, None
    try:
        value = work()
    except Exception as error:
        failure = error
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    problem = None if failure is None else summary(failure)
    dist.all_gather_object(outcomes, (stage, problem, value), group=group)
    if failure is not None:
        raise failure
    for rank, (theirs, problem, _) in enumerate(outcomes):
        if problem is not None:
            raise RuntimeError(f"einsum failed on rank {rank} of the group: {problem}")
        if theirs != stage:
            raise RuntimeError(
                f"the ranks are in different einsum calls: this one is {stage}, "
                f"but rank {rank} is {theirs}"
            )
    return [value for _, _, value in outcomes]


def jointly(group: Any, stage: str, work: Callable[[], Value]) -> Value:
    """This rank's value of `work`, once it has succeeded on all. The group may be None."""
    if group is None:
        return work()
    kept: list[Value] = []
    together(group, stage, lambda: kept.append(work()))
    return kept.pop()


def read_together(group: Any, read: Callable[[], Arguments]) -> Arguments:
    """Read this rank's arguments. All ranks raise unless they have the same."""
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed process group, not {group!r}")
    arguments = functools.cache(read)
    _agree(group, "starting a call", lambda: _call_description(*arguments()))
    return arguments()


def _agree(group: Any, stage: str, describe: Callable[[], dict[str, str]]) -> None:
    first, *others = together(group, stage, describe)
    for rank, other in enumerate(others, 1):
        for name in {**first, **other}:
            if first.get(name) != other.get(name):
                raise RuntimeError(
                    f"the ranks disagree on einsum's {name}: "
                    f"{brief(str(first.get(name)))} on rank 0, "
                    f"but {brief(str(other.get(name)))} on rank {rank}"
                )


def _call_description(
    equation: Any, operands: Sequence[Any], options: Options, out: Tensor | None
) -> dict[str, str]:
    """What must be the same on all ranks. Their devices and their limits may differ."""
    description = {
        "equation": repr(equation),
        "optimize": type(options.optimize).__name__,
        "layout": options.layout,
        "strategies": str(options.strategies),
        "kind of device": str(options.device and options.device.type),
        "context": str(
            (interception() or context_fields(options.device or CPU), current().mode == "off")
        ),
        "use of out": str(out is not None and can_write_directly(out, operands)),
    }
    for index, x in enumerate(operands if out is None else [*operands, out]):
        if not isinstance(x, Tensor):
            raise TypeError(
                "einsum: with a group, operands and out must be tensors or NumPy's arrays"
            )
        grad = " with gradients" * (x.requires_grad and torch.is_grad_enabled())
        description["out" if index == len(operands) else f"operand {index}"] = (
            f"{'mapped ' * is_mapped(x)}{'conjugate ' * x.is_conj()}{x.dtype} {tuple(x.shape)} "
            f"with strides {x.stride()} on {x.device.type}{grad}"
        )
    return description


def plan_together(call: EinsumCall, group: Any) -> Resolution[Bound]:
    """The first rank finds the plan for the smallest limit, and every rank binds it."""
    problem, workers = call.problem, dist.get_world_size(group)
    # The contractions of a backward pass come here without having been compared.
    _agree(group, "comparing a contraction", lambda: _description(problem))
    if not call.only_plans:
        _compare_values(group, call.tensors)
    limits = together(group, "reading its limit", lambda: call.allowed)
    call.allowed = min((limit for limit in limits if limit is not None), default=None)

    def plan() -> tuple[Recipe, Resolution[None]] | None:
        if dist.get_rank(group) != 0:
            return None
        resolution = resolve(call, call.settings)
        recipe = resolution.bound.recipe
        split = shared_among(problem, recipe.path or call.binder.torch_path, recipe.split, workers)
        found = Resolution(None, resolution.spec, resolution.source, resolution.decision)
        return replace(recipe, split=split), found

    planned = together(group, "planning", plan)[0]
    assert planned is not None
    recipe, found = planned
    runner = jointly(group, "binding", lambda: call.binder.chunked(recipe, recipe.split))
    share = _Share(call, recipe, runner, group)
    # Free memory changes, and the ranks must not differ in whether they plan again.
    return Resolution(share, found.spec, found.source, found.decision, uses=1)


def _description(problem: Problem) -> dict[str, str]:
    description = {"equation": repr(problem.equation.text)}
    for index, x in enumerate(problem.operands):
        description[f"operand {index}"] = f"{x.dtype} {x.shape}"
    result = problem.result
    return {**description, "result": f"{result.dtype} with strides {result.strides}"}


def _compare_values(group: Any, tensors: Sequence[Tensor]) -> None:
    """Ranks that hold different data would get a blend of their results."""
    first, *others = together(group, "comparing values", lambda: [_sample(x) for x in tensors])
    for rank, other in enumerate(others, 1):
        for index, (ours, theirs) in enumerate(zip(first, other, strict=True)):
            slack = _SAMPLE_TOLERANCE * np.abs(ours[np.isfinite(ours)]).max(initial=0.0)
            if not np.allclose(ours, theirs, rtol=0, atol=slack, equal_nan=True):
                raise RuntimeError(
                    f"the ranks disagree on the values of einsum's operand {index}, on rank 0 and "
                    f"rank {rank}; all must pass the same operands and, in backward, gradient"
                )


def _sample(tensor: Tensor) -> np.ndarray:
    """Elements at places that follow from the shape alone."""
    sample = tensor.detach()
    if sample.dim():
        random = np.random.RandomState(0)
        places = [torch.from_numpy(random.randint(n, size=_SAMPLE_ELEMENTS)) for n in tensor.shape]
        if sample.is_conj() or sample.is_neg():  # Indexing would first resolve all of it.
            rows = zip(*(x.tolist() for x in places), strict=True)
            sample = torch.stack([sample[row] for row in rows])
        else:
            sample = sample[tuple(places)]
    release_pages(tensor)
    return sample.cpu().to(torch.complex128).reshape(-1).numpy(force=True)


@dataclass
class _Part:
    """What one rank has computed, and the buffer through which it is added to the others'."""

    total: Tensor
    buffer: Tensor


class _Share(Bound):
    """This rank's chunks, added to the other ranks'."""

    def __init__(self, call: EinsumCall, recipe: Recipe, runner: Chunked, group: Any) -> None:
        super().__init__(call.binder, recipe, runner)
        self.allowed = call.allowed
        self.group = group
        self._room = call.allowed  # What is left of the limit beside a widened result.
        self._part: _Part | None = None

    def run(self, operands: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        if out is not None:
            self._refuse_shared(out)
        try:
            while True:
                self._bind_alike()
                peaks = together(self.group, "computing", lambda: self._compute(operands, out))
                if not any(peaks):
                    break
                self._part, self.allowed = None, max(peaks) // 2
            total = self._add_up()
        finally:
            self._part = None
        if out is None:
            return total.to(self.binder.problem.result.dtype)
        return out if total is out else out.copy_(total)

    def _refuse_shared(self, out: Tensor) -> None:
        files = together(
            self.group, "comparing out", lambda: file_range(out) if is_mapped(out) else None
        )
        for one, other in itertools.combinations(files, 2):
            if one is not None and one.overlaps(other):
                raise RuntimeError(
                    f"einsum: several ranks have {one.path} as out; each needs a file of its own"
                )

    def _bind_alike(self) -> None:
        """Ranks differ in threads and CPU, and so in how they would cut: all take the finest."""
        while True:
            splits = together(self.group, "fitting its chunks", self._bind)
            if all(split == splits[0] for split in splits):
                return
            finest = {x: min(s[x] for s in splits if x in s) for split in splits for x in split}
            self.recipe = replace(self.recipe, split=finest)

    def _bind(self) -> Split:
        binder, self._room = self.binder, self.allowed
        recipe, runner = binder.fitted(self.recipe, self._room)
        result = binder.problem.result
        if widened(result.dtype) != result.dtype and not binder.problem.keeps(recipe.split):
            wide = replace(result.packed(result.device), dtype=widened(result.dtype))
            binder = replace(binder, problem=replace(binder.problem, result=wide))
            if self._room is not None and wide.device == binder.problem.device:
                if wide.nbytes() >= self._room:
                    why = "to add up the ranks' parts in float32"
                    raise binder.too_small(self._room, wide.nbytes(), why)
                self._room -= wide.nbytes()
            recipe, runner = binder.fitted(recipe, self._room)
        chunked = runner if isinstance(runner, Chunked) else binder.chunked(recipe, {})
        try:
            chunked.prepare()
        except UnfitPlanError:  # This rank has no compiler.
            chunk = binder.problem.cut(recipe.split)
            steps = recipe.uncompiled or default_recipe(chunk, recipe.path).steps
            self.recipe = replace(recipe, steps=steps, uncompiled=())
            return self._bind()
        self.runner = chunked
        return recipe.split

    def _compute(self, operands: Sequence[Tensor], out: Tensor | None) -> int:
        """Make this rank's part. Returns 0, or the bytes that were not to be had."""
        chunked = self.runner
        assert isinstance(chunked, Chunked)
        rank, workers = dist.get_rank(self.group), dist.get_world_size(self.group)
        share = range(chunked.count * rank // workers, chunked.count * (rank + 1) // workers)
        result = chunked.problem.result
        try:
            if out is None or out.dtype != result.dtype:
                out = empty_strided(result.shape, result.strides, result.dtype, result.device)
            for piece in _in_memory_order(out, _PIECE_BYTES):
                release_pages(piece.zero_())
            chunked(operands, out, share)
            self._part = _Part(out, self._buffer(out, chunked.arena_bytes))
        except own(RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or not chunked.peak_bytes:
                raise
            return chunked.peak_bytes
        return 0

    def _buffer(self, total: Tensor, arena_bytes: int) -> Tensor:
        """Allocated beforehand, so that no rank can fail between two collectives."""
        # No backend adds 16-bit integers.
        dtype = torch.int32 if total.dtype == torch.int16 else total.dtype
        most = _PIECE_BYTES if self._room is None else min(_PIECE_BYTES, self._room // 2)
        elements = max(min(most // dtype.itemsize, total.numel()), 1)
        # A backend takes as much again, and the chunks' arena may have been kept.
        if self._room is not None and arena_bytes + 2 * elements * dtype.itemsize > self._room:
            kept_memory.release()
        device = _exchanging_device(self.group, (total.device, self.binder.problem.device))
        return torch.empty(elements, dtype=dtype, device=device)

    def _add_up(self) -> Tensor:
        assert self._part is not None
        total, buffer = self._part.total, self._part.buffer
        # Adding booleans is "or".
        operation = dist.ReduceOp.MAX if total.dtype == torch.bool else dist.ReduceOp.SUM
        for piece in _in_memory_order(total, len(buffer) * total.element_size()):
            sent = buffer[: piece.numel()]
            sent.view(piece.shape).copy_(piece)
            dist.all_reduce(sent, operation, self.group)
            release_pages(piece.copy_(sent.view(piece.shape)))
        return total


def _exchanging_device(group: Any, preferred: Sequence[torch.device]) -> torch.device:
    """The first of these devices that the group has a backend for, or else one that it has."""
    served = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    fallback = with_index(torch.device(served[0]))
    return next((device for device in preferred if device.type in served), fallback)


def _in_memory_order(tensor: Tensor, most: int) -> Iterator[Tensor]:
    return pieces(tensor.permute(memory_order(tensor)), most)
