"""The target of CPUs."""

import functools
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar

import torch

from autolayout.hardware.devices import cpu_has
from autolayout.layers.across import Across
from autolayout.layers.chain import Chain
from autolayout.layers.convolution import Layer, WeightGradient
from autolayout.layers.fused.nest import Nest
from autolayout.layers.integers import Integers
from autolayout.layers.lowering import Lowering, kernel
from autolayout.layers.recurrence import Recurrence
from autolayout.layers.resampling import Bilinear, Pool
from autolayout.layers.steps.builder import Step
from autolayout.layers.transformers import (
    Attention,
    GroupNorm,
    Lookup,
    Norm,
    Rotary,
    Scatter,
    Softmax,
)
from autolayout.program.costs import Rates
from autolayout.program.operations import Kernel, Launch, Pieces, Row
from autolayout.program.program import Program
from autolayout.program.windows import Window
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.targets.cpu import launches, libraries, names
from autolayout.targets.cpu.fused import lowering as fused
from autolayout.targets.cpu.kernels import compiler, toolchain
from autolayout.targets.cpu.kernels.checksum import ChecksumKernel
from autolayout.targets.cpu.kernels.sequence import PiecesKernel, Sequencer
from autolayout.targets.cpu.kernels.watch import watcher
from autolayout.targets.cpu.routines import (
    across,
    attention,
    bilinear,
    chain,
    copy,
    depthwise,
    few_queries,
    group_norm,
    in_place,
    integers,
    long_filter,
    lookup,
    norm,
    panels,
    pool,
    recurrence,
    rotary,
    softmax,
    winograd,
)
from autolayout.targets.cpu.routines.geometry import cached_floats
from autolayout.targets.cpu.steps import in_place as in_place_steps
from autolayout.targets.cpu.steps import indexed, loops, tiles
from autolayout.targets.target import Action, Target, cost_of_product
from autolayout.torch_api.libraries import cpu_multiplies_in

_HALF_UNITS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def _copier(source: Window | None, target: Window) -> Launch | None:
    return copy.launch_of(source, target) if target.dtype.itemsize in (2, 4, 8) else None


class Cpu(Target):
    is_host = True
    copier = staticmethod(_copier)
    lowerings: ClassVar = {
        Step: Target.lowerings[Step]
        | {
            "loops": Lowering(loops.variants, loops.emit, True, adapted=loops.with_best_tile),
            "tiles": Lowering(tiles.variants, tiles.emit, True),
            "in_place": Lowering(in_place_steps.variants, in_place_steps.emit, True),
            "indexed": Lowering(
                indexed.variants, indexed.emit, True, adapted=indexed.with_best_tile
            ),
        },
        Layer: {
            "winograd": Lowering(winograd.sizes, winograd.emit, True),
            "in_place": Lowering(
                in_place.variants,
                in_place.emit,
                True,
                True,
                writes_parts=True,
                copies_weights=False,
            ),
            "packed": Lowering(panels.variants, panels.emit, True, True, writes_parts=True),
            "depthwise": kernel(depthwise.suits, depthwise.emit, writes_parts=True),
            "long_filter": kernel(long_filter.suits, long_filter.emit, copies_weights=False),
            "onednn": libraries.ONEDNN,
            "mkl": libraries.MKL,
        },
        WeightGradient: {"winograd": kernel(winograd.suits_gradient, winograd.emit_gradient)},
        Across: {"across": kernel(across.suits, across.emit)},
        Attention: {
            "few_queries": kernel(few_queries.suits, few_queries.emit),
            "attention": kernel(attention.suits, attention.emit),
        },
        Bilinear: {"bilinear": kernel(bilinear.suits, bilinear.emit)},
        Chain: {"chain": kernel(lambda layer: True, chain.emit)},
        GroupNorm: {"group_norm": kernel(group_norm.suits, group_norm.emit)},
        Integers: {"integers": kernel(integers.suits, integers.emit)},
        Lookup: {"lookup": kernel(lookup.suits, lookup.emit)},
        Nest: {"nest": kernel(lambda layer: fused.is_available(), fused.emit)},
        Rotary: {"rotary": kernel(lambda layer: True, rotary.emit)},
        Scatter: {"scatter": kernel(lookup.suits_scatter, lookup.emit_scatter)},
        Softmax: {"softmax": kernel(softmax.suits, softmax.emit)},
        Norm: {"norm": kernel(norm.suits, norm.emit)},
        Pool: {"pool": kernel(pool.suits, pool.emit)},
        Recurrence: {"recurrence": kernel(recurrence.suits, recurrence.emit)},
    }

    as_launch = staticmethod(indexed.as_launch)
    # What only the host is asked.
    cached_floats = staticmethod(cached_floats)
    names_of, named_kernels = staticmethod(names.names_of), staticmethod(names.kernels_of)
    watcher = staticmethod(watcher)
    row_of = staticmethod(launches.row_of)
    failure_of = staticmethod(toolchain.failure_of)

    def has_fast_half(self, dtype: torch.dtype) -> bool:
        return _multiplies_in(dtype)

    def has_half_units(self, dtype: torch.dtype) -> bool:
        return self.has_fast_half(dtype) and any(map(cpu_has, _HALF_UNITS[dtype]))

    def rates(self, dtype: torch.dtype, threads: int) -> Rates:
        products = 3.5e10 * threads / cost_of_product(dtype)
        is_exact = not (dtype.is_floating_point or dtype.is_complex)
        if is_exact or (dtype in HALF_DTYPES and not self.has_fast_half(dtype)):
            products = 5e8 * threads
        return Rates(products, 1.2e10 * min(threads, 8) / dtype.itemsize, 2e-6, threads, True)

    def kernels(self, program: Program) -> tuple[Kernel, ...]:
        if not program.kernels:
            return ()
        in_pieces = bool(program.operations) and type(program.operations[-1]) is Pieces
        helpers = [PiecesKernel()] * in_pieces + [ChecksumKernel()] * bool(program.packed)
        return *program.kernels, Sequencer(), *helpers

    def loaded(self) -> Collection[Kernel]:
        return toolchain.functions

    def missing(self, kernels: Iterable[Any]) -> list[Any]:
        return toolchain.missing(kernels)

    def load(self, kernels: Collection[Any]) -> None:
        toolchain.load(kernels)

    def require_compiler(self) -> None:
        compiler.find()

    def can_compile(self) -> bool:
        return toolchain.works()

    def bind(self, operations: Sequence[Any], program: Program) -> Action:
        if type(operations[0]) is Pieces:
            return launches.in_pieces(operations[0], program)
        if type(operations[0]) is Row:
            return launches.filled_in(operations[0])
        return launches.in_turn(operations, program)

    def inductor_obstacle(self) -> str | None:
        """Inductor takes `CXX` as one word, or else its own default."""
        default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
        command = os.environ.get("CXX", default)
        return None if shutil.which(command) else f"there is no C++ compiler ({command})"


_multiplies_in = functools.cache(cpu_multiplies_in)
