"""Compiles kernels with the system's C++ compiler, and loads them.

The source is made from integers that we computed and from our own headers. Nothing compiled is
ever stored, so a cache cannot carry code.
"""

import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Protocol

import torch

from autolayout.errors import CompilerError, UnfitPlanError
from autolayout.interrupts import own
from autolayout.profiling import logger, named_range

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "BFloat16",
    torch.complex64: "Pair<float>",
    torch.complex128: "Pair<double>",
}

_MAX_KERNELS = 4096  # A loaded library is never unloaded.
_TIMEOUT_SECONDS = 120


class Kernel(Protocol):
    """A hashable description of a C++ function `(const Index* parameters, pointers...)`."""

    def headers(self) -> tuple[str, ...]:
        """The texts that must come before its own."""

    def pointers(self) -> int: ...

    def text(self, name: str) -> str: ...


# The function of each loaded kernel.
functions: dict[Kernel, Callable[..., None]] = {}

_lock = threading.Lock()
_working: dict[tuple[str, ...], bool] = {}  # By the compiler's command.


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def registers() -> tuple[int, int]:
    """The number of vector registers, and the bytes in each."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability in ("AVX512", "AVX2"):
        return (32, 64) if capability == "AVX512" else (16, 32)
    return (32 if platform.machine() in ("aarch64", "arm64") else 16), 16


def lanes_type(dtype: torch.dtype, width: int) -> str:
    """The struct of `lanes.h` for `width` elements."""
    indices = ", ".join(map(str, range(width)))
    return f"{'Complex' if dtype.is_complex else 'Real'}<{C_TYPES[dtype.to_real()]}, {indices}>"


def compiler() -> list[str]:
    """The command of the C++ compiler: `CXX`, or the first usual one on the path."""
    named = shlex.split(os.environ.get("CXX", ""))
    if sys.platform != "win32":
        for command in [named] if named else [["g++"], ["clang++"], ["c++"]]:
            if shutil.which(command[0]):
                return command
    raise CompilerError("there is no C++ compiler")


def works() -> bool:
    """Whether there is a compiler, and it builds a library that loads."""
    try:
        command = tuple(compiler())
    except CompilerError:
        return False
    if command not in _working:
        try:
            _build("")
        except CompilerError:
            _working[command] = False
        else:
            _working[command] = True
    return _working[command]


@functools.cache
def header(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text()


def load(kernels: Sequence[Kernel]) -> None:
    """Make `functions` hold these kernels. Those that are new are compiled together."""
    if all(kernel in functions for kernel in kernels):
        return
    with _lock, named_range("compile"):
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in functions]
        if len(functions) + len(new) > _MAX_KERNELS:
            raise UnfitPlanError(f"this process has compiled {_MAX_KERNELS} kernels")
        headers = dict.fromkeys(text for kernel in new for text in kernel.headers())
        texts = [kernel.text(f"kernel{i}") for i, kernel in enumerate(new)]
        library = _build("\n".join([*headers, *texts]))
        for i, kernel in enumerate(new):
            prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (1 + kernel.pointers()))
            functions[kernel] = prototype((f"kernel{i}", library))


def _flag_sets() -> list[list[str]]:
    common = ["-x", "c++", "-std=c++17", "-O2", "-ffp-contract=fast", "-fno-exceptions", "-w"]
    common += ["-fno-tree-loop-vectorize", "-fno-strict-aliasing", "-fPIC", "-shared", "-pipe"]
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    portable = [flag for flag in common if flag != "-fno-tree-loop-vectorize"]
    if sys.platform != "linux":  # On macOS, a second OpenMP library beside torch's aborts.
        return [[*portable, native], portable]
    return [[*common, native, "-fopenmp"], [*portable, native, "-fopenmp"], portable]


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    """A temporary folder that goes even if this process is killed, which closes the pipe."""
    with tempfile.TemporaryDirectory(prefix="autolayout-") as folder:
        janitor = ["/bin/sh", "-c", 'read _; PATH=/bin:/usr/bin:$PATH rm -rf "$0"', folder]
        with subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True):
            yield folder


def _build(text: str) -> ctypes.CDLL:
    command = compiler()
    failure = ""
    with contextlib.ExitStack() as stack:
        for flags in _flag_sets():
            try:
                folder = stack.enter_context(_scratch_folder())
                library = Path(folder, "kernels.so")
                subprocess.run(
                    [*command, *flags, "-", "-o", str(library)],
                    input=text,
                    text=True,
                    capture_output=True,
                    check=True,
                    timeout=_TIMEOUT_SECONDS,
                )
                return ctypes.CDLL(str(library))
            except subprocess.CalledProcessError as error:
                failure = f"exit status {error.returncode}"
                logger.debug("the C++ compiler said: %s", error.stderr)
            except own(OSError, subprocess.TimeoutExpired) as error:
                failure = type(error).__name__
    raise CompilerError(f"the C++ compiler failed ({failure})")
