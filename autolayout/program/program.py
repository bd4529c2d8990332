"""A program: operations over windows of numbered buffers.

It holds numbers, names and dtypes, and no tensor, address or function. So it can be compared,
printed and pickled. A pickled program is code, and as such never goes into a store or a bundle.
"""

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from autolayout.program.arena import Arena
from autolayout.program.operations import Kernel, Launch, Library, Operation, Pieces
from autolayout.program.windows import Window


class Role(enum.Enum):
    """Where the memory of a buffer comes from."""

    INPUT = "the caller gives it"
    TEMPORARY = "it lies in the arena"
    RESULT = "the runner allocates it, unless the caller gives it"
    MADE = "a library call returns it"
    CONSTANT = "a library call returns it once, for all runs"
    PACKED = "it is a kept copy of weights"


class Buffer(NamedTuple):
    role: Role
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Packed(NamedTuple):
    """A copy of weights that is kept between runs, such as a packed or a folded one."""

    slot: int
    sources: tuple[int, ...]  # The slots of the weights. The copy lives as long as the first.
    key: str  # Equal keys make equal copies of the same weights.
    program: "Program"  # Makes the copy from the weights.
    nbytes: int


class Program(NamedTuple):
    buffers: tuple[Buffer, ...]  # By slot. The inputs come first.
    packed: tuple[Packed, ...]
    operations: tuple[Operation, ...]
    results: tuple[Window, ...]  # Each covers a buffer of its own.
    arena: Arena
    made_bytes: int  # At most so much is held by library calls, apart from the results.
    kernels: tuple[Kernel, ...]  # Those that it launches, and those that pack its weights.
    name: str = ""  # For the log.
    takes_zeros: bool = True  # An input may be a tensor of zeros without memory, as autograd makes.

    @property
    def peak_bytes(self) -> int:
        return self.arena.nbytes + self.made_bytes

    def __str__(self) -> str:
        return "\n".join(_lines(self))


def _lines(program: Program) -> Iterator[str]:
    used = {x.slot for each in program.operations for x in each.windows if x}
    for slot, (role, dtype, shape, _) in enumerate(program.buffers):
        if slot in used or role not in (Role.TEMPORARY, Role.PACKED):
            start = program.arena.starts.get(slot)
            place = "" if start is None else f" at byte {start}"
            yield f"%{slot}: {role.name.lower()} {str(dtype)[6:]} {list(shape)}{place}"
    for packed in program.packed:
        yield f"%{packed.slot} = kept from {' '.join(f'%{x}' for x in packed.sources)}"
        yield from (f"    {line}" for line in _lines(packed.program))
    for operation in program.operations:
        yield from _operation_lines(operation)
    yield f"return {', '.join(map(str, program.results))}"


def _operation_lines(operation: Operation) -> Iterator[str]:
    windows = ", ".join(map(str, operation.windows))
    match operation:
        case Library(_, call, makes):
            yield f"{'' if makes is None else f'%{makes} = '}{call} {windows}"
        case Launch(_, kernel):
            yield f"{getattr(kernel, 'name', type(kernel).__name__)} {windows}"
        case Pieces(launches, loops):
            yield f"for each piece of {', '.join(f'{x.label}={step}' for x, step in loops)}"
            yield from (f"    {line}" for x in launches for line in _operation_lines(x))
        case _:
            yield f"{type(operation).__name__.lower()} {windows}"
