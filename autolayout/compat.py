"""A replacement for `from opt_einsum_torch import einsum`."""

from typing import Any

import torch
from torch import Tensor

from autolayout.contraction import api
from autolayout.errors import warn_once

__all__ = ["einsum"]


def einsum(
    formula: str,
    *tensors: Any,
    cuda_device: torch.device | str | int = "cuda:0",
    cuda_mem_limit: float | str = 0.9,
    async_computation: bool = True,
) -> Tensor:
    """Contract CPU tensors or NumPy arrays on a GPU, in chunks that fit, into a CPU tensor.

    Args:
        cuda_device: Where to compute. Without CUDA, it warns once and chunks on the CPU.
        cuda_mem_limit: Up to 1, a share of that device's free memory; else as `memory_limit`.
        async_computation: Accepted for compatibility. Transfers always overlap with computing,
            and the result is complete when the call returns.

    >>> import torch
    >>> from autolayout.compat import einsum
    >>> einsum("i,i->", torch.ones(4), torch.ones(4), cuda_device="cpu")
    tensor(4.)
    """
    device = torch.device(f"cuda:{cuda_device}" if isinstance(cuda_device, int) else cuda_device)
    if device.type == "cuda" and not torch.cuda.is_available():
        warn_once("no CUDA", "CUDA is not available, so compat.einsum computes on the CPU")
        device = torch.device("cpu")
    limit = cuda_mem_limit
    if not isinstance(limit, str) and limit <= 1:
        if limit <= 0:
            raise ValueError(f"cuda_mem_limit must be above 0, not {limit}")
        limit = f"{limit * 100:.12f}%"
    return api.einsum(formula, *tensors, device=device, memory_limit=limit).cpu()
