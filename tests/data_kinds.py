"""Data that is unlike noise, and a comparison that judges each element by its own terms.

A plan is tuned on one input and then serves all others. So a differential test binds on noise,
calls with each kind of data in `KINDS`, and hands both results to `assert_same_elements`:

    for kind in KINDS:
        x = like(noise, kind)
        assert_same_elements(fast(x, w), plain(x, w), terms=sum_of_terms(plain, x, w), label=kind)
"""

import math
import zlib

import torch


def _noise(shape, generator):
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def _chosen(shape, generator, count):
    """Return a mask with at most `count` elements set, and at least one unless it is empty."""
    mask = torch.zeros(math.prod(shape), dtype=torch.bool)
    if len(mask):
        mask[torch.randint(len(mask), (count,), generator=generator)] = True
    return mask.view(shape)


def _box(shape, generator):
    """Return a mask of one box: a third of each of the last two axes, and all of the others."""
    mask = torch.zeros(shape, dtype=torch.bool)
    index = []
    for size in shape[-2:]:
        length = max(1, size // 3)
        start = int(torch.randint(max(1, size - length + 1), (), generator=generator))
        index.append(slice(start, start + length))
    mask[(..., *index)] = True
    return mask


def _scaled_along(axis):
    def make(shape, generator, limits):
        values = _noise(shape, generator)
        if not shape:
            return values
        sizes = [size if i == axis % len(shape) else 1 for i, size in enumerate(shape)]
        powers = torch.rand(sizes, generator=generator, dtype=torch.float64) * 2 - 1
        return values * limits.huge ** (powers / 2)

    return make


def _with(*specials):
    def make(shape, generator, limits):
        values = _noise(shape, generator)
        for special in specials:
            values[_chosen(shape, generator, 2)] = special
        return values

    return make


class _Limits:
    """Extreme values that suit a dtype: a product of two of them is still a normal number."""

    def __init__(self, dtype):
        narrow = dtype == torch.float16
        self.huge = 30.0 if narrow else 1e15
        self.tiny = 3e-2 if narrow else 1e-15
        self.fill = 1e3 if narrow else 1e20
        self.offset = 10.0 if narrow else 1e4


_MAKERS = {
    "noise": lambda s, g, _: _noise(s, g),
    "zeros": lambda s, g, _: torch.zeros(s, dtype=torch.float64),
    "patch": lambda s, g, _: torch.where(_box(s, g), _noise(s, g), 0.0),
    "hole": lambda s, g, _: torch.where(_box(s, g), 0.0, _noise(s, g)),
    "sparse": lambda s, g, _: torch.where(_noise(s, g) > 2, _noise(s, g), 0.0),
    "rectified": lambda s, g, _: _noise(s, g).relu(),
    "constant": lambda s, g, _: torch.full(s, 0.1, dtype=torch.float64),
    "ties": lambda s, g, _: _noise(s, g).round(),
    "positive": lambda s, g, _: _noise(s, g).abs() + 0.5,
    "negative": lambda s, g, _: -4 * _noise(s, g).abs() - 0.5,
    "offset": lambda s, g, m: _noise(s, g) + m.offset,
    "outliers": lambda s, g, m: _noise(s, g) * torch.where(_chosen(s, g, 3), m.offset, 1.0),
    "fill_value": lambda s, g, m: torch.where(_box(s, g), m.fill, _noise(s, g)),
    "scaled_rows": _scaled_along(0),
    "scaled_channels": _scaled_along(1),
    "scaled_columns": _scaled_along(-1),
    "tiny": lambda s, g, m: _noise(s, g) * m.tiny,
    "huge": lambda s, g, m: _noise(s, g) * m.huge,
    "signed_zeros": lambda s, g, _: _noise(s, g) * 0.0,
    "nan": _with(math.nan),
    "infinite": _with(math.inf, -math.inf),
    "masked": lambda s, g, _: torch.where(_box(s, g), -math.inf, _noise(s, g)),
}

KINDS = tuple(_MAKERS)
NON_FINITE_KINDS = ("nan", "infinite", "masked")
FINITE_KINDS = tuple(kind for kind in KINDS if kind not in NON_FINITE_KINDS)


def like(tensor, kind, seed=0):
    """Return data of one of `KINDS` with the shape, strides, dtype and device of a tensor.

    The same arguments give the same values. A tensor of integers or booleans is returned as it is,
    since it may hold indices. The result does not require gradients.
    """
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    generator = torch.Generator().manual_seed(zlib.crc32(f"{kind} {seed}".encode()))
    # An expanded axis holds one value.
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    shape = tuple(size if step else min(size, 1) for size, step in axes)
    limits = _Limits(tensor.dtype)
    values = _MAKERS[kind](shape, generator, limits)
    if tensor.is_complex():
        values = torch.complex(values, _MAKERS[kind](shape, generator, limits))
    result = torch.empty_strided(shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return result.copy_(values).as_strided(tensor.shape, tensor.stride())


def in_float64(function, *args, **kwargs):
    """Return the result of a call whose floating-point tensors are widened to 64 bits."""
    return _call_with(_widened, function, args, kwargs)


def sum_of_terms(function, *args, **kwargs):
    """Return each result's sum of the absolute values of its terms, in float64.

    That holds for a function that only multiplies and adds, such as an einsum or a convolution.
    Values that are not finite count as zero.
    """
    return _call_with(lambda t: _widened(t).abs().nan_to_num(0, 0), function, args, kwargs)


def _widened(tensor):
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _call_with(convert, function, args, kwargs):
    def converted(value):
        if type(value) in (list, tuple):
            return type(value)(map(converted, value))
        if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
            return convert(value)
        return value

    return function(*converted(args), **{k: converted(v) for k, v in kwargs.items()})


def assert_same_elements(
    got, plain, *, terms=None, exact=None, roundings=16, signed_zeros=False, label=""
):
    """Assert that each element of `got` is the plain call's, to the rounding of its own terms.

    NaN and each infinity must be exactly where `plain` has them. Any other element may be off by
    `roundings` times the dtype's epsilon times its `terms`, so one without terms must be exactly
    zero. `terms` comes from `sum_of_terms`, and is the size of the element itself if left out.
    With `exact`, the result in float64, an element is compared with that, and may also be four
    times as far from it as the plain call's is. `signed_zeros` tells 0.0 from -0.0.
    Tuples and lists are compared item by item, and integers must be equal.
    """
    if isinstance(plain, (tuple, list)):
        assert len(got) == len(plain), f"{label}: {len(got)} results for {len(plain)}"
        for i, (ours, theirs) in enumerate(zip(got, plain, strict=True)):
            assert_same_elements(
                ours,
                theirs,
                terms=None if terms is None else terms[i],
                exact=None if exact is None else exact[i],
                roundings=roundings,
                signed_zeros=signed_zeros,
                label=f"{label}[{i}]",
            )
        return
    if not isinstance(plain, torch.Tensor):
        assert got == plain, f"{label}: {got} for {plain}"
        return
    assert (got.shape, got.dtype) == (plain.shape, plain.dtype), f"{label}: shape or dtype"
    got, plain = got.detach(), plain.detach()

    def refuse(wrong, what):
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{label}: {int(wrong.sum())} of {wrong.numel()} elements {what}; "
                f"at {first}, {got[first].item()!r} for {plain[first].item()!r}"
            )

    if not (plain.is_floating_point() or plain.is_complex()):
        refuse(got != plain, "differ")
        return
    refuse(got.isnan() != plain.isnan(), "differ in being NaN")
    refuse((got.isinf() | plain.isinf()) & ~plain.isnan() & (got != plain), "differ in infinity")
    if signed_zeros and not plain.is_complex():
        both = (got == 0) & (plain == 0)
        refuse(both & (got.signbit() != plain.signbit()), "differ in the sign of zero")
    limits = torch.finfo(plain.dtype)
    right = _widened(plain if exact is None else exact)
    size = right.abs() if terms is None else _widened(terms).abs()
    # Below the smallest normal number, a rounding no longer shrinks with the value.
    bound = roundings * limits.eps * torch.where(size > 0, size.clamp(min=limits.tiny), 0.0)
    bound = torch.maximum(bound, 4 * (_widened(plain) - right).abs())
    error = (_widened(got) - right).abs()
    refuse(plain.isfinite() & (error > bound), "are off by more than the rounding of their terms")
