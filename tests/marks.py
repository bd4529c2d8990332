import pytest
import torch

from autolayout.targets.cpu.fused import lowering
from autolayout.targets.cpu.kernels import toolchain

needs_compiler = pytest.mark.skipif(not toolchain.works(), reason="needs a C++ compiler")
has_nests = toolchain.works() and lowering.is_available()
needs_nests = pytest.mark.skipif(not has_nests, reason="needs a C++ compiler, and torch's SLEEF")

has_torchscript = hasattr(torch.jit, "script")  # Torch 2.16 has none.
needs_torchscript = pytest.mark.skipif(not has_torchscript, reason="needs TorchScript")
