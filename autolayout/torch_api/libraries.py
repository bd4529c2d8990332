"""Torch's private operators for oneDNN and MKL with packed weights, each behind a plain name."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MKL_SPARE_BYTES = 8 << 20


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()


def has_mkl() -> bool:
    return torch.backends.mkl.is_available() and has_onednn()


def pack_for_convolution(
    weight: Tensor,
    shape: Sequence[int],
    padding: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    pack = torch.ops.mkldnn._reorder_convolution_weight
    return pack(weight.contiguous(), padding, stride, dilation, groups, list(shape))


def convolution(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    padding: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """The result has its channels last."""
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return convolve(x, packed, bias, padding, stride, dilation, groups, "none", [], "")


def pack_for_linear(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def linear(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def pack_for_mkl(weight: Tensor, rows: int) -> Tensor:
    return torch.ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), rows)


def mkl_packed_bytes(nbytes: int) -> int:
    """About what MKL allocates for the packed form of a weight."""
    return 2 * nbytes + _MKL_SPARE_BYTES


def mkl_linear(x: Tensor, packed: Tensor, bias: Tensor | None, columns: int) -> Tensor:
    """For the rows that it was packed for, it reads no more of the weight than its shape."""
    weight = x.as_strided((columns, x.size(1)), (0, 0))
    return torch.ops.mkl._mkl_linear.default(x, packed, weight, bias, len(x))


def bytes_held(tensor: Tensor) -> int:
    """The size of a tensor, which may be packed."""
    return torch.ops.mkldnn._nbytes(tensor) if tensor.is_mkldnn else tensor.nbytes
