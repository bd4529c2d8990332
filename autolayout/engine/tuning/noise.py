"""Trial inputs that have the strides of the real ones."""

import torch
from torch import Tensor

from autolayout.support.strides import span


def noise_like(tensor: Tensor, seed: int, device: torch.device | None = None) -> Tensor:
    """Seeded noise with the shape, strides, dtype and device of `tensor`, or on `device`.

    The global generators are untouched. Integers are 0 to 2, so that sums stay in range.
    """
    generator = torch.Generator().manual_seed(seed)
    length = span(tensor)
    # A prime period keeps rows distinct, and repeating it is far faster than drawing every value.
    period = min(length, 65_521)
    if tensor.is_floating_point() or tensor.is_complex():
        drawn = torch.complex64 if tensor.is_complex() else torch.float32
        values = torch.randn(period, dtype=drawn, generator=generator, device="cpu")
    else:
        values = torch.randint(3, (period,), generator=generator, device="cpu")
    values = values.to(tensor.dtype).to(device or tensor.device)
    flat = values.repeat(-(-length // period)) if length > period else values
    return flat.as_strided(tensor.shape, tensor.stride())
