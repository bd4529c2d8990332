"""The target of CUDA devices. It runs torch's own operators, and streams blocks to them."""

import importlib.util

from autolayout.targets.cuda.transfers import CudaTransfer
from autolayout.targets.target import Target


class Cuda(Target):
    transfer = CudaTransfer

    def inductor_obstacle(self) -> str | None:
        return None if importlib.util.find_spec("triton") else "Triton is not installed"
