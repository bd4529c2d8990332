"""Has Triton compile our functions. Triton keeps what it builds in a cache of its own."""

import functools
import hashlib
import importlib
import importlib.util
import linecache
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from autolayout.engine.statistics import ledger
from autolayout.errors import CompilerError, summary, warn_once
from autolayout.support.interrupts import own
from autolayout.targets.cuda.source import Function
from autolayout.torch_api.profiling import named_range


class Kernel(NamedTuple):
    """The functions of one launch: its own, and those that add up the parts of a split sum."""

    functions: tuple[Function, ...]

    @property
    def name(self) -> str:
        return f"triton {_name_of(self.functions[0])}"


loaded: set[Kernel] = set()
failures: dict[Kernel, str] = {}  # These are not tried again.


def obstacle() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


def _name_of(function: Function) -> str:
    return function.text.removeprefix("def ").partition("(")[0]


@functools.cache
def jitted(function: Function) -> Callable[..., Any]:
    """It takes the arguments, `grid` and `warmup`. No integer's value makes it compile again."""
    modules = {"triton": "", "tl": ".language", "libdevice": ".language.extra.libdevice"}
    names: Any = {name: importlib.import_module(f"triton{x}") for name, x in modules.items()}
    # Triton reads a function's source with `inspect`, which looks here before it opens a file.
    file = f"<autolayout {hashlib.sha256(function.text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(function.text), None, function.text.splitlines(True), file
    names["__name__"] = __name__
    exec(compile(function.text, file, "exec", dont_inherit=True), names)
    places = list(range(len(function.pointers) + function.integers))
    made = names["triton"].jit(
        names[_name_of(function)],
        do_not_specialize=places[len(function.pointers) :],
        do_not_specialize_on_alignment=[] if function.aligns else places,
    )
    # Each operator rounds by itself and keeps subnormal numbers, as torch's do.
    options = {"num_warps": function.warps, "enable_fp_fusion": False}
    # Without a limit, ptxas would rather spill a few registers than use more.
    options |= {} if torch.version.hip else {"enable_reflect_ftz": False, "maxnreg": 255}
    return functools.partial(made.run, **options)


def build(function: Function) -> Any:
    """Compile for the current device, and return what Triton has made."""
    dtypes = [torch.uint8 if x == torch.bool else x for x in function.pointers]
    run, mock = jitted(function), importlib.import_module("triton").MockTensor
    return run(*map(mock, dtypes), *[0] * function.integers, grid=(1,), warmup=True)


def load(kernels: Collection[Kernel]) -> None:
    """Raises `CompilerError`."""
    for kernel in kernels:
        if kernel not in loaded and kernel not in failures:
            _load(kernel)
        if kernel in failures:
            raise CompilerError(failures[kernel])


def _load(kernel: Kernel) -> None:
    if reason := obstacle():
        raise CompilerError(reason)
    start = time.perf_counter()
    try:
        with named_range("compile"):
            for function in kernel.functions:
                build(function)
        loaded.add(kernel)
    except own(Exception) as error:
        failures[kernel] = f"Triton failed with {summary(error)}"
    finally:
        ledger.compiling_seconds += time.perf_counter() - start


def drop(kernel: Kernel, reason: str) -> None:
    failures[kernel] = reason
    warn_once(kernel, f"the kernel {kernel.name!r} is dropped, and torch's calls run: {reason}")
