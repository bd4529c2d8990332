"""The operators that are known never to raise because of the values in their tensors.

Compiled code may drop such checks, as it does each call whose result nobody reads. A list of the
operators that check could never be complete.
"""

import functools
from typing import Any

import torch
from torch import Tensor

# In inference mode, composite operators such as `linear` arrive whole, so they are listed too.
_SAFE = frozenset(
    name
    for family in (
        # Making and moving
        "empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros",
        "ones ones_like new_ones full full_like new_full scalar_tensor arange eye lift_fresh_copy",
        "copy _to_copy to type_as clone contiguous zero fill _unsafe_view flatten unflatten",
        "cat concat stack hstack vstack unsafe_split unsafe_chunk repeat tile flip roll rot90",
        "expand_as view_as reshape_as broadcast_tensors meshgrid tril triu diag diag_embed",
        "slice_scatter select_scatter diagonal_scatter im2col col2im channel_shuffle",
        "pixel_shuffle pixel_unshuffle pad constant_pad_nd unsqueeze squeeze transpose t",
        # Products
        "mm bmm addmm baddbmm addbmm mv addmv dot outer matmul linear bilinear einsum tensordot",
        "convolution _convolution conv1d conv2d conv3d linalg_cross cross",
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        # Activations without the tag `pointwise`
        "hardswish glu prelu _prelu_kernel log_sigmoid log_sigmoid_forward where masked_fill",
        "special_expit special_erf __and__ __or__ __xor__ isclose",
        "softmax _softmax _safe_softmax log_softmax _log_softmax _masked_softmax",
        # Norms
        "batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm instance_norm",
        "_native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_no_update",
        "_batch_norm_with_update layer_norm native_layer_norm group_norm native_group_norm",
        "rms_norm _fused_rms_norm _weight_norm _weight_norm_interface",
        # Sampling and transforms
        "grid_sampler grid_sampler_2d grid_sampler_3d affine_grid_generator linspace complex polar",
        # Attention
        "scaled_dot_product_attention _native_multi_head_attention _transformer_encoder_layer_fwd",
        # Reductions, scans and sorts
        "sum nansum mean nanmean prod amax amin aminmax max min argmax argmin all any logsumexp",
        "var std var_mean std_mean norm linalg_vector_norm count_nonzero median trace diff",
        "cumsum cumprod cummax cummin logcumsumexp sort argsort topk kthvalue",
        "cosine_similarity pairwise_distance cdist _cdist_forward _euclidean_dist",
        "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits",
        # Random numbers whose parameters are Python values
        "rand rand_like randn randn_like uniform dropout native_dropout feature_dropout",
    )
    for name in family.split()
)
_SAFE_FAMILIES = (
    "avg_pool",
    "max_pool",
    "adaptive_avg_pool",
    "_adaptive_avg_pool",
    "adaptive_max_pool",
    "fft_",
    "_fft_",
    "upsample_",
    "_upsample_",
    "reflection_pad",
    "replication_pad",
    "_scaled_dot_product_",
)
# With a tensor of probabilities or deviations, these check it.
_SAFE_WITH_ONE_TENSOR = frozenset({"bernoulli", "normal"})
_SAFE_WITH_PYTHON_SIZES = frozenset({"repeat_interleave", "narrow", "tensor_split"})
# On integers, these raise for a zero on the right, or are undefined.
_DIVIDES = frozenset({"div", "divide", "floor_divide", "remainder", "fmod"})
_POINTWISE_THAT_CHECK = frozenset({"equal", "mvlgamma"})


def is_safe(operator: Any, name: str, args: tuple[Any, ...], outputs: list[Tensor]) -> bool:
    """Whether this use of one of ATen's operators raises only for shapes, dtypes and options."""
    if not outputs:
        return False  # It hands a value to Python, or is an assertion.
    stem = name if name.endswith("__") else name.removesuffix("_")
    if stem == "where" and len(args) == 1:
        return False  # This is `nonzero`.
    if stem in _DIVIDES:
        return outputs[0].is_floating_point() or (type(args[1]) is int and args[1] != 0)
    if stem in _SAFE_WITH_ONE_TENSOR:
        return name != stem and not any(isinstance(value, Tensor) for value in args[1:])
    if stem in ("masked_fill", "fill") and isinstance(args[-1], Tensor):
        return args[-1].dtype == outputs[0].dtype  # Another dtype is checked for overflow.
    if stem in _SAFE_WITH_PYTHON_SIZES:
        return len(args) > 1 and not any(isinstance(value, Tensor) for value in args[1:])
    if operator.is_view or stem in _SAFE or stem.startswith(_SAFE_FAMILIES):
        return True
    return stem not in _POINTWISE_THAT_CHECK and is_pointwise(stem)


@functools.cache
def is_pointwise(name: str) -> bool:
    """Torch does not tag every overload, nor every in-place form."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
