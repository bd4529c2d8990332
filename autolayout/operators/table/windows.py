"""`unfold`, which cuts an image into windows, as one copy of a strided view."""

import math
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from autolayout.operators.recipe import Recipe
from autolayout.operators.rules.layouts import copier, copy_kernels
from autolayout.operators.rules.relayout import require_proposed, with_and_without_kernels
from autolayout.operators.site import Made, Operator, Site, Strategy, stand_in
from autolayout.support.strides import dense_strides

_SETTINGS = "kernel_size", "dilation", "padding", "stride"


def _counts(site: Site) -> list[int] | None:
    """Of the windows along each axis. None for a call that torch refuses."""
    x, settings = site["self"], [site[name] for name in _SETTINGS]
    if x.dim() not in (3, 4) or not x.numel() or any(len(pair) != 2 for pair in settings):
        return None
    counts = []
    for size, taps, dilation, padding, stride in zip(x.shape[-2:], *settings, strict=True):
        room = size + 2 * padding - dilation * (taps - 1) - 1
        if min(taps, dilation, stride) < 1 or min(padding, room) < 0:
            return None
        counts.append(room // stride + 1)
    return counts


def _propose(site: Site) -> Iterator[Recipe]:
    if site.target.is_host and _counts(site):
        yield from with_and_without_kernels(site, site["self"].dtype)


def _bind(site: Site, recipe: Recipe) -> Made:
    require_proposed(recipe, _propose(site))
    x, counts, (top, left) = site["self"], _counts(site) or [], site["padding"]
    padded = (*x.shape[:-2], x.size(-2) + 2 * top, x.size(-1) + 2 * left)
    is_padded = bool(top or left)
    *outer, down, right = dense_strides(padded, range(x.dim())) if is_padded else x.stride()
    steps = [n * step for name in _SETTINGS[1::2] for n, step in zip(site[name], (down, right))]  # noqa: B905
    shape, strides = (*x.shape[:-2], *site["kernel_size"], *counts), (*outer, *steps)
    like = stand_in(shape, strides, x.dtype)
    copy = copier(site, like, tuple(range(len(shape))), recipe.compiled)

    def run(x: Tensor) -> Tensor:
        x = F.pad(x, (left, left, top, top)).contiguous() if is_padded else x
        return copy(x.as_strided(shape, strides)).view(*shape[:-5], -1, math.prod(counts))

    need = 2 * math.prod(padded) * x.itemsize * is_padded
    return Made(run, need, kernels=copy_kernels(site, recipe.compiled))


def _is_long(x: Tensor, kernel_size: list[int], *_: object) -> bool:
    return x.numel() >= 1 << 12 and x.numel() * math.prod(kernel_size) >= 1 << 17


OPERATORS = [Operator("im2col", _is_long, (Strategy("blocked", _propose, _bind),))]
