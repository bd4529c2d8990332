"""Whether a candidate's tensor is the plain call's, to rounding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# Elements compared at a time: few, so that checking needs little memory, but enough to fill a GPU.
_HOST_BLOCK = 1 << 16
_ACCELERATOR_BLOCK = 1 << 23
_MAX_ROUNDING = 0.05  # However ill-conditioned a function is, a candidate must come this close.
_TINY = 1e-30
_SLACK = 8.0
_NOISE_SLACK = 4.0


def tolerance(dtype: torch.dtype, terms: int) -> float:
    """The relative error that rounding explains in a sum of `terms` numbers.

    Half-precision sums accumulate in float32, so only that part grows with their length.
    """
    epsilon = torch.finfo(dtype).eps
    accumulator = min(epsilon, torch.finfo(torch.float32).eps)
    return _SLACK * (epsilon / 2 + accumulator * math.sqrt(terms))


def mismatch(actual: Tensor, expected: Tensor, terms: int, scale: float = 0.0) -> str | None:
    """How `actual` differs from `expected`, or None.

    An error is measured against the element plus the typical element, since sums cancel.
    `scale` is a floor for the typical element, for results too small to show it.
    """
    for what in ("shape", "dtype", "device"):
        if getattr(actual, what) != getattr(expected, what):
            return f"its {what} is {getattr(actual, what)}, not {getattr(expected, what)}"
    if not (expected.is_floating_point() or expected.is_complex()):
        return None if torch.equal(actual, expected) else "its values differ"
    allowed, found = tolerance(expected.dtype, terms), []
    for got, want in _blocks(actual, expected):
        size = want.abs().nan_to_num(0.0, 0.0, 0.0)
        typical = size.mean().clamp(min=scale)
        error = _difference(got, want).abs().nan_to_num(math.inf, math.inf)
        excess = error.masked_fill(error <= allowed * (size + typical), 0)
        found.append(torch.stack([excess.max(), typical]))
    # One read for all blocks: on an accelerator, each would wait for the device.
    worst, usual = max(torch.stack(found).tolist()) if found else (0, 0)
    if not worst:
        return None
    return f"its values differ by up to {worst:.3g}, where a typical one is {usual:.3g}"


@dataclass(frozen=True)
class Distance:
    """How far a tensor is from the expected one, as shares of that."""

    norm: float
    peak: float  # The largest difference, over the largest element.
    bias: float  # The part along the expected tensor, which rounding errors hardly have.
    elements: int

    @classmethod
    def of(cls, actual: Tensor, expected: Tensor) -> "Distance":
        """For floating-point tensors of one shape. A NaN in only one is infinitely far."""
        rows = []
        for got, want in _blocks(actual, expected):
            error = _difference(got, want)
            want = want.masked_fill(~want.isfinite(), 0)
            sums = [torch.linalg.vector_norm(x, p) for p in (2, math.inf) for x in (error, want)]
            along = (error * (want / sums[1].clamp(min=_TINY)).conj()).real.sum()
            rows.append(torch.stack([*sums, along]))
        errors, norms, peaks, largest, alongs = zip(*torch.stack(rows).tolist(), strict=True)
        if not math.isfinite(sum(errors)):
            return cls(math.inf, math.inf, math.inf, expected.numel())
        norm = max(math.hypot(*norms), _TINY)
        bias = abs(sum(along * (n / norm) for along, n in zip(alongs, norms, strict=True))) / norm
        peak = max(peaks) / max(*largest, _TINY)
        return cls(math.hypot(*errors) / norm, peak, bias, expected.numel())

    def may_be_rounding(self) -> bool:
        return self.norm <= _MAX_ROUNDING

    def is_like(self, noise: "Distance") -> bool:
        """Whether rounding explains it, where other rounding moved the expected one by `noise`."""
        bias_slack = max(_NOISE_SLACK / self.elements**0.25, 0.5)
        return (
            self.may_be_rounding()
            and math.isfinite(noise.norm)
            and self.norm <= _NOISE_SLACK * noise.norm
            and self.peak <= 3 * _NOISE_SLACK * noise.peak
            and self.bias <= bias_slack * noise.norm
        )


def _difference(got: Tensor, want: Tensor) -> Tensor:
    """0 where both have the same infinity or a NaN."""
    return (got - want).masked_fill((got == want) | (got.isnan() & want.isnan()), 0)


def _blocks(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching parts, in at least single precision."""
    most = _HOST_BLOCK if first.is_cpu else _ACCELERATOR_BLOCK
    if first.numel() <= most:
        if first.numel():
            wide = torch.promote_types(second.dtype, torch.float32)
            yield first.detach().to(wide), second.detach().to(wide)
        return
    dim = max((d for d in range(first.dim()) if first.size(d) > 1), key=second.stride)
    step = max(1, most * first.size(dim) // first.numel())
    for pair in zip(first.detach().split(step, dim), second.detach().split(step, dim), strict=True):
        yield from _blocks(*pair)
