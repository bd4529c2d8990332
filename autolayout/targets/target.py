"""What einsum, operators and graphs ask of a kind of device.

The base class serves any device that torch runs on, with torch's own operators alone.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ClassVar

import torch

from autolayout.errors import CompilerError, UnfitPlanError
from autolayout.layers.lowering import Lowering
from autolayout.layers.steps import gemm, multiply, reduce, unrolled
from autolayout.layers.steps.builder import Step, StepBuilder
from autolayout.program.builder import Builder, Copier
from autolayout.program.costs import Rates
from autolayout.program.operations import Kernel, Launch, Operation
from autolayout.program.program import Program
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.targets.transfers import Transfer

Slots = list[Any]  # In a run: the tensor of each buffer outside the arena, and last the arena.
Action = Callable[[Slots], Any]


class Target:
    is_host: ClassVar = False  # It works in the process's own memory, on torch's threads.
    transfer: ClassVar = Transfer  # Moves blocks between the host and the device.
    copier: Copier | None = None
    joiner: ClassVar[str | None] = None  # The lowering that takes all operands in one step.
    # By the class of a layer, and by the name that plans store.
    lowerings: ClassVar[dict[type, dict[str, Lowering]]] = {
        Step: {
            "reduce": Lowering(reduce.variants, reduce.emit),
            "gemm": Lowering(gemm.variants, gemm.emit),
            "multiply": Lowering(multiply.variants, multiply.emit),
            "unrolled": Lowering(unrolled.variants, unrolled.emit),
        }
    }

    def lowering_for(self, builder: Builder, layer: Any) -> Lowering | None:
        """For a kind of layer whose lowerings do not race: the first that suits it."""
        for lowering in self.lowerings.get(type(layer), {}).values():
            if (builder.copier or not lowering.compiled) and lowering.suits(builder, layer, 0):
                return lowering
        return None

    def emit(self, builder: Builder, layer: Any) -> Any:
        """The result of such a layer, or None if it is left to torch."""
        lowering = self.lowering_for(builder, layer)
        return lowering and lowering.emit(builder, layer, 0)

    def as_launch(self, builder: StepBuilder, operation: Operation) -> Launch:
        """A kernel in place of an operation, so that it can be part of `Pieces`."""
        raise UnfitPlanError("this device has no kernels")

    def has_fast_half(self, dtype: torch.dtype) -> bool:
        """Whether it has matrix products of its own for a half-precision dtype."""
        return True

    def has_half_units(self, dtype: torch.dtype) -> bool:
        """Whether those products have instructions of their own, and so may beat float32's."""
        return True

    def rates(self, dtype: torch.dtype, threads: int) -> Rates:
        products = 3e14 if dtype in HALF_DTYPES else 2e13 / cost_of_product(dtype)
        return Rates(products, 2.5e12 / dtype.itemsize, 3e-6, threads, False)

    # Kernels.

    def kernels(self, program: Program) -> tuple[Kernel, ...]:
        """All that must be loaded to run a program."""
        return program.kernels

    def loaded(self) -> Collection[Kernel]:
        return ()

    def missing(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        """Those that would have to be compiled."""
        return list(kernels)

    def load(self, kernels: Collection[Kernel]) -> None:
        """Compiles them if it must. Raises `UnfitPlanError`."""

    def require_compiler(self) -> None:
        """Raises `CompilerError` if there is none. It compiles nothing."""
        raise CompilerError("this device has no kernels")

    def can_compile(self) -> bool:
        """Whether compilers for this device are worth another try."""
        return True

    def bind(self, operations: Sequence[Any], program: Program) -> Action:
        """For `Launch` operations in a row, one `Row` or one `Pieces`. Their kernels are loaded."""
        raise NotImplementedError

    def inductor_obstacle(self) -> str | None:
        """Why `torch.compile` cannot build code for this device here, if so."""
        return None


def cost_of_product(dtype: torch.dtype) -> float:
    """As a multiple of one in float32."""
    return dtype.itemsize * (2 if dtype.is_complex else 1) / 4
