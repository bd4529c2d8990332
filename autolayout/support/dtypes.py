"""The dtypes that are stored in less precision than they are summed in."""

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
LAYER_DTYPES = (torch.float32, *HALF_DTYPES)  # Those that the kernels of layers read.


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` accumulate."""
    return torch.float32 if dtype in HALF_DTYPES else dtype
