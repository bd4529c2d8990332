"""Finds a C++ compiler, and runs it."""

import contextlib
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from autolayout.errors import CompilerError, printable, summary
from autolayout.support.interrupts import own
from autolayout.targets.cpu.kernels import meaning
from autolayout.torch_api.profiling import logger

_TIMEOUT_SECONDS = 120
_COMMON = (
    "-x c++ -std=c++17 -O2 -fno-fast-math -ffp-contract=fast"
    " -fno-exceptions -fno-strict-aliasing -w"
)
_LIBRARY = "-fno-tree-vectorize -ftree-slp-vectorize -fno-stack-protector -fPIC -shared"
# By torch's name for what it uses of the CPU. A kernel then runs wherever that name is the same.
_INSTRUCTIONS = {
    "AVX2": "-mavx2 -mfma -mf16c -mno-avx512f",
    "AVX512": "-mavx2 -mfma -mf16c -mavx512f -mavx512vl -mavx512bw -mavx512dq"
    " -mprefer-vector-width=512",
}


@functools.cache
def flags() -> tuple[str, ...]:
    """The same for every compiler. Kernels use no library, and linking none halves the time."""
    chosen = [_COMMON, _LIBRARY, _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), "")]
    if platform.machine() == "x86_64" and not chosen[-1]:
        chosen.append("-mno-avx")  # Some systems' compilers use it by default.
    if sys.platform == "linux":
        chosen += ["-nostdlib", "-mno-outline-atomics" if platform.machine() == "aarch64" else ""]
    return tuple(" ".join(chosen).split())


def find() -> tuple[str, ...]:
    """The compiler's command: `CXX`, or else the first usual one on the path, or else zig."""
    named = list(meaning.without_steering(shlex.split(os.environ.get("CXX", ""))))
    if sys.platform != "win32":
        for command in [named] if named else [["g++"], ["clang++"], ["c++"]]:
            if shutil.which(command[0]):
                return tuple(command)
        if not named and importlib.util.find_spec("ziglang"):
            return sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-g0"
    missing = f"CXX names {named[0]}" if named else 'the extra "compiler" brings one'
    raise CompilerError(f"there is no C++ compiler ({missing})")


def build(
    command: Sequence[str], texts: dict[Path, str], options: Sequence[str] | None = None
) -> None:
    """Compile each text into its shared library, on as many cores as torch uses.

    Without `options` they are kernels, with our flags.
    Raises `CompilerError`, with the compiler's words. No compiler outlives this call.
    """
    running: dict[Path, subprocess.Popen[bytes]] = {}
    try:
        # The longest start first, so that the cores finish together.
        for library, text in sorted(texts.items(), key=lambda item: -len(item[1])):
            if len(running) >= torch.get_num_threads():
                _wait_for_one(running)
            source = library.with_suffix(".cpp")
            source.write_text(meaning.protected(text if options else meaning.portable(text)))
            arguments = [*command, *(options or flags()), str(source), "-o", str(library)]
            with library.with_suffix(".log").open("wb") as log:
                streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                running[library] = subprocess.Popen(arguments, **streams)
        while running:
            _wait_for_one(running)
    except own(OSError) as error:
        raise CompilerError(f"the C++ compiler failed ({summary(error)})") from None
    finally:
        for process in running.values():
            process.kill()
            process.wait()


def _wait_for_one(running: dict[Path, subprocess.Popen[bytes]]) -> None:
    """`wait` would sleep for up to 50 ms at a time."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (library := next((x for x in running if running[x].poll() is not None), None)) is None:
        if time.monotonic() > deadline:
            raise CompilerError(f"the C++ compiler failed (no end after {_TIMEOUT_SECONDS} s)")
        time.sleep(0.002)
    if status := running.pop(library).returncode:
        output = library.with_suffix(".log").read_text(errors="replace")
        logger.debug("the C++ compiler said: %s", output)
        lines = output.replace(f"{library.parent}/", "").strip().splitlines()
        said = next((line for line in lines if "error" in line), lines[0] if lines else "")
        cause = ": ".join(filter(None, (f"exit status {status}", printable(said[:150]))))
        raise CompilerError(f"the C++ compiler failed ({cause})")


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder that goes even if this process is killed, which closes the pipe."""
    with tempfile.TemporaryDirectory(prefix="autolayout-") as folder:
        janitor = ["/bin/sh", "-c", 'read _; PATH=/bin:/usr/bin:$PATH rm -rf "$0"', folder]
        with subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True) as process:
            try:
                yield Path(folder)
            finally:
                process.kill()  # A child that was forked meanwhile would keep the pipe open.
