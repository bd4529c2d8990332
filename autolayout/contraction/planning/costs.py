"""The rates by which the cost model ranks the ways to make a contraction."""

import functools

import torch

from autolayout.contraction.planning.problem import Problem
from autolayout.program.costs import Rates
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.targets.lookup import HOST
from autolayout.targets.target import Target

CACHE_BYTES = 8 << 20  # What the cores of one call can expect to keep in their caches.
FILE_BYTES_PER_SECOND = 10e9  # For mapping its pages, and as much again for reading them.
BUS_BYTES_PER_SECOND = 25e9  # Between the host and a device.


def rates_of(problem: Problem, dtype: torch.dtype | None = None) -> Rates:
    """The rates in `dtype`, or by default in the problem's fastest working precision."""
    if dtype is None:
        dtype = torch.float32 if widens(problem, problem.result.dtype) else problem.result.dtype
    return _rates(problem.target, dtype, problem.threads)


def widens(problem: Problem, dtype: torch.dtype | None) -> bool:
    """Whether this is a half precision that is better computed in float32."""
    return dtype in HALF_DTYPES and not problem.target.has_fast_half(dtype)


def usual_rates() -> Rates:
    """For a choice that must be the same on every machine."""
    return _rates(HOST, torch.float32, 2)


@functools.cache
def _rates(target: Target, dtype: torch.dtype, threads: int) -> Rates:
    return target.rates(dtype, threads)
