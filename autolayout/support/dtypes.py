"""The dtypes that kernels take."""

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
LAYER_DTYPES = (torch.float32, *HALF_DTYPES)  # Those that the kernels of layers read.
# Those that a fused nest computes.
FUSED_DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128, torch.bool


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` accumulate."""
    return torch.float32 if dtype in HALF_DTYPES else dtype
