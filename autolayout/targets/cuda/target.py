"""The target of CUDA devices: torch's own operators, kernels in Triton, and streaming."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar

from autolayout.errors import CompilerError
from autolayout.layers.fused.nest import Nest
from autolayout.layers.lowering import Lowering, kernel
from autolayout.layers.steps.builder import Step
from autolayout.program.operations import Kernel
from autolayout.program.program import Program
from autolayout.targets.cuda import launches, nests, steps, tiles, toolchain
from autolayout.targets.cuda.transfers import CudaTransfer
from autolayout.targets.target import Action, Slots, Target


class Cuda(Target):
    transfer = CudaTransfer
    joiner = steps.PRODUCT_SUM
    lowerings: ClassVar = {
        Step: Target.lowerings[Step]
        | {
            steps.PRODUCT_SUM: Lowering(steps.product_variants, steps.emit_product, True),
            steps.TRANSPOSING: Lowering(steps.transposing_variants, steps.emit_transposing, True),
            tiles.NAME: Lowering(tiles.variants, tiles.emit, True),
        },
        Nest: {"nest": kernel(lambda layer: True, nests.emit)},
    }
    start = staticmethod(launches.start_on_gpu)

    def loaded(self) -> Collection[Kernel]:
        return toolchain.loaded

    def missing(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        return [x for x in kernels if x not in toolchain.loaded]

    def load(self, kernels: Collection[Any]) -> None:
        toolchain.load(kernels)

    def require_compiler(self) -> None:
        if reason := toolchain.obstacle():
            raise CompilerError(reason)

    def can_compile(self) -> bool:
        return not toolchain.obstacle()

    def bind(self, operations: Sequence[Any], program: Program) -> Action:
        actions = [launches.bind(launch, program, self.start) for launch in operations]

        def run(slots: Slots) -> None:
            for action in actions:
                action(slots)

        return run

    def inductor_obstacle(self) -> str | None:
        return toolchain.obstacle()
