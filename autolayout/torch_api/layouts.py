"""The calls for which torch's CPU kernels of two layouts differ by more than rounding.

Noise does not show it. With the channels last, some add up a long row one term at a time, which
drifts on data of one sign, and some pick other pixels or indices. A function runs on copies only
if these operators still see the layouts that they see in the plain call.
"""

from typing import Any

import torch
from torch import Tensor

LONGEST_SUM = 1024  # For each channel, of a batch norm's statistics or of a bias's gradient.
LONGEST_CONVOLUTION = 8192


def depends_on_layout(name: str, args: tuple[Any, ...], result: Tensor) -> bool:
    """For one of ATen's operators, and the first of its results."""
    x = args[0] if args else None
    if not isinstance(x, Tensor) or x.is_nested or result.is_nested:
        return False
    if not (x.is_cpu and x.dim() > 1 and result.numel()):
        return False
    if "group_norm" in name or "max_pool3d" in name:
        return True
    if "upsample" in name:
        sizes = zip(x.shape[2:], result.shape[2:], strict=True)
        is_exact = all(new % old == 0 and (new // old).bit_count() == 1 for old, new in sizes)
        return not x.is_floating_point() or ("nearest" in name and not is_exact)
    is_long = result.dim() > 1 and result.numel() > LONGEST_SUM * result.size(1)
    if name in ("batch_norm", "native_batch_norm"):
        return args[5] and is_long
    if not name.startswith(("convolution", "conv1d", "conv2d", "conv3d", "conv_transpose")):
        return False
    bias = args[2] if len(args) > 2 else None
    is_trained = isinstance(bias, Tensor) and bias.requires_grad and torch.is_grad_enabled()
    return (is_trained and is_long) or args[1].shape[1:].numel() > LONGEST_CONVOLUTION
