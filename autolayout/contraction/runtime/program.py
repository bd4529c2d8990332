"""A program that is ready to run."""

from collections.abc import Sequence

from torch import Tensor

from autolayout.program.costs import program_seconds
from autolayout.program.operations import Program
from autolayout.support.lazy import lazy
from autolayout.targets import calls, kept_memory
from autolayout.targets.cpu.kernels import toolchain
from autolayout.targets.cpu.kernels.toolchain import Kernel
from autolayout.targets.kept_memory import Workspace


class BoundProgram:
    """Its operations are bound when it first runs, so one that is only ranked costs little."""

    def __init__(self, program: Program, keep_workspace: bool = False) -> None:
        self.program = program
        self.steps, self.buffers = program.steps, program.buffers
        self.copied_bytes, self.workspace_bytes = program.copied_bytes, program.workspace_bytes
        self.peak_bytes = program.workspace_bytes + program.hidden_bytes
        problem, first = program.problem, program.operations[0]
        self._result = problem.result
        on_host = problem.device.type == "cpu"
        self._keep_workspace = keep_workspace and on_host
        is_small = not on_host or problem.result.nbytes() < kept_memory.RECYCLED_FROM_BYTES
        self._like_first = is_small and problem.operands[0].dtype == problem.result.dtype
        self._allocating = None
        if len(program.operations) == 1 and (is_small or not program.steps):
            self._allocating = calls.bind_allocating(first, problem)
        # With no memory of its own to give up, it needs no `Bound` around it.
        self.shortcut = self._allocating if is_small and not self.peak_bytes else None

    @lazy
    def seconds(self) -> float:
        return program_seconds(self.program)

    @lazy
    def _calls(self) -> list[calls.Call]:
        return calls.bind_all(self.program)

    def kernels(self) -> list[Kernel]:
        return self.program.kernels()

    def prepare(self) -> None:
        """Load or compile its kernels, if it has any."""
        toolchain.load(self.kernels())

    def __call__(
        self,
        operands: Sequence[Tensor],
        out: Tensor | None = None,
        workspace: Workspace | None = None,
    ) -> Tensor:
        result = self._result
        if out is None:
            if self._allocating is not None:
                return self._allocating(operands)
            if self._like_first:
                out = operands[0].new_empty_strided(result.shape, result.strides)
            else:
                out = kept_memory.new_result(result, self._keep_workspace)
        slots = [*operands, out]
        borrowed = None
        if self.workspace_bytes:
            if workspace is None:
                if self._keep_workspace:
                    workspace = borrowed = kept_memory.borrow(self.workspace_bytes, result.device)
                else:
                    workspace = Workspace(self.workspace_bytes, result.device)
            working = self.program.dtype
            slots += workspace[working], workspace[self.program.problem.dtype or working]
        for call in self._calls:
            call(slots)
        if borrowed is not None:
            kept_memory.give_back(borrowed)
        return out
