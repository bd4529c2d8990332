"""Products of bfloat16 by `vdpbf16ps`, which adds two terms in each lane where FMA adds one."""

import functools

import torch

from autolayout.hardware.devices import registers
from autolayout.layers.convolution import IN_16_BITS

_capabilities = functools.cache(torch.cpu.get_capabilities)


def suit(dtype: torch.dtype) -> bool:
    """Whether a layer whose plain call has this dtype may be computed in pairs."""
    is_able = registers()[1] == 64 and bool(_capabilities().get("avx512_bf16"))
    return is_able and dtype == torch.bfloat16


def size(dtype: torch.dtype, variant: int) -> int:
    """The `size` of the routine. A plan from another CPU may ask for what this one lacks."""
    return 2 * (variant == IN_16_BITS and suit(dtype))
