"""Products of bfloat16 by `vdpbf16ps`, which adds two terms in each lane where FMA adds one."""

import torch

from autolayout.hardware.devices import cpu_has, registers
from autolayout.layers.convolution import IN_16_BITS


def suit(dtype: torch.dtype) -> bool:
    """Whether a layer whose plain call has this dtype may be computed in pairs."""
    return dtype == torch.bfloat16 and registers()[1] == 64 and cpu_has("avx512_bf16")


def size(dtype: torch.dtype, variant: int) -> int:
    """The `size` of the routine. A plan from another CPU may ask for what this one lacks."""
    return 2 * (variant == IN_16_BITS and suit(dtype))
