"""Makes kernels callable: from this process, from the kernel folder, or else from the compiler.

The source is made from integers that we computed and from our own headers, so no store or bundle
can carry code.
"""

import ctypes
import functools
import os
import platform
import sys
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from importlib import resources
from pathlib import Path
from typing import Any, Protocol

import torch

from autolayout.engine.statistics import ledger
from autolayout.errors import CompilerError, UnfitPlanError, summary
from autolayout.settings import current
from autolayout.support.interrupts import own, suppress
from autolayout.targets.cpu.kernels import compiler, meaning
from autolayout.targets.folder import KernelFolder, checksum, kernel_folder
from autolayout.torch_api.features import KERNELS
from autolayout.torch_api.profiling import named_range

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "BFloat16",
    torch.float16: "Half",
    # Unsigned numbers have the same bits, and may wrap around.
    torch.int64: "unsigned long long",
    torch.int32: "unsigned",
    torch.int16: "unsigned short",
    torch.int8: "unsigned char",
    torch.uint8: "unsigned char",
    torch.complex64: "Pair<float>",
    torch.complex128: "Pair<double>",
}

_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)
_MAX_KERNELS = 4096  # A loaded library is never unloaded.


class Kernel(Protocol):
    """A hashable description of a C++ function `bool (const Index* parameters, char** pointers)`.

    Its parameters start with the address of torch's thread pool and the number of threads. It
    returns false to decline. If it has a method `imports`, its array of that name gets the
    addresses which that returns.
    """

    def headers(self) -> tuple[str, ...]:
        """The texts that must come before its own."""

    def __hash__(self) -> int: ...

    def text(self, name: str) -> str: ...


# The function of each loaded kernel.
functions: dict[Kernel, Callable[[bytes, bytes], bool]] = {}

_lock = threading.Lock()
_built: dict[Kernel, tuple[str, bytes]] = {}  # Its key and its library.
_in_folder: set[tuple[Kernel, KernelFolder]] = set()
# By the compiler's command and a kernel, or the options of its trial: why it failed, or "".
_failures: dict[tuple[tuple[str, ...], Kernel | tuple[str, ...] | None], str] = {}


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def lanes_type(dtype: torch.dtype, width: int) -> str:
    """The struct of `lanes.h` for `width` elements."""
    indices = ", ".join(map(str, range(width)))
    return f"{'Complex' if dtype.is_complex else 'Real'}<{C_TYPES[dtype.to_real()]}, {indices}>"


@functools.cache
def header(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text()


def shared_headers(name: str) -> tuple[str, str]:
    """`lanes.h`, and a header of this folder that builds on it."""
    return header(__package__, "lanes.h"), header(__package__, name)


def works() -> bool:
    """Whether there is a compiler, and it builds a library that loads and is right."""
    try:
        return not (failure_of(compiler.find()) or KERNELS.obstacle())
    except CompilerError:
        return False


def missing(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Load those that the kernel folder has, and return the others."""
    new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in functions]
    if len(functions) + len(new) > _MAX_KERNELS:
        raise UnfitPlanError(f"this process has loaded {_MAX_KERNELS} kernels")
    folder = kernel_folder(current().kernels)
    for kernel in new:
        key = _key(kernel)
        if (found := folder.find(key, repair=current().stores)) and not KERNELS.obstacle():
            with suppress(CompilerError):  # The folder may be on a mount that allows no code.
                _open(kernel, key, *found)
                _in_folder.add((kernel, folder))
    return [kernel for kernel in new if kernel not in functions]


def load(kernels: Collection[Kernel]) -> None:
    """Make `functions` hold these kernels and, in a mode that stores, the kernel folder too."""
    if not kernels:
        return
    if any(kernel not in functions for kernel in kernels):
        with _lock:
            if new := missing(kernels):
                _build(new)
    folder = kernel_folder(current().kernels)
    for kernel in kernels if current().stores else ():
        if (kernel, folder) not in _in_folder:
            _in_folder.add((kernel, folder))
            if not folder.find(_built[kernel][0], repair=True):
                folder.put(*_built[kernel])


def keep(kernels: Collection[Kernel]) -> None:
    """Put kernels into the folder, also those that were there earlier and have been removed."""
    _in_folder.clear()
    load(kernels)


def is_in_folder(kernel: Kernel) -> bool:
    return kernel_folder(current().kernels).find(_key(kernel), repair=False) is not None


def _text(kernel: Kernel) -> str:
    return "\n".join([*kernel.headers(), kernel.text("kernel")])


@functools.lru_cache(maxsize=_MAX_KERNELS)
def _key(kernel: Kernel) -> str:
    """No compiler is named, so that a machine without one finds what another has built."""
    return checksum(
        f"{sys.platform} {platform.machine()} {compiler.flags()} {_text(kernel)}".encode()
    )


def _library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except own(OSError) as error:
        cause = str(error).removeprefix(f"{path}: ")
        raise CompilerError(f"what the C++ compiler built does not load ({cause})") from None


def _open(kernel: Kernel, key: str, path: Path, data: bytes) -> None:
    function = _PROTOTYPE(("kernel", library := _library(path)))
    imports: list[Any] = getattr(kernel, "imports", list)()
    if imports:
        (ctypes.c_void_p * len(imports)).in_dll(library, "imports")[:] = imports
    _built[kernel] = key, data
    functions[kernel] = function


def failure_of(command: tuple[str, ...], options: tuple[str, ...] | None = None) -> str:
    """Why a compiler fails its trial, or "". It is tried once, with our flags or with `options`."""
    if (command, options) not in _failures:
        try:
            with compiler.scratch_folder() as scratch:
                compiler.build(command, {scratch / "trial.so": meaning.trial()}, options)
                _run_trial(scratch / "trial.so")
        except own(CompilerError, OSError) as error:
            _failures[command, options] = summary(error)
        else:
            _failures[command, options] = ""
    return _failures[command, options]


def _run_trial(built: Path) -> None:
    """Where the temporary folder allows no code, it runs from the kernel folder."""
    try:
        is_faithful = meaning.passes_trial(lambda: _library(built))
    except CompilerError:
        folder, data = kernel_folder(current().kernels), built.read_bytes()
        if not (kept := current().stores and folder.put(uuid.uuid4().hex, data)):
            raise
        try:
            is_faithful = meaning.passes_trial(lambda: _library(kept))
        finally:
            folder.remove([kept])
    if not is_faithful:
        raise CompilerError("the C++ compiler's options change floating-point results")


def _build(kernels: list[Kernel]) -> None:
    """What has failed once is not tried again."""
    command, start = compiler.find(), time.perf_counter()
    for kernel in kernels:
        if failure := _failures.get((command, kernel)):
            raise CompilerError(failure)
    try:
        if failure := KERNELS.obstacle() or failure_of(command):
            raise CompilerError(failure)
        with named_range("compile"), compiler.scratch_folder() as scratch:
            paths = {kernel: scratch / f"{_key(kernel)}.so" for kernel in kernels}
            compiler.build(command, {path: _text(kernel) for kernel, path in paths.items()})
            for kernel, path in paths.items():
                _take(kernel, path)
    except own(CompilerError, OSError) as error:
        _failures.update({(command, kernel): summary(error) for kernel in kernels})
        raise CompilerError(summary(error)) from None
    finally:
        ledger.compiling_seconds += time.perf_counter() - start


def _take(kernel: Kernel, built: Path) -> None:
    """Load a new library: from the kernel folder if it can, since /tmp may allow no code."""
    key, data, folder = _key(kernel), built.read_bytes(), kernel_folder(current().kernels)
    if current().stores:
        _in_folder.add((kernel, folder))
        if kept := folder.put(key, data):
            with suppress(CompilerError):
                _open(kernel, key, kept, data)
                return
            folder.remove([kept])
    _open(kernel, key, built, data)
