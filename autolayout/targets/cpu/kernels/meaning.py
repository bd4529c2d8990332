"""Keeps a compiler's options from changing what a kernel means.

A kernel's key names no compiler, so whatever builds it must build the same program. Options in
`CXX` that steer code generation are dropped, and macros are undefined. A compiler that gets such
options in another way is refused: by a check in each source, and by a trial.
"""

import ctypes
import math
import re
from collections.abc import Callable, Sequence
from importlib import resources

import torch

# Those of the forms -O, -f and -m, except for the ones that choose a linker or a platform.
_STEERING = re.compile(r"-(O.*|f(?!use-ld=).+|m(?!64$|llvm$|cpu=baseline$|.*version-min=).+)")
_NO_MACROS = ("and", "or", "not", "xor", "compl", "bitand", "bitor", "defined")
# By torch's name for what it uses of the CPU: extensions that such a CPU may lack.
_NEWER = "AVX512VBMI AVX512VNNI AVX512BF16 AVX512FP16 AVX512IFMA AVXVNNI GFNI APX_F SSE4A XOP"
_BEYOND = {"AVX512": _NEWER, "AVX2": f"AVX512F {_NEWER}", "DEFAULT": f"AVX {_NEWER}"}


def without_steering(command: Sequence[str]) -> tuple[str, ...]:
    """`ccache g++ -Ofast -march=native --sysroot=/x` as `ccache g++ --sysroot=/x`."""
    return tuple([word for word in command if not _STEERING.fullmatch(word)])


def protected(text: str) -> str:
    """A source that no option of the form -D changes, and that a compiler may not relax."""
    text = f"{_text('dialect.h')}\n{text}"
    code = re.sub(r"//.*", "", text)
    words = sorted(set(re.findall(r"\b(?!__|_[A-Z])[A-Za-z_]\w*", code)).difference(_NO_MACROS))
    return "".join(f"#undef {word}\n" for word in words) + text


def portable(text: str) -> str:
    """A source that is built only for the instructions that its key names."""
    beyond = _BEYOND.get(torch.backends.cpu.get_cpu_capability(), "").split()
    macros = [*(f"__{name}__" for name in beyond), "__ARM_FEATURE_SVE"]
    condition = " || ".join(f"defined({macro})" for macro in macros)
    return f'#if {condition}\n#error "its options ask for further instructions"\n#endif\n{text}'


def trial() -> str:
    return _text("trial.h")


def passes_trial(load: Callable[[], ctypes.CDLL]) -> bool:
    """Load the library that was built from `trial`, and run it.

    Linking with -ffast-math adds code that turns subnormal numbers off for the thread that loads
    the library. So the trial runs with them on, and the thread then gets its own setting back.
    """
    least = math.ulp(0.0)
    flushes = least + least == 0
    torch.set_flush_denormal(False)
    try:
        given = (ctypes.c_float * 7)(0.1, 1e30, -0.0, math.nan, math.inf, 5, 2.0**-149)
        function = load().is_faithful
        function.restype = ctypes.c_bool
        return function(given)
    finally:
        torch.set_flush_denormal(flushes)


def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()
