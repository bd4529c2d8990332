"""The native code beneath torch: oneDNN and MKL with packed weights, SLEEF, the thread pool."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.backends import mkldnn

from autolayout.torch_api.features import HALF_PRODUCTS, MKL, ONEDNN
from autolayout.torch_api.lookup import find

Settings = tuple[list[int], list[int], list[int], int]  # Padding, stride, dilation and groups.

_MKL_SPARE_BYTES = 8 << 20


def has_onednn() -> bool:
    return mkldnn.is_available() and bool(mkldnn.enabled) and not ONEDNN.obstacle()


def has_mkl() -> bool:
    return torch.backends.mkl.is_available() and has_onednn() and not MKL.obstacle()


def pack_for_convolution(weight: Tensor, shape: Sequence[int], settings: Settings) -> Tensor:
    """For an input of this shape."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight.contiguous(), *settings, list(shape))


def convolution(settings: Settings, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """The result has its channels last."""
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return convolve(x, packed, bias, *settings, "none", [], "")


def pack_for_linear(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def linear(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def pack_for_mkl(rows: int, weight: Tensor) -> Tensor:
    return torch.ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), rows)


def mkl_packed_bytes(nbytes: int) -> int:
    """About what MKL allocates for the packed form of a weight."""
    return 2 * nbytes + _MKL_SPARE_BYTES


def mkl_linear(columns: int, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """For the rows that it was packed for, it reads no more of the weight than its shape."""
    weight = x.as_strided((columns, x.size(1)), (0, 0))
    return torch.ops.mkl._mkl_linear.default(x, packed, weight, bias, len(x))


def bytes_held(tensor: Tensor) -> int:
    """The size of a tensor, which may be packed."""
    return torch.ops.mkldnn._nbytes(tensor) if tensor.is_mkldnn else tensor.nbytes


def cpu_multiplies_in(dtype: torch.dtype) -> bool:
    """Whether oneDNN has matrix products in this half-precision dtype on this CPU."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    can_ask = mkldnn.is_available() and not HALF_PRODUCTS.obstacle()
    return can_ask and bool(getattr(torch.ops.mkldnn, name)())


@functools.cache
def thread_pool() -> int:
    """The address of `torch_parallel_for`, from torch's stable C interface. Else 0."""
    return ctypes.cast(find("libtorch.torch_parallel_for"), ctypes.c_void_p).value or 0


@functools.cache
def vector_function(name: str, dtype: torch.dtype, width: int) -> int:
    """The address of SLEEF's function for one register, as torch has it for Inductor. Else 0."""
    error = {"fmod": "", "hypot": "_u05", "erfc": "_u15"}.get(name, "_u10")
    symbol = f"Sleef_{name}{'f' if dtype == torch.float32 else 'd'}{width}{error}"
    return ctypes.cast(find(f"libtorch.{symbol}"), ctypes.c_void_p).value or 0
