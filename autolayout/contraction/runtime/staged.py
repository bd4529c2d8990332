"""Runs a contraction as two, each a call with a plan of its own, through a scratch file."""

import math
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autolayout.contraction.planning.problem import Operand
from autolayout.contraction.planning.stages import Stage
from autolayout.contraction.runtime.stored import Stored
from autolayout.errors import summary, warn_once
from autolayout.hardware.memmaps import mark_mapped, mark_private
from autolayout.support.interrupts import own
from autolayout.targets.kept_memory import new_result
from autolayout.units import format_bytes


class Staged:
    """The file has no name, so it is gone with this call even if the process is killed."""

    shortcut = None
    arena_bytes = 0

    def __init__(
        self,
        stages: tuple[Stage, Stage],
        contract: Callable[[str, list[Any], Any], object],
        in_one_stage: Callable[[Sequence[Any], Any], Tensor],
        peak_bytes: int,
    ) -> None:
        """`contract` takes an equation, its operands and `out`."""
        self.scratch = stages[0].problem.result
        self.steps = [stage.problem.equation.name for stage in stages]
        self.peak_bytes = peak_bytes
        self._stages, self._contract, self._in_one_stage = stages, contract, in_one_stage

    def __call__(self, operands: Sequence[Any], out: Any = None) -> Tensor:
        try:
            scratch = in_scratch_file(self.scratch)
        except own(OSError) as error:
            needed = f"a scratch file of {format_bytes(self.scratch.nbytes())}"
            remedy = "einsum repeats work instead; TMPDIR names the folder"
            warn_once("scratch", f"{needed} cannot be made ({summary(error)}), so {remedy}")
            return self._in_one_stage(operands, out)
        first, second = self._stages
        self._contract(first.problem.equation.text, [operands[i] for i in first.numbers], scratch)
        result = second.problem.result
        out = new_result(result.window(), result.device, recycle=False) if out is None else out
        rest = [*(operands[i] for i in second.numbers), scratch]
        self._contract(second.problem.equation.text, rest, out)
        return out


def in_scratch_file(like: Operand | Tensor | Stored) -> Tensor:
    """A contiguous tensor of that shape and dtype. Raises `OSError` if there is no room."""
    nbytes = math.prod(like.shape) * like.dtype.itemsize
    with tempfile.TemporaryFile(prefix="autolayout-") as file:
        if hasattr(os, "posix_fallocate"):  # On a full disk, writing to a map would be fatal.
            os.posix_fallocate(file.fileno(), 0, nbytes)
        array = np.memmap(file, np.uint8, "r+", shape=(nbytes,))
    tensor = torch.from_numpy(array)
    mark_mapped(tensor, array)
    mark_private(tensor)
    return tensor.view(like.dtype).view(like.shape)
