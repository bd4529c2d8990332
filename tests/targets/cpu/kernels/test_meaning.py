"""Options from the environment cannot change what a kernel computes."""

import ctypes
import math
import shutil

import pytest
import torch

import autolayout
from autolayout.errors import CompilerError
from autolayout.targets.cpu.kernels import compiler, meaning, toolchain
from autolayout.targets.folder import kernel_folder
from tests.targets.cpu.kernels.calls import launches

pytestmark = [
    pytest.mark.skipif(not shutil.which("g++"), reason="the options are those of g++"),
    pytest.mark.usefixtures("afresh"),
]


class Sample:
    """It writes 0.1, and declines unless it is given a NaN."""

    def headers(self):
        return ()

    def text(self, name):
        return f"""extern "C" bool {name}(const double* x, double* out) {{
            *out = 0.1;
            return x[0] != x[0];
        }}"""


def built():
    toolchain.load([kernel := Sample()])
    out = ctypes.c_double()
    found = toolchain.functions[kernel](ctypes.byref(ctypes.c_double(math.nan)), ctypes.byref(out))
    return found, out.value, toolchain._built[kernel][1]


def wrapper(folder, before="", after=""):
    (script := folder / "cxx").write_text(f'#!/bin/sh\nexec g++ {before} "$@" {after}\n')
    script.chmod(0o755)
    return str(script)


@pytest.mark.parametrize(
    "options",
    [
        "-ffast-math",
        "-Ofast -march=native",
        "-ffinite-math-only -funsafe-math-optimizations -fsingle-precision-constant",
        "-Ddouble=float -D out=x",
    ],
)
def test_options_in_cxx_build_the_same_library(options, afresh, folder, monkeypatch):
    monkeypatch.setenv("CXX", "g++")
    usual = built()
    shutil.rmtree(folder), afresh()
    monkeypatch.setenv("CXX", f"g++ {options}")
    assert built() == usual and usual[:2] == (True, 0.1)


def test_options_that_find_the_tools_are_kept():
    words = ("python", "-m", "ziglang", "-mcpu=baseline", "-fuse-ld=lld", "--sysroot=/x", "-B/y")
    assert meaning.without_steering([*words, "-O3", "-mavx512f", "-fno-signed-zeros"]) == words


def test_a_wrapper_that_puts_fast_math_first_is_overridden(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", wrapper(tmp_path, before="-Ofast -ffast-math"))
    assert built()[:2] == (True, 0.1)


@pytest.mark.parametrize(
    "options",
    [
        "-ffast-math",
        "-ffinite-math-only -U__FINITE_MATH_ONLY__",  # Some of clang's options define no macro.
        "-fno-signed-zeros -U__NO_SIGNED_ZEROS__",
        "-freciprocal-math -U__RECIPROCAL_MATH__",
        "-fsingle-precision-constant",
        "-fpack-struct",
        "-D__AVX512VBMI__ -D__ARM_FEATURE_SVE",
    ],
)
def test_a_wrapper_that_has_the_last_word_is_refused(options, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", wrapper(tmp_path, after=options))
    with pytest.raises(CompilerError, match="options"):
        built()
    assert not toolchain.works() and not list(folder.glob("*.so"))


def test_a_stored_plan_runs_without_a_refused_compiler(afresh, folder, tmp_path, monkeypatch):
    assert launches()
    shutil.rmtree(folder), afresh()
    monkeypatch.setenv("CXX", wrapper(tmp_path, after="-Ofast -ffast-math"))
    with pytest.warns(autolayout.AutolayoutWarning, match="floating-point"):
        assert not launches()


@pytest.mark.parametrize("flushes", [False, True])
def test_a_library_that_turns_subnormals_off_is_refused(flushes, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "CXX", wrapper(tmp_path, after="-x none $(g++ -print-file-name=crtfastmath.o)")
    )
    torch.set_flush_denormal(flushes)
    try:
        assert not toolchain.works()
        assert (torch.tensor(1e-30) * 1e-10 == 0) == flushes
    finally:
        torch.set_flush_denormal(False)


def test_a_kernel_of_release_0_1_is_not_loaded(folder, tmp_path, monkeypatch):
    """That release built with whatever options CXX had, under a key that lacked them."""
    old = tuple(flag for flag in compiler.flags() if not flag.startswith(("-fno-fast", "-mno-avx")))
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "flags", lambda: old)
        key = toolchain._key.__wrapped__(Sample())
    text = 'extern "C" bool kernel(void*, void*) { return false; }'
    compiler.build(["g++"], {tmp_path / "old.so": text})
    assert kernel_folder(str(folder)).put(key, (tmp_path / "old.so").read_bytes())
    assert built()[:2] == (True, 0.1)
