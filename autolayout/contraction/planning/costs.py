"""The cost model's picture of a device. It only has to rank: the race has the last word."""

import functools
from dataclasses import dataclass

import torch

from autolayout.contraction.planning.problem import HALF_DTYPES, Problem
from autolayout.torch_api.libraries import cpu_multiplies_in

CACHE_BYTES = 8 << 20  # What the cores of one call can expect to keep in their caches.
FILE_BYTES_PER_SECOND = 10e9  # For mapping its pages, and as much again for reading them.
BUS_BYTES_PER_SECOND = 25e9  # Between the host and a device.


@dataclass(frozen=True)
class Rates:
    products: float  # Multiply-adds per second in a large matrix product.
    elements: float  # Elements per second through memory.
    call: float  # Seconds per torch operator.
    threads: int
    on_host: bool

    def step_seconds(self, products: float, elements: float) -> float:
        return 3 * self.call + products / self.products + elements / self.elements


def rates_of(problem: Problem, dtype: torch.dtype | None = None) -> Rates:
    """The rates in `dtype`, or by default in the problem's fastest working precision."""
    if dtype is None:
        dtype = problem.result.dtype
        if dtype in HALF_DTYPES and not has_fast_half(problem.device.type, dtype):
            dtype = torch.float32
    return _rates(problem.device.type, dtype, problem.threads)


def usual_rates() -> Rates:
    """For a choice that must be the same on every machine."""
    return _rates("cpu", torch.float32, 2)


@functools.cache
def _rates(device_type: str, dtype: torch.dtype, threads: int) -> Rates:
    per_product = dtype.itemsize * (2 if dtype.is_complex else 1) / 4
    if device_type != "cpu":
        products = 3e14 if dtype in HALF_DTYPES else 2e13 / per_product
        return Rates(products, 2.5e12 / dtype.itemsize, 3e-6, threads, False)
    products = 3.5e10 * threads / per_product
    if not (dtype.is_floating_point or dtype.is_complex) or (
        dtype in HALF_DTYPES and not has_fast_half(device_type, dtype)
    ):
        products = 5e8 * threads
    return Rates(products, 1.2e10 * min(threads, 8) / dtype.itemsize, 2e-6, threads, True)


@functools.cache
def has_fast_half(device_type: str, dtype: torch.dtype) -> bool:
    """Whether the device has matrix products of its own for a half-precision dtype."""
    return device_type != "cpu" or cpu_multiplies_in(dtype)
