import pytest

from autolayout.kernels import toolchain

needs_compiler = pytest.mark.skipif(not toolchain.works(), reason="needs a C++ compiler")
